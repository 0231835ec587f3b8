"""Folders that may not hold what they seem to."""

import re
import shutil

import pytest

from helpers import (
    draw_set,
    splits_of,
)
from listings import EXPECTED, NAMES, ROWS, labelled, parts, touch


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.jpg", "masks/{}.jpg"])
def test_the_advice_on_masks_works(in_folder_with_images, mask, capsys):
    touch(*(f"my_masks/{name}/{file}" for i, name in ROWS for file in (f"{i}.jpg", mask.format(i))))
    assert len(parts("my_masks")[0]) == 12
    advice = capsys.readouterr().err.split("add ")[1]
    assert sorted(labelled(parts("my_masks", advice)[0])) == EXPECTED
    said = capsys.readouterr().err
    assert "left out 6 images" in said and "Warning" not in said


@pytest.mark.parametrize(
    ("place", "said"),
    [("{top}/images/{name}", "each holds the same folders"), ("{top}/{top}_{name}", "6 folders further down")],
)
def test_folders_below_the_classes_are_named_with_the_way_to_use_them(tmp_path, monkeypatch, capsys, place, said):
    monkeypatch.chdir(tmp_path)
    touch(*(f"set/{place.format(top=top, name=name)}/{top}.jpg" for top in "ab" for name in NAMES))
    assert parts("set")[0].classes == ["a", "b"]
    err = capsys.readouterr().err
    assert said in err
    classes = parts("set", re.search(r"--label-pattern '.*?'", err)[0])[0].classes
    assert {name.split("_")[-1] for name in classes} == set(NAMES) and not capsys.readouterr().err


def test_folders_of_unlabelled_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    touch(*(f"set/{name}/1.jpg" for name in ("a", "b", "no_label", "_unsure", "_unfamiliar")))
    assert parts("set")[0].classes == ["a", "b", "no_label"] and "--exclude 'no_label'" in capsys.readouterr().err
    assert len(parts("set", version=2)[0].classes) == 5  # a stopped run goes on with what it had


def test_a_set_that_holds_a_copy_of_itself(tmp_path, capsys):
    shutil.copytree(draw_set(tmp_path / "set", 5), tmp_path / "copy").rename(tmp_path / "set/set")
    splits_of(tmp_path / "set")
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "repeat the set" in line)
    assert splits_of(tmp_path / "set", warning[warning.index("--exclude") :]).train.classes == ["blue", "green", "red"]
