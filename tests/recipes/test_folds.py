"""--folds K --fold all."""

import csv
import json
import os
import shutil
from collections import Counter

import pytest

import train as train_script
from helpers import (
    TINY,
    Killed,
    assert_same_run,
    contents,
    draw_set,
    evaluate,
    on_call,
    options,
    raising,
    run,
    saved,
    splits_of,
    train,
)
from plainfit.errors import UserError
from plainfit.models import inference
from plainfit.recipes import folds
from plainfit.runs import best_model

ALL = f"{TINY} --folds 3 --fold all"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_set(tmp_path_factory.mktemp("photos"), 6)


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("whole"), ALL)


def results(folder):
    with (folder / "folds.csv").open(newline="") as file:
        return json.loads((folder / "folds.json").read_text()), list(csv.DictReader(file))


def test_every_image_is_scored_by_a_model_that_did_not_train_on_it(photos, whole, tmp_path, capsys):
    pooled, rows = results(whole)
    assert pooled.keys() >= evaluate(capsys, whole, photos).keys() - {"as_given"} and pooled["trained_on"] == 0
    assert sorted(row["path"] for row in rows) == sorted(map(str, photos.glob("*/*")))
    assert pooled["top1"] == pytest.approx(100 * sum(row["label"] == row["predicted"] for row in rows) / 18)
    assert set(Counter((row["fold"], row["label"]) for row in rows).values()) == {2}
    for fold, top1 in enumerate(pooled["top1_by_fold"], 1):
        alone = evaluate(capsys, whole / f"folds/{fold}/checkpoint.pth", whole / f"folds/{fold}/val_split.csv")
        assert (alone["top1"], alone["trained_on"]) == (pytest.approx(top1), 0)
    assert_same_run(whole / "folds/2", train(photos, tmp_path / "alone", f"{TINY} --folds 3 --fold 2"))
    assert saved(whole, "best.pth")["temperature"] == pooled["temperature"] != 1
    assert (
        evaluate(capsys, whole, photos)["trained_on"] == 18
        and "did not train on it" in (whole / "report.html").read_text()
    )
    before = contents(whole)
    assert contents(train(photos, whole, ALL)) == before


@pytest.mark.parametrize("renames", [1, 3, 9, 22, 31, 35])
def test_it_resumes_wherever_it_is_killed(photos, whole, tmp_path, renames):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, os, "replace", renames, raising(Killed()))
        train(photos, tmp_path, ALL)
    assert_same_run(whole, train(photos, tmp_path, ALL))
    assert results(tmp_path) == results(whole) and not list(tmp_path.rglob("*.bak"))


def test_a_resume_in_the_first_fold_keeps_the_options(photos, whole, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 1, raising(Killed()))
        train(photos, tmp_path, ALL)
    assert results(train(photos, tmp_path, "--device cpu")) == results(whole)


def test_a_frozen_backbone_reads_each_image_once(trained, tmp_path, monkeypatch):
    data = draw_set(tmp_path / "data", 6, colours={"cyan": (30, 200, 200), "orange": (230, 130, 20)})
    read, logits_of = [], inference.logits_of
    monkeypatch.setattr(inference, "logits_of", lambda *args: read.append(len(args[1])) or logits_of(*args))
    monkeypatch.setattr(best_model, "add_familiar", lambda *_: None)
    flags = f"--init-checkpoint {trained} --freeze-backbone --no-aug --epochs 1 --device cpu --folds 3 --fold all"
    assert results(train(data, tmp_path / "out", flags))[0]["top1"] == 100 and sum(read) == 12


def test_several_labels_and_groups_under_torchrun(photos, tmp_path):
    flags = f"--data {photos} --output-dir {tmp_path} {ALL} --batch-size 4 --multi-label --group-pattern '0_(\\d)'"
    run("train.py", f"{flags} --test-path {draw_set(tmp_path / 'test', 2, seed=4)}", processes=2)
    pooled, rows = results(tmp_path)
    assert (
        len(rows) == 18
        and len({(row["path"][-5], row["fold"]) for row in rows}) == 6
        and len(pooled["map_by_fold"]) == 3
    )
    assert saved(tmp_path, "best.pth")["thresholds"] == [row["threshold"] for row in pooled["per_class"].values()]
    assert (tmp_path / "report.html").read_text().index("Test score") < (tmp_path / "report.html").read_text().index(
        "Micro F1"
    )


@pytest.mark.parametrize("flags", ["--fold all", "--folds 3 --fold all --patience 2", "--folds 3 --fold some"])
def test_refusals(flags):
    with pytest.raises(UserError, match="all"):
        options(flags)


def test_the_report_keeps_the_pooled_score_when_the_folds_are_deleted(data, tmp_path):
    flags = f"{TINY} --epochs 1 --folds 2 --fold all"
    shutil.rmtree(train(data / "train", tmp_path, flags) / "folds")
    page = (train(data / "train", tmp_path, f"{flags} --test-path {data / 'val'}") / "report.html").read_text()
    assert f"Pooled score<b>{json.loads((tmp_path / 'folds.json').read_text())['top1']:.1f}%" in page


def test_later_folds_start_from_a_checkpoint_that_has_moved(trained, tmp_path):
    data = draw_set(tmp_path / "data", 15, seed=7)
    start, flags = shutil.copytree(trained, tmp_path / "start"), "--epochs 1 --folds 2 --fold all --init-checkpoint"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, folds, "answers_of", 1, raising(Killed()))
        train(data, tmp_path / "out", f"{flags} {start}")
    (tmp_path / "old").mkdir()
    out = train(data, tmp_path / "out", f"{flags} {start.rename(tmp_path / 'old/start')}")
    assert json.loads((out / "folds.json").read_text())["count"] == 45 and not list(out.rglob("*.bak"))


def test_a_new_class_moves_no_other_image_between_folds(tmp_path):
    draw_set(tmp_path, 7, colours={f"c{number}": (9 * number, 0, 0) for number in range(10)})
    before = set(splits_of(tmp_path, "--folds 5 --fold 3").val.names)
    draw_set(tmp_path, 1, seed=5, colours={"aardvark": (0, 0, 200)})
    assert len(before ^ set(splits_of(tmp_path, "--folds 5 --fold 3").val.names)) <= 1
