"""The figures against arithmetic and scikit-learn, and their seeded properties."""

import json
import re

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from helpers import (
    PIXELS,
    noisy,
)
from plainfit.pages import report
from plainfit.scores import metrics


def scores_of(logits, labels, temperatures=(1.0,)):
    tally, rows = metrics.Tally(temperatures), list(range(len(labels)))
    tally.add(rows, np.array(labels), logits, [np.zeros((2, 2, 3), np.uint8)] * len(rows))
    return metrics.combine(
        [tally, metrics.Tally(temperatures)], rows, np.array(labels), list("abcdefg")[: logits.shape[1]]
    )


def test_metrics_worked_by_arithmetic():
    labels, logits = [0, 0, 0, 1], torch.tensor([[0.8, 0.1, 0.1]] * 2 + [[0.2, 0.7, 0.1]] * 2).log()
    scores = scores_of(logits, labels)
    assert (scores.top1, scores.top5, scores.confusion()) == (75, None, [[2, 1, 0], [0, 1, 0], [0, 0, 0]])
    assert (scores.balanced_accuracy, scores.macro_f1) == pytest.approx(((200 / 3 + 100) / 2, (80 + 200 / 3) / 2))
    assert list(scores.per_class["b"].values())[:6] == pytest.approx([50, 100, 200 / 3, 1, 200 / 3, 250 / 3])
    assert scores.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, torch.tensor(labels))))
    assert scores.ece == pytest.approx(20, abs=1e-4)
    assert scores.coverage[75] == {"threshold": 0.75, "coverage": 50, "accuracy": 100}
    assert scores_of(torch.arange(7.0).repeat(2, 1), [2, 1]).top5 == 50
    assert metrics.interval(90, 100) == pytest.approx((82.56, 94.48), abs=0.01)


def test_the_temperature_is_recovered_and_never_collapses():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    scores = scores_of(3 * logits, logits.softmax(1).multinomial(1)[:, 0].tolist(), metrics.TEMPERATURES)
    assert scores.temperature == pytest.approx(3, rel=0.07) and scores.ece < 3 < 15 < scores.ece_uncalibrated
    separated = scores_of(4 * torch.eye(2).repeat(9, 1), [0, 1] * 9, metrics.TEMPERATURES)
    assert torch.tensor(4 / separated.temperature).sigmoid() == pytest.approx(19 / 20, abs=0.01)


def scored(logits, labels, temperatures=(1.0,), ranks=2):
    tallies = [metrics.Tally(temperatures) for _ in range(ranks)]
    for number, rows in enumerate(np.array_split(np.arange(len(labels)), min(5, len(labels)))):
        tallies[number % ranks].add(rows.tolist(), labels[rows], logits[rows], [PIXELS] * len(rows))
    return metrics.combine(tallies, list(map(str, labels)), labels, list(map(str, range(logits.shape[1]))))


@pytest.mark.parametrize("classes", [2, 7])
def test_figures_are_scikit_learns(classes):
    logits, labels = noisy(np.random.default_rng(0), 400, classes)
    scores, predicted = scored(logits, labels, [2.0]), logits.argmax(1).numpy()
    probabilities = (logits.double() / 2).log_softmax(1).numpy()
    aucs = [100 * sk.roc_auc_score(labels == label, probabilities[:, label]) for label in range(classes)]
    matrices = sk.multilabel_confusion_matrix(labels, predicted)
    assert [row["auc"] for row in scores.per_class.values()] == pytest.approx(aucs) and scores.auc == pytest.approx(
        np.mean(aucs)
    )
    assert [row["specificity"] for row in scores.per_class.values()] == pytest.approx(
        100 * matrices[:, 0, 0] / matrices[:, 0].sum(1)
    )
    assert scores.macro_f1 == pytest.approx(100 * sk.f1_score(labels, predicted, average="macro"))
    assert scores.balanced_accuracy == pytest.approx(100 * sk.balanced_accuracy_score(labels, predicted))
    assert scores.baseline_top1 == 100 * np.bincount(labels).max() / 400
    assert (scores.roc is not None) == (classes == 2)
    if scores.roc:
        assert sk.auc(*np.array(scores.roc).T) / 100 == pytest.approx(aucs[1], abs=0.1)


def test_beyond_the_limit_auc_comes_from_bins(monkeypatch):
    logits, labels = noisy(np.random.default_rng(1), 3000, 5)
    exact = scored(logits, labels).auc
    monkeypatch.setattr(metrics, "EXACT_LIMIT", 4000)
    binned = [scored(logits, labels, ranks=ranks).auc for ranks in (1, 5)]
    assert binned[0] == binned[1] != exact and binned[0] == pytest.approx(exact, abs=0.02)


def test_any_logits_give_valid_scores_and_a_page():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        images, classes = rng.choice([1, 2, 9]), rng.choice([2, 3, 25])
        labels = rng.integers(rng.integers(1, classes + 1), size=images)  # some classes are absent
        logits = torch.tensor(rng.normal(size=(images, classes)) * rng.choice([0, 1e-30, 1e-7, 1, 1e4, 1e30])).float()
        scores = scored(logits, labels, metrics.TEMPERATURES)
        json.dumps(scores.as_json(), allow_nan=False)
        percentages = [scores.top1, scores.balanced_accuracy, scores.macro_f1, scores.ece, scores.auc or 0]
        assert all(0 <= value <= 100 for value in percentages) and np.sum(scores.confusion()) == images
        assert not re.search(r"\bnan\b", "".join(report.scores_sections(scores, []).values()))


@pytest.mark.parametrize("sharpness", [0.4, 1, 5])
def test_many_classes_get_the_exact_fits_temperature(monkeypatch, sharpness):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(1000, 300, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0].numpy()
    quick = scored(sharpness * logits, labels, metrics.TEMPERATURES)
    monkeypatch.setattr(metrics, "MOST_EXACT_CLASSES", 300)
    exact = scored(sharpness * logits, labels, metrics.TEMPERATURES)
    assert quick.temperature == exact.temperature and quick.calibrated_loss == pytest.approx(
        exact.calibrated_loss, abs=2e-3
    )


@pytest.mark.parametrize(("images", "expected"), [(10, 0.6), (5000, 2)])
def test_a_usual_temperature_gives_way_to_enough_images(images, expected):
    generator, tally = torch.Generator().manual_seed(0), metrics.Tally(metrics.TEMPERATURES, usual_temperature=0.6)
    logits = 2 * torch.randn(images, 4, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0].numpy()
    tally.add(list(range(images)), labels, 2 * logits, [PIXELS] * images)
    assert metrics.combine([tally], labels, labels, list("abcd")).temperature == pytest.approx(expected, rel=0.35)
