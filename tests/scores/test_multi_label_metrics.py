"""Scores with several labels an image."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from helpers import (
    PIXELS,
)
from plainfit.scores import label_kinds


def test_multi_label_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 5)) < [0.5, 0.2, 0.1, 0.01, 0]
    logits = torch.tensor(rng.normal(size=truth.shape) + 2 * truth - 2).round(decimals=1).float()
    tally = label_kinds.MultiLabelTally(None)
    tally.add(list(range(300)), truth, logits, [PIXELS] * 300)
    tally.thresholds = label_kinds.combine_multi_label([tally], ["x"] * 300, truth, list("abcde")).thresholds
    scores = label_kinds.combine_multi_label([tally], ["x"] * 300, truth, list("abcde"))
    said = logits.sigmoid().numpy() >= scores.thresholds
    assert scores.map == pytest.approx(100 * sk.average_precision_score(truth[:, :4], logits[:, :4]))
    assert scores.micro_f1 == pytest.approx(100 * sk.f1_score(truth, said, average="micro"))
    assert scores.macro_f1 == pytest.approx(100 * sk.f1_score(truth[:, :4], said[:, :4], average="macro"))
    precision, recall, _ = sk.precision_recall_curve(truth[:, 1], logits[:, 1])
    assert scores.per_class["b"]["f1"] == pytest.approx(max(200 * precision * recall / (precision + recall + 1e-12)))
    assert scores.thresholds[3] == scores.thresholds[4] != scores.thresholds[0]  # the rare ones share one


def test_f1_is_not_flattered_by_thresholds_from_the_same_images():
    rng, gaps = np.random.default_rng(0), []

    def f1_of(truth, logits, thresholds=None, fitted_rows=()):
        tally = label_kinds.MultiLabelTally(thresholds, fitted_rows)
        tally.add(list(range(len(truth))), truth, logits, [PIXELS] * len(truth))
        scores = label_kinds.combine_multi_label([tally], ["x"] * len(truth), truth, list(map(str, range(20))))
        return scores.macro_f1, scores.thresholds

    for _ in range(8):
        truth = rng.random((2100, 20)) < 0.15
        logits = torch.tensor(rng.normal(size=truth.shape) + 0.8 * truth).float()
        own, thresholds = f1_of(truth[:100], logits[:100])
        assert f1_of(truth[:100], logits[:100], thresholds, range(100))[0] == own  # as evaluate.py scores them again
        fresh = f1_of(truth[100:], logits[100:], thresholds)[0]
        gaps.append((own - fresh, f1_of(truth[:100], logits[:100], thresholds)[0] - fresh))
    honest, flattered = np.mean(gaps, axis=0)
    assert abs(honest) < 2.5 and flattered > 6
