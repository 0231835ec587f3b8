"""A model a month later: the earlier recipe, a new class, and inputs that would give a wrong result."""

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import COLOURS, TINY, draw_set, evaluate, held_out_names, predict, saved, splits_of, train
from listings import write
from plainfit.errors import UserError
from plainfit.scores.comparison import verdict
from plainfit.tables.class_lists import read_class_map


def test_a_frozen_model_stays_frozen_and_a_new_class_is_validated(trained, tmp_path, capsys):
    photos = draw_set(tmp_path / "photos", 15, seed=9)
    first = train(
        photos, tmp_path / "1", f"{TINY} --seed 3 --val-fraction 0.4 --freeze-backbone true --init-checkpoint {trained}"
    )
    added = draw_set(tmp_path / "added", 15, seed=3, colours={"yellow": (220, 220, 30)})
    second = train(photos, tmp_path / "2", f"--device cpu --amend {added} --init-checkpoint {first}")
    before, after = saved(first, "best.pth"), saved(second, "best.pth")
    assert after["config"]["freeze_backbone"] and after["config"]["lr"] == 0.02 and "yellow" in after["classes"]
    layer = next(iter(before["model"]))
    assert torch.equal(before["model"][layer], after["model"][layer])
    old, new = set(held_out_names(first)), set(held_out_names(second))
    assert old < new and all("yellow" in name for name in new - old)
    (beside,) = evaluate(capsys, second, second / "val_split.csv", "--against", first)["against"]
    assert beside["count"] == 18  # 40% of the earlier classes


def test_a_class_that_a_new_one_swallows_is_named(trained, data, tmp_path, capsys):
    added = draw_set(tmp_path / "added", 90, seed=3, colours={"scarlet": COLOURS["red"]})
    second = train(data, tmp_path / "2", f"--device cpu --amend {added} --init-checkpoint {trained}")
    (beside,) = evaluate(capsys, second, draw_set(tmp_path / "fresh", 20, seed=7), "--against", trained)["against"]
    assert list(beside["worse_classes"]) == ["red"] and verdict(beside) == "worse, beyond chance"


def test_a_class_map_follows_a_class_that_amend_renames(trained, data, tmp_path, capsys):
    renaming = write(tmp_path / "amend.csv", "path,label", "red/,crimson")
    flags = ["--amend", renaming, "--class-map", write(tmp_path / "two.txt", "red", "blue")]
    scores = evaluate(capsys, trained, data / "val", *flags)
    assert scores["count"] == 10 and scores["per_class"]["crimson"]["support"] == 5
    assert splits_of(data, " ".join(map(str, flags))).train.classes == ["crimson", "blue"]


def test_a_numbered_list_gives_names_in_the_order_of_its_numbers(tmp_path):
    assert read_class_map(str(write(tmp_path / "yolo.txt", "names:", "  1: blue # cold", "  0: red"))) == [
        "red",
        "blue",
    ]
    for last in ("blue", "1: blue"):
        with pytest.raises(UserError, match="a number of its own"):
            read_class_map(str(write(tmp_path / "yolo.txt", "0: red", "1: green", last)))


def draw_tiffs(folder, levels, dtype):
    rng = np.random.default_rng(0)
    for name, level in levels.items():
        (folder / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.normal(level, 12, (16, 16, *np.shape(level))).astype(dtype)
            Image.fromarray(pixels).save(folder / name / f"{number}.tif")
    return folder


def test_only_a_fourth_band_that_decides_the_class_stops_training(tmp_path):
    infrared = draw_tiffs(tmp_path / "infrared", {"a": (90, 120, 90, 180), "b": (90, 120, 90, 70)}, "uint8")
    with pytest.raises(UserError, match="band 4"):
        train(infrared, tmp_path / "1")
    visible = draw_tiffs(tmp_path / "visible", {"a": (180, 120, 90, 120), "b": (70, 120, 90, 120)}, "uint8")
    assert saved(train(visible, tmp_path / "2"))["classes"] == ["a", "b"]


def test_images_outside_the_range_of_the_model_are_refused(tmp_path, capsys):
    run = train(draw_tiffs(tmp_path / "narrow", {"cold": 1000, "hot": 3000}, "uint16"), tmp_path / "run")
    wide = draw_tiffs(tmp_path / "wide", {"cold": 16000, "hot": 48000}, "uint16")
    for script in (predict, evaluate):
        with pytest.raises(UserError, match="--pixel-range"):
            script(capsys, run, wide)
