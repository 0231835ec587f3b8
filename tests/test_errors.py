"""A mistake becomes one message."""

import os
import sys

import pytest
import torch

from plainfit import errors


def test_any_name_can_be_printed(capfd):
    sys.stdout.reconfigure(errors="strict")
    with errors.explained():
        print(os.fsdecode(b"caf\xe9"))
    assert capfd.readouterr().out == "caf\\udce9\n"


def test_out_of_memory_names_the_options(capsys):
    with pytest.raises(SystemExit), errors.explained():
        torch.empty(2**60, dtype=torch.uint8)
    assert "halve batch_size and double grad_accum_steps" in capsys.readouterr().err
