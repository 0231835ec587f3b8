"""Comparing runs: the same validation images, evaluate.py --against, and a fine-tuning that collapses."""

import shutil

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import evaluate as evaluate_script
from helpers import COLOURS, ONE_EPOCH, TINY, draw_set, evaluate, rows_of, saved, splits_of, train
from listings import write
from plainfit.scores import comparison, metrics


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (6, 0), (3, 3), (4, 13), (5200, 5000)])
def test_mcnemars_test_is_exact(gained, lost):
    assert comparison.mcnemar(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)


def test_split_seed_alone_decides_the_held_out_images(data):
    def held_out(flags):
        return list(splits_of(data / "train", flags).val.names)

    assert held_out("--seed 1 --split-seed 5") == held_out("--seed 2 --split-seed 5") == held_out("--seed 5")
    assert held_out("--seed 1") != held_out("--seed 5")


def test_models_are_compared_on_the_images_that_are_new_to_both(trained, data, tmp_path, capsys):
    fresh = shutil.copytree(data / "val", tmp_path / "fresh")
    swapped = {"blue": COLOURS["red"], "green": COLOURS["green"], "red": COLOURS["blue"]}
    misled = train(
        draw_set(tmp_path / "swapped", 15, seed=5, colours=swapped), tmp_path / "misled", f"{TINY} --epochs 4"
    )
    few = train(data, tmp_path / "few", f"{TINY} --epochs 4 --class-map {write(tmp_path / 'two.txt', 'red', 'blue')}")
    shutil.copy(data / "train/green/green0_0.png", fresh / "green")
    shutil.copytree(tmp_path / "swapped/green", fresh / "green", dirs_exist_ok=True)

    scores = evaluate(capsys, trained, fresh, "--against", trained, misled, few)
    beside_misled, beside_few = scores["against"]
    assert scores["count"] == 30 and not beside_misled["worse_classes"]
    assert [beside_misled[key] for key in ("count", "top1", "gained", "lost")] == [18, 100, 10, 0]
    assert beside_misled["p_value"] == pytest.approx(2 / 1024)
    assert [beside_few[key] for key in ("count", "gained", "lost")] == [10, 0, 0]
    assert evaluate(capsys, few, fresh, "--class-map", tmp_path / "two.txt", "--against", trained)["against"][0][
        "missing_classes"
    ] == ["green"]

    scores = evaluate(capsys, misled, fresh, "--against", trained, "--output-dir", tmp_path / "out")
    assert set(scores["against"][0]["worse_classes"]) == {"red", "blue"}
    assert sorted(row["label"] for row in rows_of(tmp_path / "out/lost.csv")) == 5 * ["blue"] + 5 * ["red"]


def test_equal_models_differ_in_one_set_of_twenty_although_patients_are_alike():
    rng, trials, patients = np.random.default_rng(0), 400, np.repeat(np.arange(30), 10)
    false_alarms = misses = 0
    for _ in range(trials):
        first, other = rng.random((2, 300)) < rng.beta(1.6, 0.4, (2, 30))[:, patients]  # 80% right on average
        outcomes = [
            comparison.Outcome("", "a", group, None if ours else "b", bool(theirs))
            for group, ours, theirs in zip(patients.tolist(), first, other, strict=True)
        ]
        false_alarms += comparison.figures_of(outcomes)["p_value"] < comparison.CHANCE
        low, high = metrics.interval(100 * first.mean(), metrics.effective_count(first, patients))
        misses += not low <= 80 <= high
    assert 0.02 < false_alarms / trials < 0.07 and 0.02 < misses / trials < 0.07


def test_the_table_shows_a_collapsed_run_for_what_it_is(trained, data, tmp_path, capsys):
    bare, start = tmp_path / "bare.pth", f"{ONE_EPOCH} --eval-metric top1 --init-checkpoint"
    torch.save(saved(trained, "best.pth")["model"], bare)
    collapsed = train(data, tmp_path / "collapsed", f"{start} {bare} --lr 5")
    last_lines = "".join(capsys.readouterr().err.splitlines()[-5:])
    assert (
        "far below the 100.0% of the head fit" in last_lines and "--lr 0.5" in last_lines and "auto" not in last_lines
    )

    evaluate_script.main(evaluate_script.parse_args([str(trained), str(data), "--against", str(collapsed)]))
    output = capsys.readouterr().out
    _, first, other = output.splitlines()[:3]
    assert "epoch " in first and "head fit" in other and "could be chance" in other
    assert "lr: 0.02" in output and "lr: 5" in output and "unfinished" not in output
    assert max(map(len, output.splitlines())) <= 100
