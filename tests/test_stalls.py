"""What would make a fast GPU wait, checked on the CPU."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch.overrides import TorchFunctionMode

import augment
import checkpoint
import inference
import loaders
import models
import runtime
import train as train_script
from errors import UserError
from helpers import ROOT, TINY, draw_set, history, on_call, options, train
from run_folder import Progress
from spans import Spans
from step_log import StepLog


def test_training_goes_on_while_a_snapshot_is_written(data, tmp_path, monkeypatch):
    whole = train(data, tmp_path / "whole", f"{TINY} --checkpoint-freq 1")
    stepped_on, waits = threading.Event(), []
    on_call(monkeypatch, checkpoint, "save", 1, lambda: waits.append(stepped_on.wait(30)))
    on_call(monkeypatch, train_script, "compute_loss", 10, stepped_on.set)  # in the second epoch
    late = train(data, tmp_path / "late", f"{TINY} --checkpoint-freq 1")
    first, second = (checkpoint.read(folder / "checkpoint0001.pth") for folder in (whole, late))
    torch.testing.assert_close(
        *([saved["model"], saved["training"]["optimizer"]["state"]] for saved in (first, second)), rtol=0, atol=0
    )
    assert waits == [True]


def test_a_failed_write_stops_the_run(data, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise UserError("No space left")

    monkeypatch.setattr(checkpoint, "save", full_disk)
    with pytest.raises(UserError, match="No space left"):
        train(data, tmp_path, f"{TINY} --epochs 99999")


def test_short_batches_are_not_compiled(data, tmp_path, monkeypatch):
    shapes = []

    def backend(graph, inputs):
        shapes.append(
            next(value.shape for value in inputs if isinstance(value, torch.Tensor) and value.shape[-1] == 16)
        )
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert len(history(train(data, tmp_path, f"{TINY} --compile"))) == 2  # 45 images in batches of 8
    assert shapes == [(8, 3, 16, 16)]


class HostSyncs(TorchFunctionMode):
    """Notes the blocking copies to the meta device. Reading a value from that device is an error by itself."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, kwargs = function(*args, **kwargs or {}), kwargs or {}
        from_host = function in (torch.tensor, torch.as_tensor) or (function is torch.Tensor.to and args[0].is_cpu)
        if from_host and result.is_meta and not kwargs.get("non_blocking"):
            self.found.append((function, result.shape))
        return result


RECIPES = [f"--config {path}" for path in sorted((ROOT / "configs").glob("*.yaml"))]
RECIPES += ["", "--mixup 1 --cutmix 1 --mixup-mode elem --reprob 1 --clip-grad 1", "--mixup 1 --mixup-mode pair"]


@pytest.mark.parametrize("flags", RECIPES, ids=lambda flags: flags.split("/")[-1])
def test_a_step_never_waits_for_the_device(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(runtime, "seed_all", lambda *_, **__: None)  # the meta device has no generator
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *_, scaler=torch.amp.GradScaler, **__: scaler("cpu", enabled=False)
    )
    small = "--model test_resnet --model-kwargs {} --img-size 32 --batch-size 4 --workers 0 --test-path null"
    unfused = "--opt-kwargs fused=False" if options(flags).opt == "adamw" else ""  # the meta device has no fused kernel
    typed = options(f"{flags} {small} {unfused} --amp false --output-dir {tmp_path}", draw_set(tmp_path / "data", 5))
    cfg, splits = train_script.resolve(typed, None, device := torch.device("meta"))
    preprocess = models.resolve_preprocess(vars(cfg), {})
    model = models.build(cfg.model, {"in_chans": cfg.in_chans}, 3)
    run = train_script.build_run(
        cfg, models.Classifier(model, "", {}, splits.train.classes, preprocess), Progress([]), device
    )
    loader, syncs, counts = loaders.TrainLoader(cfg, splits.train, preprocess, device), HostSyncs(), []
    steps = StepLog(cfg, run.progress, device, len(splits.train))
    with syncs:
        train_script.train_one_epoch(
            run, run.model, loader, steps, Spans(False, ""), lambda: counts.append(len(syncs.found))
        )
    assert len(counts) >= 3 and syncs.found[counts[0] :] == []  # the first step sets things up


@pytest.mark.parametrize("mode", ["batch", "elem", "pair"])
def test_mixing_gives_timms_bits(mode):
    cfg, labels = (
        options(f"--mixup 0.8 --cutmix 1 --mixup-prob 0.8 --smoothing 0.1 --mixup-mode {mode}"),
        torch.arange(12) % 5,
    )
    for seed in range(5):
        inputs = torch.randn(12, 3, 9, 9)
        np.random.seed(seed)
        expected = Mixup(0.8, 1.0, prob=0.8, mode=mode, label_smoothing=0.1, num_classes=5)(inputs.clone(), labels)
        np.random.seed(seed)
        torch.testing.assert_close(augment.mix(cfg, inputs, labels, 5), expected, rtol=0, atol=0)


def test_folding_for_validation_leaves_the_model_alone(trained):
    classifier, pixels = checkpoint.load(trained), torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    before = {name: tensor.clone() for name, tensor in classifier.model.state_dict().items()}
    quick = inference.optimized(classifier, torch.device("cpu"), share_weights=True)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in quick.model.modules()) == 2  # after a pooling
    torch.testing.assert_close(quick.logits(pixels), classifier.logits(pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in classifier.model.parameters())
