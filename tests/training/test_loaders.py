"""Training batches."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import (
    TINY,
    open_source,
    options,
    saved,
    train,
)
from plainfit.data.image_set import from_files
from plainfit.imaging.preprocess import Preprocess
from plainfit.models import hub, own_models
from plainfit.options.options import Config
from plainfit.training import loaders
from plainfit.training.loaders import TrainLoader


@pytest.mark.parametrize(("free_mib", "workers"), [(64, 5), (8, 0), (8000, 15)])
def test_workers_fit_the_shared_memory(monkeypatch, capsys, free_mib, workers):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    view = Preprocess([224, 224], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    assert loaders.workers_that_fit(15, options(), view) == workers
    assert ("--shm-size" in capsys.readouterr().err) == (workers < 15)


@pytest.mark.parametrize("pinned", [True, False])
def test_pin_memory_reaches_a_cuda_loader(data, pinned):
    cfg = options(f"{TINY} --cache false --workers 0 --pin-memory {pinned}", data)
    source, preprocess = open_source(str(data / "train"), cfg), hub.resolve_preprocess(vars(cfg), {})
    assert TrainLoader(cfg, source, preprocess, torch.device("cuda")).loader.pin_memory == pinned


def test_a_frozen_backbone_without_augmentation_runs_once(trained, data, tmp_path, monkeypatch):
    seen, forward = [], own_models.PlainNet.forward
    monkeypatch.setattr(own_models.PlainNet, "forward", lambda model, x: seen.append(len(x)) or forward(model, x))
    monkeypatch.setattr("plainfit.runs.best_model.add_familiar", lambda *_: None)
    flags = f"{TINY} --init-checkpoint {trained} --freeze-backbone --no-aug --epochs 4 --cache false"
    once = train(data, tmp_path / "once", flags)
    assert 60 <= sum(seen) < 80
    monkeypatch.setattr("plainfit.training.loaders.MOST_STORED_FEATURES", 0)
    torch.testing.assert_close(
        saved(once)["model"], saved(train(data, tmp_path / "each", flags))["model"], atol=1e-3, rtol=0
    )
    assert sum(seen) > 300


def test_sampling_options():
    source = from_files("skewed", ((str(i), "rare" if i < 50 else "usual") for i in range(1050)))

    def order(flags, epoch=1):
        return loaders.epoch_order(options(flags), source, epoch, None)

    assert sorted(order("")) == list(range(1050)) and (order("") != order("", 2)).any()
    assert set(np.bincount(order("--epoch-repeats 3"))) == {3}
    assert set(np.bincount(order("--aug-repeats 3"))) == {0, 3}
    assert 0.45 < (order("--balance sampling") < 50).mean() < 0.55
    torch.testing.assert_close(source.class_weights() * torch.tensor([50, 1000]), torch.tensor([525.0, 525.0]))


def test_any_plan_covers_each_image_once_and_resumes_at_any_step(monkeypatch):
    rng = random.Random(0)
    for _ in range(150):
        length, ranks, size, accumulate = rng.randint(1, 80), rng.randint(1, 4), rng.randint(1, 9), rng.randint(1, 3)
        cfg = Config(batch_size=size, grad_accum_steps=accumulate)
        monkeypatch.setattr(loaders, "WORLD_SIZE", ranks)
        plans = []
        for rank in range(ranks):
            monkeypatch.setattr(loaders, "RANK", rank)
            plans.append(loaders.plan_batches(cfg, np.arange(length), 1, 0))
        assert sorted(row for plan in plans for request in plan for row in request.rows) == list(range(length))
        assert len({tuple(request.ends_step for request in plan) for plan in plans}) == 1
        assert max(len(request.rows) for plan in plans for request in plan) <= size
        bounds = loaders.step_bounds(0, length, size * ranks * accumulate)
        assert all(
            loaders.step_bounds(at, length, size * ranks * accumulate) == bounds[i:] for i, at in enumerate(bounds)
        )
