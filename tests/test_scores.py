"""The figures against scikit-learn, and seeded properties of the metrics and the splits."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

import head_fit
import holding_out
import metrics
import multi_label_metrics
import near_copies
import ranking
import report
from errors import UserError
from helpers import TINY, draw_set, evaluate, history, options, predict, saved, train
from sources import Names, Source
from splits import open_splits

PIXELS = np.zeros((2, 2, 3), np.uint8)


def scored(logits, labels, temperatures=(1.0,), ranks=2):
    tallies = [metrics.Tally(temperatures) for _ in range(ranks)]
    for number, rows in enumerate(np.array_split(np.arange(len(labels)), min(5, len(labels)))):
        tallies[number % ranks].add(rows.tolist(), labels[rows], logits[rows], [PIXELS] * len(rows))
    return metrics.combine(tallies, list(map(str, labels)), labels, list(map(str, range(logits.shape[1]))))


def noisy(rng, images, classes):
    labels = rng.integers(classes, size=images)
    return torch.tensor(rng.normal(size=(images, classes)) + np.eye(classes)[labels]).round(decimals=1).float(), labels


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
    monkeypatch.setattr(ranking, "EXACT_LIMIT", 4000)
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
        assert not re.search(r"\bnan\b", "".join(report.scores_sections(scores).values()))


def test_multi_label_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 5)) < [0.5, 0.2, 0.1, 0.01, 0]
    logits = torch.tensor(rng.normal(size=truth.shape) + 2 * truth - 2).round(decimals=1).float()
    tally = multi_label_metrics.MultiLabelTally(None)
    tally.add(list(range(300)), truth, logits, [PIXELS] * 300)
    scores = multi_label_metrics.combine([tally], ["x"] * 300, truth, list("abcde"))
    said = logits.sigmoid().numpy() >= scores.thresholds
    assert scores.map == pytest.approx(100 * sk.average_precision_score(truth[:, :4], logits[:, :4]))
    assert scores.micro_f1 == pytest.approx(100 * sk.f1_score(truth, said, average="micro"))
    assert scores.macro_f1 == pytest.approx(100 * sk.f1_score(truth[:, :4], said[:, :4], average="macro"))
    precision, recall, _ = sk.precision_recall_curve(truth[:, 1], logits[:, 1])
    assert scores.per_class["b"]["f1"] == pytest.approx(max(200 * precision * recall / (precision + recall + 1e-12)))
    assert scores.thresholds[3] == scores.thresholds[4] != scores.thresholds[0]  # the rare ones share one


@pytest.mark.parametrize("strength", [1.0, 10.0])
def test_the_head_fit_finds_the_optimum(strength):
    logits, labels = noisy(np.random.default_rng(0), 200, 4)
    features, weights = 50 * logits + 7, torch.tensor([1.0, 2.0, 0.5, 1.0])
    weight, bias = head_fit.logistic_regression(features, torch.tensor(labels), weights, strength)
    inverse_penalty = 16 / 4 / strength / float((features - features.mean(0)).square().mean())
    peer = LogisticRegression(
        C=inverse_penalty, class_weight=dict(enumerate(weights.tolist())), tol=1e-9, max_iter=9999
    )
    expected = peer.fit(features.double(), labels).predict_proba(features.double())
    assert (features @ weight.T + bias).softmax(1).numpy() == pytest.approx(expected, abs=2e-3)


def listed(labels, groups=None):
    classes = list(map(str, range(labels.shape[1] if labels.ndim == 2 else labels.max() + 1)))
    source = Source("set", Names(map(str, range(len(labels)))), labels, classes, np.zeros((len(labels), 2), np.int64))
    source.groups = groups
    return source


def test_a_sample_keeps_the_proportions_and_every_class():
    source = listed(np.repeat([0, 1, 2], [900, 99, 1]))
    rows = head_fit.sample_rows(source, 101, seed=0)
    assert np.bincount(source.labels[rows]).tolist() == [90, 10, 1] and len(set(rows)) == 101
    assert rows.tolist() != head_fit.sample_rows(source, 101, seed=1).tolist()


def test_no_split_parts_a_group_or_a_copy():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        count = int(rng.choice([1, 2, 5, 40]))
        labels = rng.integers(4, size=count) if seed % 3 else rng.random((count, 3)) < 0.3
        groups = rng.integers(-9, 9, size=count) if seed % 2 else None
        copies = [rows.tolist() for rows in np.array_split(rng.permutation(count)[: rng.integers(count + 1)], 9)]
        sides = []
        for folds, fold in [(0, 1), (3, 1), (3, 2), (3, 3)]:
            cfg = SimpleNamespace(seed=seed, val_fraction=0.2, folds=folds, fold=fold)
            try:
                held_out = holding_out.choose_held_out(listed(labels, groups), cfg, copies)
            except UserError as refusal:
                assert "too few" in str(refusal)
                continue
            together = copies + ([] if groups is None else [np.flatnonzero(groups == group) for group in groups])
            assert 0 < held_out.sum() < count and all(len(set(held_out[rows])) <= 1 for rows in together)
            sides += [held_out] * bool(folds)
        assert len(sides) < 3 or (np.sum(sides, axis=0) == 1).all()


def test_groups_are_stratified_and_rare_labels_reach_both_sides():
    rng, cfg = np.random.default_rng(0), SimpleNamespace(seed=0, val_fraction=0.2, folds=0)
    groups = rng.integers(300, size=2000)
    labels = np.digitize(groups, [200, 280])
    held_out = holding_out.choose_held_out(listed(labels, groups), cfg, [])
    assert np.bincount(labels[held_out]) / np.bincount(labels) == pytest.approx([0.2] * 3, abs=0.03)
    tags = rng.random((500, 6)) < 0.3
    tags[2:, 4], tags[:2, 4], tags[:-3, 5], tags[-3:, 5] = False, True, False, True
    held_out = holding_out.choose_held_out(listed(tags), cfg, [])
    assert tags[held_out].sum(0)[4:].tolist() == [1, 1] and held_out.mean() == pytest.approx(0.2, abs=0.02)


def blotchy_set(folder, per_class, seed=0):
    rng = np.random.default_rng(seed)
    for name in "ab":
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            blotches = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8))
            blotches.resize((64, 64), Image.Resampling.BICUBIC).save(folder / name / f"{name}{seed}{i}.png")
    return folder


def test_the_automatic_split_keeps_near_copies_together(tmp_path):
    for path in list(blotchy_set(tmp_path, 10).glob("*/*")):
        Image.open(path).resize((48, 48)).save(path.with_suffix(".jpg"), quality=90)
    splits = open_splits(options("", tmp_path))
    stems = [{name[:-4] for name in part.names} for part in (splits.train, splits.val)]
    assert len(splits.val) == 8 and not stems[0] & stems[1] and not splits.val_leaks


def test_leaks_are_counted_as_images_and_scored_apart(tmp_path, capsys, monkeypatch):
    data, test = blotchy_set(tmp_path / "data", 6), blotchy_set(tmp_path / "test", 3, seed=1)
    for name in ("one.bmp", "two.jpg"):
        Image.open(data / "a/a00.png").save(test / "a" / name)
    out = train(data, tmp_path / "out", f"{TINY} --test-path {test} --seed 1")
    err, result = capsys.readouterr().err, json.loads((out / "test.json").read_text())
    assert "2 of 8 test images have a copy" in err and "too few to choose a model" in err
    assert result["leaks"] == [str(test / "a/one.bmp"), str(test / "a/two.jpg")]
    clean = evaluate(capsys, out, test, "--exclude", "*.bmp", "*.jpg")
    assert result["without_leaks"] == {"count": 6, "top1": pytest.approx(clean["top1"])}
    monkeypatch.setattr(near_copies, "MOST_IN_TRAINING", 5)
    page = (train(data, tmp_path / "large", f"{TINY} --test-path {test}") / "report.html").read_text()
    assert "Only identical files were looked for" in page and "two.jpg" not in page


def test_a_test_image_leaks_through_a_held_out_copy_too(tmp_path):
    data, test = blotchy_set(tmp_path / "data", 6), tmp_path / "test"
    for path in data.glob("*/*"):
        (test / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(test / path.parent.name / f"{path.stem}.bmp")
    splits = open_splits(options(f"--test-path {test}", data))
    assert len(splits.val) == 2 and splits.test_leaks == list(range(12))


def test_folds_cover_each_image_once_and_keep_groups(tmp_path, monkeypatch):
    draw_set(tmp_path / "data", 3), draw_set(tmp_path / "data", 3, seed=1)
    monkeypatch.chdir(tmp_path)
    folds = []
    for fold in (1, 2, 3):
        cfg = options(f"{TINY} --epochs 1 --folds 3 --fold {fold} --group-pattern '_(\\d)'", "data")
        out = train(
            "data", tmp_path / cfg.output_dir, f"{TINY} --epochs 1 --folds 3 --fold {fold} --group-pattern '_(\\d)'"
        )
        folds.append((out / "val_split.csv").read_text().splitlines()[1:])
    assert len({row for fold in folds for row in fold}) == 18 and out.name == "data_fold3"
    assert [len({row.split(".png")[0][-1] for row in fold}) for fold in folds] == [1, 1, 1]


def test_without_validation_the_last_epoch_is_shipped(data, tmp_path, capsys):
    train(data / "train", tmp_path, f"{TINY} --val-fraction 0 --test-path {data / 'val'}")
    assert "neither scored nor calibrated" in capsys.readouterr().err and history(tmp_path)[-1]["train_images"] == 45
    best = saved(tmp_path, "best.pth")
    torch.testing.assert_close(best["model"], saved(tmp_path)["model"], rtol=0, atol=0)
    assert (best["epoch"], best["temperature"]) == (2, 1) and "neither scored" in (tmp_path / "report.html").read_text()
    assert saved(train(data / "train", tmp_path, f"{TINY} --val-fraction 0 --epochs 3"), "best.pth")["epoch"] == 3


def test_a_threshold_for_a_recall_does_what_was_promised(trained, data, tmp_path, capsys):
    mixed = shutil.copytree(data / "train", tmp_path / "mixed")
    for path in sorted(mixed.glob("green/*"))[:5]:
        path.rename(mixed / "red" / path.name)
    found = evaluate(capsys, trained, mixed, "--target-recall", "red=90")["target_recall"]
    rows = predict(capsys, trained, mixed, "--threshold", f"red={found['threshold']}", "--all-probabilities")[1]
    truth, said = [row["path"].split("/")[-2] for row in rows], [row["label"] for row in rows]
    precision, recall, *_ = sk.precision_recall_fscore_support(truth, said, labels=["red"])
    assert found["recall"] == 100 * recall[0] == 90 and found["precision"] == pytest.approx(100 * precision[0])
    assert found["top1"] == pytest.approx(100 * sk.accuracy_score(truth, said))
    assert all((row["p_red"] >= found["threshold"]) == (row["label"] == "red") for row in rows)
    with pytest.raises(UserError, match="Did you mean 'red'"):
        evaluate(capsys, trained, mixed, "--target-recall", "rde=90")


def test_evaluation_reads_a_table_as_the_run_did(data, tmp_path, capsys):
    for part in ("train", "val"):
        rows = [f"{path.stem},{path.parent.name},x" for path in data.glob(f"{part}/*/*")]
        (tmp_path / f"{part}_rows.csv").write_text("\n".join(["scan,dx,label", *rows]))
    flags = f"{TINY} --path-column scan --label-column dx --image-dir {data}"
    out = train(tmp_path / "train_rows.csv", tmp_path / "out", flags)
    assert evaluate(capsys, out, tmp_path / "val_rows.csv") == evaluate(
        capsys, out, tmp_path / "val_rows.csv", *flags.split()[-6:]
    )
    assert evaluate(capsys, out, out / "val_split.csv")["count"] == 9
