"""From a table's cells to files."""

import os

import pytest

from helpers import (
    draw_set,
    open_source,
    options,
)
from listings import EXPECTED, NAMES, ROWS, labelled, parts, table, touch, write
from plainfit.errors import UserError


def test_ids_that_fit_masks_too_are_refused(in_folder_with_images):
    touch(*(f"train_masks/{i}.png" for i, _ in ROWS))
    table("id,label", lambda i, name: f"{i},{name}", "train.csv")
    with pytest.raises(UserError, match="fits 2 files"):
        parts("train.csv")
    for flags in ("--image-dir images", "--exclude train_masks"):
        assert labelled(parts("train.csv", flags)[0]) == EXPECTED


@pytest.mark.parametrize("prefix", ["", "val/red/"])
def test_a_missing_csv_image_gets_no_stand_in(tmp_path, prefix):
    for split in ("train/val", "val"):
        draw_set(tmp_path / split, 3)
    (tmp_path / "val/red/red0_0.png").unlink()
    (tmp_path / "val.csv").write_text("id,label\n" + "".join(f"{prefix}red0_{i}.png,red\n" for i in range(3)))
    names = open_source(str(tmp_path / "val.csv"), options()).names
    assert [os.path.isfile(name) for name in names] == [False, True, True]


def test_ids_that_lost_their_zeros(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(f"images/{i:02}.bmp" for i in range(30)))
    write("x.csv", "id,label", *(f"{i},{NAMES[i % 3]}" for i in range(30)))
    assert [name for name, _ in labelled(parts("x.csv")[0])] == [f"{i:02}.bmp" for i in range(30)]
    assert labelled(parts("x.csv", version=2)[0])[0][0] == "0"  # a stopped run goes on with what it had
