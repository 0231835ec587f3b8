"""Identical images in two places."""

import shutil

import pytest

from helpers import (
    TINY,
    assert_same_run,
    draw_set,
    history,
    splits_of,
    train,
)
from plainfit.errors import UserError


def test_duplicates_and_bad_files_are_reported(data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(copy / "train/red/red0_0.png", copy / "val/red/leak.png")
    shutil.copy(copy / "train/red/red0_1.png", copy / "train/blue/twice.png")
    (copy / "train/red/empty.jpg").touch()
    (copy / "val/red/cut.png").write_bytes((copy / "val/red/red1_0.png").read_bytes()[:200])
    out = train(copy, tmp_path / "out", f"{TINY} --batch-size 15")
    for text in (capsys.readouterr().err, (out / "report.html").read_text()):
        assert all(name in text for name in ("leak.png", "twice.png", "empty.jpg", "cut.png"))
    assert history(out)[0]["train_images"] == 45  # without the copy of leak.png
    assert_same_run(out, train(copy, tmp_path / "uncached", f"{TINY} --batch-size 15 --cache false"))


def test_a_link_to_the_training_folder_is_no_validation_set(tmp_path):
    (tmp_path / "val").symlink_to(draw_set(tmp_path / "train", 2))
    with pytest.raises(UserError, match="must be separate"):
        splits_of(tmp_path)
