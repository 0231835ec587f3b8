"""Comparing runs: the same validation images, evaluate.py --against, and a fine-tuning that collapses."""

import shutil

import pytest
import torch
from scipy.stats import binomtest

import evaluate as evaluate_script
from helpers import COLOURS, ONE_EPOCH, TINY, draw_set, evaluate, saved, splits_of, train
from listings import write
from plainfit.scores import comparison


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
    assert scores["count"] == 30 and scores["against"] == [
        {"model": str(misled), "count": 18, "top1": 100, "other_top1": pytest.approx(800 / 18), "gained": 10, "lost": 0}
        | {"p_value": pytest.approx(2 / 1024)},
        {"model": str(few), "count": 30, "top1": 100, "other_top1": pytest.approx(100 / 3), "gained": 20, "lost": 0}
        | {"p_value": pytest.approx(2**-19)},
    ]


def test_the_table_shows_a_collapsed_run_for_what_it_is(trained, data, tmp_path, capsys):
    bare, start = tmp_path / "bare.pth", f"{ONE_EPOCH} --eval-metric top1 --init-checkpoint"
    torch.save(saved(trained, "best.pth")["model"], bare)
    collapsed = train(data, tmp_path / "collapsed", f"{start} {bare} --lr 5")
    last_lines = "".join(capsys.readouterr().err.splitlines()[-4:])
    assert (
        "far below the 100.0% of the head fit" in last_lines and "--lr 0.5" in last_lines and "auto" not in last_lines
    )

    evaluate_script.main(evaluate_script.parse_args([str(trained), str(data), "--against", str(collapsed)]))
    _, first, other = capsys.readouterr().out.splitlines()[:3]
    assert "epoch " in first and "lr: 0.02" in first and "batch_size" not in first
    assert (
        "unfinished" not in first + other
        and "head fit" in other
        and "lr: 5" in other
        and "could be chance (p = 1.00)" in other
    )
