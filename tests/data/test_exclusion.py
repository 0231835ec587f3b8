"""--exclude."""

import os

import pytest

from listings import ROWS, parts, touch, write
from plainfit.errors import UserError


def test_exclude_by_list(in_folder_with_images, capsys):
    touch(*(f"set/{split}/{name}/{i}.jpg" for i, name in ROWS for split in ("train", "val")))
    write("lists/a.txt", "set/train/blue/0.jpg", "", "val/red/2.jpg")
    write("lists/b.csv", "reason,path", f"copy,{os.path.abspath('set/val/red/5.jpg')}")
    write("lists/none.csv", "path,reason")
    train, val, _ = parts("set", "--exclude lists/a.txt lists/b.csv lists/none.csv set/train/green/1.jpg '*.gif'")
    assert train.counts().tolist() == [1, 1, 2] and val.counts().tolist() == [2, 2, 0]
    said = capsys.readouterr().err
    assert "left out 4 images" in said and "'*.gif' matches no image" in said
    with pytest.raises(UserError, match="does not exist"):
        parts("set", "--exclude gone.csv")
