"""What each option does to a real run."""

import math
from functools import partial

import pytest
import timm
import torch
from timm.loss import BinaryCrossEntropy
from torch.overrides import TorchFunctionMode

import train as train_script
from helpers import (
    ONLINE,
    ROOT,
    SHARED,
    TINY,
    draw_set,
    evaluate,
    finish,
    history,
    options,
    saved,
    start,
    train,
)
from plainfit.errors import UserError
from plainfit.job import runtime
from plainfit.job.spans import Spans
from plainfit.models import checkpoint, hub, models
from plainfit.recipes import choosing
from plainfit.training import loop
from plainfit.training.step_log import StepLog

THREE_STEPS = f"{TINY} --epochs 1 --batch-size 15"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights_after(data, tmp_path_factory):
    known = {}

    def weights(flags):
        if flags not in known:
            state = saved(train(data, tmp_path_factory.mktemp("run"), f"{THREE_STEPS} {flags}"))["model"]
            known[flags] = list(state.values())[-2]  # the head's weight
        return known[flags]

    return weights


ALONE = """
--seed 1 --no-aug --scale 0.1 0.2 --ratio 2 3 --hflip 0.5 --vflip 0.5 --translate 2 --color-jitter 0.4 --aa rand-m9
--aa original --aa augmix-m5 --aa trivial --train-interpolation random --train-interpolation nearest --reprob 0.5
--mixup 1 --cutmix 1 --cutmix-minmax 0.3 0.6 --smoothing 0.1 --aug-repeats 3 --epoch-repeats 2 --mean 0.1 --std 0.9
--img-size 16 24 --in-chans 1 --crop-mode pad --crop-mode center --decode-scale 1 --drop 0.5 --bce-loss
--balance sampling --opt sgd --opt muon --opt-kwargs eps=0.1 --weight-decay 0.5 --clip-grad 0.001 --sched constant
--warmup-epochs 0 --min-lr 0.01 --ema --amp bf16 --grad-accum-steps 2
"""
ON_TOP = {
    "--reprob 0.5": ["--remode const", "--recount 3", "--resplit"],
    "--mixup 1 --cutmix 1": ["--mixup-prob 0.1", "--mixup-switch-prob 1", "--mixup-mode elem"],
    "--aa augmix-m5": ["--aug-splits 2"],
    "--no-aug": ["--crop-pct 0.5", "--interpolation nearest"],
    "--bce-loss --mixup 1": ["--bce-target-thresh 0.2"],
    "--opt sgd": ["--momentum 0.5"],
    "--ema": ["--ema-decay 0.01"],
    "--sched step --decay-epochs 0.6": ["--decay-rate 0.9", "--decay-epochs 5"],
    "--model test_resnet --model-kwargs {}": ["--drop-path 0.5", "--layer-decay 0.5"],
}


@pytest.mark.parametrize(
    ("base", "flags"),
    [("", f"--{flags.strip()}") for flags in ALONE.split("--")[1:]]
    + [(base, flags) for base in ON_TOP for flags in ON_TOP[base]],
)
def test_each_option_changes_the_result(weights_after, base, flags):
    assert not torch.equal(weights_after(base), weights_after(f"{base} {flags}"))


@pytest.mark.parametrize("flags", ["--workers 2", "--cache false", "--validation-batch-size 2", "--profile"])
def test_speed_options_do_not(weights_after, flags):
    assert torch.equal(weights_after(""), weights_after(flags))


def test_schedules(monkeypatch):
    def rate(flags, at):
        return train_script.learning_rate(options(f"--lr 1 --epochs 11 --warmup-epochs 1 {flags}"), at, at + 0.1)

    assert [rate("", at) for at in (0, 0.4, 1, 6, 11)] == pytest.approx([0.1, 0.5, 1, 0.5, 0])
    assert [rate("--sched step --decay-epochs 3", at) for at in (2.9, 3, 6)] == pytest.approx([1, 0.1, 0.01])
    monkeypatch.setattr(train_script, "WORLD_SIZE", 4)
    assert [rate(f"--sched constant --lr-scaling {kind}", 5) for kind in ("none", "linear", "sqrt")] == [1, 4, 2]


def test_the_default_rate_follows_the_task():
    cases = [("--pretrained false", 99), ("--freeze-backbone", 99), ("", 99), ("", 99_999)]
    assert [choosing.default_lr(options(flags), images) for flags, images in cases] == [1e-3, 1e-3, 5e-5, 3e-4]


