"""A mistake becomes one message."""

import os
import shlex
import sys

import pytest
import torch

from helpers import draw_set, splits_of
from plainfit import errors
from plainfit.errors import UserError


def test_any_name_can_be_printed(capfd):
    sys.stdout.reconfigure(errors="strict")
    with errors.reporting_errors():
        print(os.fsdecode(b"caf\xe9"))
    assert capfd.readouterr().out == "caf\\udce9\n"


def test_out_of_memory_names_the_options(capsys):
    with pytest.raises(SystemExit), errors.reporting_errors():
        torch.empty(2**60, dtype=torch.uint8)
    assert "halve batch_size and double grad_accum_steps" in capsys.readouterr().err


def test_suggested_commands_quote_their_paths(tmp_path):
    folder = draw_set(tmp_path, 2, colours={"My Photos": (0, 0, 0)}) / "My Photos"
    with pytest.raises(UserError) as refusal:
        splits_of(folder)
    assert str(folder) in shlex.split(str(refusal.value).rpartition("python ")[2])
