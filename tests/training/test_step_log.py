"""The log of training steps."""

import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import (
    TINY,
    history,
    train,
)


def test_what_it_prints_and_sends_to_tensorboard(data, tmp_path, capsys):
    train(data, tmp_path, f"{TINY} --lr 1e-7 --log-interval 3 --use-tsboard")
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err and "blue 15 + 5" in err and "Total time" in err
    pattern = (
        r"Epoch \[1\]\[3/6\]  lr: 1.0e-07, eta: 0:\d\d:\d\d, step time: [\d.]+, data time: [\d.]+, \d+ img/s, loss: "
    )
    assert re.search(pattern, err)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [3, 6, 9, 12]
    assert board.Scalars("validation/top1")[-1].value == pytest.approx(history(tmp_path)[-1]["test_top1"])
