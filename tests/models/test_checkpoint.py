"""Files that are damaged or must not open."""

import os
import random

import pytest
import torch

from helpers import (
    saved,
)
from plainfit.errors import UserError
from plainfit.models import checkpoint


def test_files_that_must_not_open(trained, tmp_path):
    class RunsCode:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    best = saved(trained, "best.pth")
    for change, message in (
        ({"model": RunsCode()}, "would run code"),
        ({"format_version": 99}, "format_version 99"),
        ({"model_name": "hf-hub:someone/resnet18"}, "needs the model"),
        ({"model_kwargs": {"checkpoint_path": "other.pth"}}, "name other files"),
        ({"model_kwargs": {}}, "do not fit"),
    ):
        torch.save(best | change, tmp_path / "x.pth")
        with pytest.raises(UserError, match=message):
            checkpoint.load(tmp_path / "x.pth")
    assert not (tmp_path / "ran").exists()


def test_no_flipped_bit_changes_what_is_read(unbroken, tmp_path):
    content, rng = (unbroken / "best.pth").read_bytes(), random.Random(0)
    refused = 0
    for place in [rng.randrange(len(content)) for _ in range(100)] + rng.sample(range(-2500, 0), 200):
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.randrange(8)
        (tmp_path / "flipped.pth").write_bytes(flipped)
        try:
            read = checkpoint.read(tmp_path / "flipped.pth")
        except checkpoint.DamagedCheckpoint:
            refused += 1
            continue
        torch.testing.assert_close(read["model"], saved(unbroken, "best.pth")["model"], rtol=0, atol=0)
    assert 0 < refused < 300  # some bits are padding
