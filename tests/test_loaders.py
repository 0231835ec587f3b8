"""Training batches."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import loaders
import models
import preprocess
from helpers import (
    TINY,
    options,
    saved,
    train,
)
from loaders import TrainLoader
from sources import open_source


@pytest.mark.parametrize(("free_mib", "workers"), [(64, 5), (8, 0), (8000, 15)])
def test_workers_fit_the_shared_memory(monkeypatch, capsys, free_mib, workers):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    view = preprocess.Preprocess([224, 224], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    assert loaders.workers_that_fit(15, options(), view) == workers
    assert ("--shm-size" in capsys.readouterr().err) == (workers < 15)


@pytest.mark.parametrize("pinned", [True, False])
def test_pin_memory_reaches_a_cuda_loader(data, pinned):
    cfg = options(f"{TINY} --cache false --workers 0 --pin-memory {pinned}", data)
    source, preprocess = open_source(str(data / "train"), cfg), models.resolve_preprocess(vars(cfg), {})
    assert TrainLoader(cfg, source, preprocess, torch.device("cuda")).loader.pin_memory == pinned


def test_a_frozen_backbone_without_augmentation_runs_once(trained, data, tmp_path, monkeypatch):
    seen, forward = [], models.PlainNet.forward
    monkeypatch.setattr(models.PlainNet, "forward", lambda model, x: seen.append(len(x)) or forward(model, x))
    monkeypatch.setattr("unfamiliar.add_to_best", lambda *_: None)
    flags = f"{TINY} --init-checkpoint {trained} --freeze-backbone --no-aug --epochs 4"
    once = train(data, tmp_path / "once", flags)
    assert 60 <= sum(seen) < 70
    monkeypatch.setattr("loaders.MOST_STORED_FEATURES", 0)
    torch.testing.assert_close(
        saved(once)["model"], saved(train(data, tmp_path / "each", flags))["model"], atol=1e-3, rtol=0
    )
    assert sum(seen) > 300
