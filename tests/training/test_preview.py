"""What the model would see."""

import pytest
from PIL import Image

from helpers import (
    TINY,
    train,
)
from plainfit.errors import UserError


def test_preview_saves_a_picture_and_nothing_else(data, tmp_path):
    train(data, tmp_path / "out", f"{TINY} --batch-size 9 --cutmix 1 --preview {tmp_path / 'batch.png'}")
    assert Image.open(tmp_path / "batch.png").size == (3 * 164, 3 * 178) and not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="among the data"):
        train(data, tmp_path / "out", f"{TINY} --preview {next(data.glob('*/*/*.png'))}")
