"""A threshold that keeps its word, and answers that follow it."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

from helpers import TINY, evaluate, load, predict, run_export, train
from listings import write
from plainfit.errors import UserError
from plainfit.pages import report
from plainfit.scores import metrics, thresholds


@pytest.mark.parametrize(("images", "target"), [(2, 99), (10, 99), (10, 80), (19, 95), (40, 90), (120, 99)])
def test_the_promise_holds_by_simulation(images, target):
    rng = np.random.default_rng(images)
    found = [thresholds.recall_promise(rng.random(images), target, classes=2) for _ in range(4000)]
    caught = 100 * (1 - np.array([each["threshold"] for each in found]))  # of later images, which are uniform too
    promised, is_reached = found[0]["promised_recall"], found[0]["is_reached"]
    assert caught.mean() > promised - 3 * caught.std() / len(found) ** 0.5
    assert is_reached == (promised >= target) == (images >= found[0]["images_needed"])
    if is_reached:
        assert caught.mean() < target + 100 / (images + 1) + 0.6  # it gives away no more than one image's worth
    else:
        assert promised == pytest.approx(100 * images / (images + 1)) and caught.min() >= 50


def test_a_target_out_of_reach_is_called_that(trained, data, capsys):
    found = evaluate(capsys, trained, data, "--target-recall", "red=99")["target_recall"]
    assert (
        found["threshold"] < 1 / 3
        and "needs 99 images of red, and this set has 5" in thresholds.recall_advice(found)[0]
    )
    with pytest.raises(UserError, match="has not trained on"):
        evaluate(capsys, trained, data / "train", "--target-recall", "red=50")


def test_a_threshold_gives_the_same_answers_everywhere(trained, data, tmp_path, capsys):
    paths, file = sorted(data.glob("val/*/*")), tmp_path / "m.onnx"
    threshold = float(np.sort(load(trained).probabilities(paths)[:, 2])[6:8].mean())
    flag = ["--threshold", f"red={threshold}"]
    expected = [(row["label"], row["probability"]) for row in predict(capsys, trained, data / "val", *flag)[1]]
    labels = [label for label, _ in expected]
    assert labels.count("red") == 8
    run_export(trained, file, *flag)

    for model in (load(trained, threshold={"red": threshold}), load(file)):
        assert model.predict(paths) == [(label, pytest.approx(chance, abs=1e-4)) for label, chance in expected]
    assert [row["label"] for row in predict(capsys, file, data / "val")[1]] == labels
    pixels = np.stack([model.preprocess.evaluation_view(path) for path in paths])
    assert [model.classes[label] for label in model.session.run(["label"], {"pixels": pixels})[0]] == labels
    assert json.loads(file.with_suffix(".json").read_text())["thresholds"] == {"red": threshold}
    for words in ([trained, data, *flag, "--output-dir", tmp_path], [file, data]):
        scores = evaluate(capsys, *words)
        assert scores["top1"] == 80 and np.sum(scores["confusion"], 0).tolist() == [
            Counter(labels)[c] for c in model.classes
        ]
    mistakes = (tmp_path / "mistakes.csv").read_text().splitlines()[1:]
    assert all(float(row.split(",")[-1]) < 0.5 for row in mistakes) and len(mistakes) == 3


def test_a_set_threshold_is_not_fitted_again(data, tmp_path, capsys):
    out = train(data, tmp_path / "out", f"{TINY} --multi-label")
    red = evaluate(capsys, out, data, "--threshold", "red=0")["per_class"]["red"]
    assert (red["recall"], red["precision"], red["threshold"]) == (100, pytest.approx(100 / 3), 0)


def test_no_promise_is_made_for_answers_that_cannot_be_shipped(trained, data, tmp_path, capsys):
    merge = write(tmp_path / "m.csv", "path,label", "green/,red")
    for flags, cause in ((["--amend", merge], "merges them"), (["--threshold", "blue=0.1"], "one threshold alone")):
        with pytest.raises(UserError, match=cause):
            evaluate(capsys, trained, data, "--target-recall", "red=50", *flags)
    assert (
        "--flip"
        in thresholds.recall_advice(
            evaluate(capsys, trained, data, "--target-recall", "red=50", "--flip")["target_recall"]
        )[0]
    )


@pytest.mark.parametrize(
    "flags", ["--target-recall red=80", "--threshold red=0.25", "--threshold red=0.25 --threshold blue=0.5"]
)
def test_the_report_names_the_threshold(trained, data, tmp_path, capsys, flags):
    found = evaluate(capsys, trained, data, "--output-dir", tmp_path, *flags.split())
    page, threshold = (
        (tmp_path / "report.html").read_text(),
        found.get("target_recall", {"threshold": 0.25})["threshold"],
    )
    assert page.index(f"red={threshold}") < page.index("Top-1 accuracy")
    assert ("False alarms, %" in page) == ('class="mark"' in page) == ("blue" not in flags)


@pytest.mark.parametrize(
    ("first", "cost"),
    [("good", "45.0% of good parts are rejected"), ("cat", "45.0% of the other images are taken for crack")],
)
@pytest.mark.parametrize(("groups", "lowest"), [(None, 84), (np.arange(40) // 5, 51)])
def test_a_threshold_says_its_cost_plainly_and_how_low_the_recall_may_be(first, cost, groups, lowest):
    odds, labels = torch.tensor([-5.0] * 11 + [1.0] * 9 + [0.0] * 20), np.repeat([0, 1], 20)
    tally = metrics.Tally([1.0], watched=1)
    tally.add(list(range(40)), labels, torch.stack([0 * odds, odds], 1), [None] * 40)
    scores = metrics.combine([tally], list(map(str, range(40))), labels, [first, "crack"], groups)
    scores.target_recall = thresholds.at_recall(scores, 95) | {"flip": False}
    for text in ("\n".join(thresholds.advice(scores)), report.threshold_section(scores, "")):
        assert cost in text and f"as low as {lowest}%" in text and "specificity" not in text
