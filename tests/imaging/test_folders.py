"""Finding the images below a folder."""

import os
import unicodedata

import pytest

from helpers import (
    draw_set,
    splits_of,
)
from listings import NAMES, ROWS, parts, touch
from plainfit.errors import UserError


def test_an_unreadable_folder_is_named(in_folder_with_images, monkeypatch):
    def scandir(folder, real=os.scandir):
        if os.path.basename(folder) in ("lost+found", "secret"):  # root may read anything, so chmod would not do
            raise PermissionError(13, "Permission denied")
        return real(folder)

    touch("set/a/1.jpg", "set/b/1.jpg", "set/lost+found/1")
    monkeypatch.setattr(os, "scandir", scandir)
    assert parts("set")[0].classes == ["a", "b"]
    os.mkdir("set/b/secret")
    with pytest.raises(UserError, match=r"no permission to read the folder .*secret"):
        parts("set")


def test_labels_from_file_names(in_folder_with_images):
    touch(*(f"set/train/{name}.{i}.jpg" for i, name in ROWS), "set/test1/1.jpg", "set/test/1.jpg")
    for data in ("set", "set/train"):
        with pytest.raises(UserError, match="--label-pattern"):
            parts(data)
        train, val, _ = parts(data, r"--label-pattern '^([a-z]+)\.'")
        assert train.classes == NAMES and train.counts().tolist() == [2, 2, 2] and val is None
    with pytest.raises(UserError, match=r"no label in the name of .*green\.1\.jpg"):
        parts("set/train", "--label-pattern '(blue)'")
    touch("vehicles/train/1.jpg", "vehicles/bus/1.jpg")
    assert parts("vehicles")[0].classes == ["bus", "train"]


def test_clutter_links_and_names(tmp_path, capsys):
    decomposed = unicodedata.normalize("NFD", "café")
    data = draw_set(tmp_path / "train", 1, colours=dict.fromkeys(["10", "2", "a, b", decomposed, "猫"], (9, 9, 9)))
    draw_set(tmp_path / "val", 1, seed=1, colours={"café": (9, 9, 9)})
    draw_set(data, 1, seed=2, colours=dict.fromkeys([".ipynb_checkpoints", "__MACOSX", "2/.hidden"], (9, 9, 9)))
    for name in ("._20_0.png", "Thumbs.db", "notes.txt", "more.txt"):
        (data / "2" / name).write_text("x")
    os.mkfifo(data / "2/pipe.png")
    (data / "2/20_0.png").rename(data / "2/no_extension")
    for name, target in (
        ("loop", "."),
        ("up", "../.."),
        ("self", "self"),
        ("out", draw_set(tmp_path / "far", 1, seed=3)),
    ):
        (data / "10" / name).symlink_to(target)
    splits = splits_of(tmp_path)
    assert dict(zip(splits.train.classes, splits.train.counts(), strict=True)) == {
        "2": 1,
        "10": 4,
        "a, b": 1,
        "café": 1,
        "猫": 1,
    }
    assert splits.train.classes[:2] == ["2", "10"] and splits.val.labels.tolist() == [3]
    assert "Passed over 4 files that are not images: 2 .txt" in capsys.readouterr().err