def test_weight_decay_spares_norms_and_biases():
    groups = train_script.build_optimizer(options("--lr 1"), timm.create_model("plainnet"), CPU, False).param_groups
    assert {(weight.ndim > 1, group["weight_decay"]) for group in groups for weight in group["params"]} == {
        (True, 0.05),
        (False, 0),
    }


@pytest.mark.parametrize("amp", ["false", "fp16"])
def test_clipping_bounds_the_true_gradient(data, tmp_path, monkeypatch, amp):
    norms, step, scaler = [], torch.optim.SGD.step, torch.amp.GradScaler

    def watched(optimizer, *args, **kwargs):
        gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        norms.append(float(torch.nn.utils.get_total_norm(gradients)))
        return step(optimizer, *args, **kwargs)

    monkeypatch.setattr(torch.optim.SGD, "step", watched)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **kwargs: scaler(*args, init_scale=64.0, **kwargs))
    train(data, tmp_path, f"{THREE_STEPS} --opt sgd --clip-grad 0.01 --amp {amp}")
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


def test_layer_decay_scales_each_blocks_rate(data, tmp_path):
    flags = "--model test_vit --model-kwargs patch_size=8 depth=2 --layer-decay 0.5 --sched constant --warmup-epochs 0"
    groups = saved(train(data, tmp_path, f"{THREE_STEPS} {flags}"))["training"]["optimizer"]["param_groups"]
    assert sorted({group["lr"] for group in groups}) == pytest.approx([0.0025, 0.005, 0.01, 0.02])


def test_losses():
    logits, labels = torch.tensor([[2.0, 0.0], [0.5, 0.1]]), torch.tensor([0, 1])
    targets, weights = torch.eye(2), torch.tensor([0.5, 1.5])
    expected = torch.nn.functional.cross_entropy(logits, labels, weights)
    torch.testing.assert_close(
        train_script.compute_loss(options(), logits, labels, targets, weights, None, None, None), expected
    )
    bce = train_script.compute_loss(options("--bce-loss"), logits, labels, targets, torch.ones(2), None, None, None)
    torch.testing.assert_close(bce, BinaryCrossEntropy(smoothing=0)(logits, labels))


def test_class_weights_reach_the_loop(tmp_path):
    draw_set(tmp_path / "data", 4)
    draw_set(tmp_path / "data", 12, seed=1, colours={"red": (200, 50, 40)})
    plain, weighted = (
        train(tmp_path / "data", tmp_path / kind, f"{THREE_STEPS} --balance {kind}") for kind in ("none", "weights")
    )
    assert history(plain)[0]["train_loss"] != history(weighted)[0]["train_loss"]


def test_preprocessing_and_the_average_travel_in_the_checkpoint(data, tmp_path, capsys):
    flags = "--img-size 12 20 --in-chans 1 --mean 0.4 --std 0.3 --crop-mode pad --crop-pct 0.9"
    train(data, tmp_path, f"{TINY} {flags} --interpolation bilinear --ema")
    assert list(saved(tmp_path)["preprocess"].values()) == [[12, 20], [0.4], [0.3], 0.9, "pad", "bilinear", None]
    assert evaluate(capsys, tmp_path / "checkpoint.pth", data)["loss"] == history(tmp_path)[-1]["test_loss"]


