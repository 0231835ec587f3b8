"""Warnings of what keeps a run from learning."""

import numpy as np
import pytest
from PIL import Image

from helpers import (
    TINY,
    train,
)


def marked_set(folder, size, patch_of):
    rng = np.random.default_rng(0)
    for number in range(80):
        pixels = rng.integers(0, 100, (*size, 3), np.uint8)
        pixels[patch_of(number % 2)] = 255
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


@pytest.mark.parametrize(("flags", "is_warned"), [("--hflip 0.5", True), ("", False)])
def test_mirror_image_classes_are_named(tmp_path, capsys, flags, is_warned):
    data = marked_set(tmp_path / "data", (16, 16), lambda label: np.s_[:, 11 * label : 11 * label + 5])
    train(
        data,
        tmp_path / "out",
        f"{TINY} --scale 1 1 --crop-pct 1 --val-fraction 0.5 --epochs 4 --eval-metric loss {flags}",
    )
    assert (
        "are mirror images, and a flip turns each into the other: add --hflip 0" in capsys.readouterr().err
    ) == is_warned


def test_a_crop_that_loses_the_class_is_named(tmp_path, capsys):
    data = marked_set(tmp_path / "data", (18, 32), lambda label: np.s_[:, [0, 1, -2, -1], label])
    train(data, tmp_path / "out", f"{TINY} --val-fraction 0.5 --no-aug --eval-metric loss --crop-mode center")
    err = capsys.readouterr().err
    assert "--crop-mode squash" in err.splitlines()[-3] and "mirror" not in err
