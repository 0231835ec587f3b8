"""Options whose effect does not show in the weights."""

from functools import partial

import pytest
import torch

import inference
import models
from helpers import TINY, draw_set, history, options, train
from loaders import TrainLoader
from sources import open_source


def test_train_split_picks_the_part(tmp_path):
    for seed, (part, per_class) in enumerate({"train": 2, "extra": 3, "val": 1}.items()):
        draw_set(tmp_path / "data" / part, per_class, seed)
    out = train(tmp_path / "data", tmp_path / "out", f"{TINY} --train-split extra")
    assert history(out)[0]["train_images"] == 9


@pytest.mark.parametrize("compiled", [True, False])
def test_compile_traces_the_model(data, tmp_path, monkeypatch, compiled):
    graphs = []

    def backend(graph, inputs):  # the default one needs a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    train(data, tmp_path, f"{TINY} --epochs 1 --batch-size 15 --compile {compiled}")
    assert bool(graphs) == compiled


def test_validation_batch_size_reaches_the_model(data, tmp_path, monkeypatch):
    sizes, logits_of = [], inference.logits_of

    def watched(classifier, pixels, settings):
        sizes.append(len(pixels))
        return logits_of(classifier, pixels, settings)

    monkeypatch.setattr(inference, "logits_of", watched)
    train(data, tmp_path, f"{TINY} --epochs 1 --validation-batch-size 4")
    assert sorted(sizes[:4]) == [3, 4, 4, 4] and max(sizes) == 4


@pytest.mark.parametrize("pinned", [True, False])
def test_pin_memory_reaches_a_cuda_loader(data, pinned):
    cfg = options(f"{TINY} --cache false --workers 0 --pin-memory {pinned}", data)
    source, preprocess = open_source(str(data / "train"), cfg), models.resolve_preprocess(vars(cfg), {})
    assert TrainLoader(cfg, source, preprocess, torch.device("cuda")).loader.pin_memory == pinned


def test_deterministic_reaches_torch(data, tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert not torch.are_deterministic_algorithms_enabled()
    train(data, tmp_path, f"{TINY} --epochs 1 --deterministic")
    assert torch.are_deterministic_algorithms_enabled()