@pytest.mark.parametrize(("choice", "fixed"), [("auto", True), ("false", False)])
def test_fine_tuning_on_a_small_set_keeps_batchnorm_statistics(trained, data, tmp_path, choice, fixed):
    train(data, tmp_path, f"{THREE_STEPS} --init-checkpoint {trained} --freeze-bn-stats {choice}")
    before, after = saved(trained, "best.pth")["model"], saved(tmp_path)["model"]
    assert torch.equal(before["features.2.running_mean"], after["features.2.running_mean"]) == fixed
    assert not torch.equal(before["features.0.weight"], after["features.0.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model resnet81", "Did you mean 'resnet18'"),
        ("--model resnet18.nope", "cannot look up"),
        ("--model resnet14t --model-kwargs {} --pretrained true", "(?s)cannot fetch.*--pretrained false"),
        ("--model-kwargs depht=3", "depht"),
        ("--img-size 2", "cannot take 2x2"),
        ("--opt typo_adamw", "unknown optimizer"),
        ("--device cuda:99", "not there"),
        ("--sync-bn", "only on CUDA"),
        ("--in-chans 1 --mean 0.1 0.2 0.3", "3 values"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(data, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(data, tmp_path, f"{TINY} {flags}")
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_recipes_run(recipe, tmp_path, monkeypatch):
    build = models.build
    monkeypatch.setattr(models, "build", lambda *args, pretrained=False: build(*args))  # the only download
    flags = f"--config {recipe} --epochs 1 --batch-size 4 --img-size 32 --test-path null --amp false --workers 0"
    out = train(draw_set(tmp_path / "data", 4), tmp_path / "out", flags)
    assert math.isfinite(history(out)[0]["train_loss"]) and checkpoint.load(out).classes == ["blue", "green", "red"]


@pytest.mark.hub
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real photos")
def test_real_photos(tmp_path, capsys):
    """With the published ResNet-18, which is downloaded."""
    photos = SHARED / "data/hymenoptera"
    flags = f"--data {photos} --output-dir {tmp_path} --img-size 96 --epochs 1 --freeze-backbone --no-aug"
    finish(start("train.py", f"{flags} --amp false --device cpu", **ONLINE))
    scores = evaluate(capsys, tmp_path, photos / "val")
    assert scores["count"] == 153 and scores["top1"] == history(tmp_path)[0]["best_top1"] > 75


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


RECIPES = [f"--config {path}" for path in sorted((ROOT / "configs").glob("*.yaml"))] + [
    "",
    "--mixup 1 --cutmix 1 --mixup-mode elem --reprob 1 --clip-grad 1",
    "--mixup 1 --mixup-mode pair",
]


@pytest.mark.parametrize("flags", RECIPES, ids=lambda flags: flags.split("/")[-1])
def test_a_step_never_waits_for_the_device(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(runtime, "seed_all", lambda *_, **__: None)  # the meta device has no generator
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *_, scaler=torch.amp.GradScaler, **__: scaler("cpu", enabled=False)
    )
    small = "--model test_resnet --model-kwargs {} --img-size 32 --batch-size 4 --workers 0 --crop-mode center"
    unfused = "--opt-kwargs fused=False" if options(flags).opt == "adamw" else ""  # the meta device has no fused kernel
    typed = options(f"{flags} {small} {unfused} --amp false --output-dir {tmp_path}", draw_set(tmp_path / "data", 5))
    cfg, splits = choosing.resolve(typed, None, device := torch.device("meta"))
    preprocess = hub.resolve_preprocess(vars(cfg), {})
    model = models.build(cfg.model, {"in_chans": cfg.in_chans}, 3)
    run = train_script.build_run(
        cfg, splits, models.Classifier(model, "", {}, splits.train.classes, preprocess), device
    )
    steps = StepLog(cfg, run.progress, len(splits.train), print)
    job = loop.Loop(run, steps, Spans(False, ""), train_script.own_transform, train_script.begin_epoch)
    syncs, counts = HostSyncs(), []
    monkeypatch.setattr(loop, "end_step", lambda job: counts.append(len(syncs.found)))
    with loop.epoch(job) as batches, syncs:
        train_script.train_one_epoch(run, job, batches)
    assert len(counts) >= 3 and syncs.found[counts[0] :] == []  # the first step sets things up


@pytest.mark.parametrize("compiled", [True, False])
def test_compile_traces_the_model(data, tmp_path, monkeypatch, compiled):
    graphs = []

    def backend(graph, inputs):  # the default one needs a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    train(data, tmp_path, f"{TINY} --epochs 1 --batch-size 15 --compile {compiled}")
    assert bool(graphs) == compiled


def test_without_validation_the_last_epoch_is_shipped(data, tmp_path, capsys):
    train(data / "train", tmp_path, f"{TINY} --val-fraction 0 --test-path {data / 'val'}")
    assert "neither scored nor calibrated" in capsys.readouterr().err and history(tmp_path)[-1]["train_images"] == 45
    best = saved(tmp_path, "best.pth")
    torch.testing.assert_close(best["model"], saved(tmp_path)["model"], rtol=0, atol=0)
    assert (best["epoch"], best["temperature"]) == (2, 1) and "neither scored" in (tmp_path / "report.html").read_text()
    assert saved(train(data / "train", tmp_path, f"{TINY} --val-fraction 0 --epochs 3"), "best.pth")["epoch"] == 3
