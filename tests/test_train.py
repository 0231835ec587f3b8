"""What each option does to a real run."""

import json
import math
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.loss import BinaryCrossEntropy

import checkpoint
import models
import run_folder
import train as train_script
from errors import UserError
from files import Writer
from helpers import ROOT, SHARED, TINY, assert_same_run, draw_set, evaluate, history, options, run, saved, train

ONE_EPOCH = f"{TINY} --epochs 1 --batch-size 15"
CPU = torch.device("cpu")


def test_the_run_folder(trained, data, capsys):
    assert {path.name for path in trained.glob("[a-z]*")} == {
        *("checkpoint.pth", "checkpoint.prev.pth", "checkpoint0002.pth", "checkpoint0004.pth"),
        *("best.pth", "config.yaml", "log.txt", "report.html"),
    }
    lines, best = history(trained), saved(trained, "best.pth")
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert {"n_parameters", "train_loss", "test_loss", "test_top1"} < lines[0].keys()
    assert best["scores"]["top1"] == max(line["test_top1"] for line in lines) == 100
    assert "training" not in best and best["classes"] == ["blue", "green", "red"]
    timm.create_model(best["model_name"], num_classes=3, **best["model_kwargs"]).load_state_dict(best["model"])
    (step_log,) = trained.glob("*.log.json")
    step = json.loads(step_log.read_text().splitlines()[0])
    assert {"mode", "epoch", "iter", "lr", "loss", "time", "data_time", "memory"} < step.keys()
    scores = evaluate(capsys, trained / "checkpoint0002.pth", data / "val")
    assert (scores["top1"], scores["loss"]) == (lines[1]["test_top1"], lines[1]["test_loss"])


def test_the_saved_config_repeats_the_run(trained, data, tmp_path):
    assert_same_run(trained, train(data, tmp_path, f"--config {trained / 'config.yaml'}"))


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


@pytest.fixture(scope="module")
def weights_after(data, tmp_path_factory):
    known = {}

    def weights(flags):
        if flags not in known:
            state = saved(train(data, tmp_path_factory.mktemp("run"), f"{ONE_EPOCH} {flags}"))["model"]
            known[flags] = list(state.values())[-2]  # the head's weight
        return known[flags]

    return weights


ALONE = """
--seed 1 --no-aug --scale 0.1 0.2 --ratio 2 3 --hflip 0 --vflip 0.5 --translate 2 --color-jitter 0.4 --aa rand-m9
--aa original --aa augmix-m5 --aa trivial --train-interpolation random --train-interpolation nearest --reprob 0.5
--mixup 1 --cutmix 1 --cutmix-minmax 0.3 0.6 --smoothing 0.1 --aug-repeats 3 --epoch-repeats 2 --mean 0.1 --std 0.9
--img-size 16 24 --in-chans 1 --crop-mode pad --crop-mode squash --decode-scale 1 --drop 0.5 --bce-loss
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
    assert [train_script.default_lr(options(flags), images) for flags, images in cases] == [1e-3, 1e-3, 5e-5, 3e-4]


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
    train(data, tmp_path, f"{ONE_EPOCH} --opt sgd --clip-grad 0.01 --amp {amp}")
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


def test_layer_decay_scales_each_blocks_rate(data, tmp_path):
    flags = "--model test_vit --model-kwargs patch_size=8 depth=2 --layer-decay 0.5 --sched constant --warmup-epochs 0"
    groups = saved(train(data, tmp_path, f"{ONE_EPOCH} {flags}"))["training"]["optimizer"]["param_groups"]
    assert sorted({group["lr"] for group in groups}) == pytest.approx([0.0025, 0.005, 0.01, 0.02])


def test_losses():
    logits, labels = torch.tensor([[2.0, 0.0], [0.5, 0.1]]), torch.tensor([0, 1])
    targets, weights = torch.eye(2), torch.tensor([0.5, 1.5])
    expected = torch.nn.functional.cross_entropy(logits, labels, weights)
    torch.testing.assert_close(train_script.compute_loss(options(), logits, labels, targets, weights), expected)
    bce = train_script.compute_loss(options("--bce-loss"), logits, labels, targets, torch.ones(2))
    torch.testing.assert_close(bce, BinaryCrossEntropy(smoothing=0)(logits, labels))


def test_class_weights_reach_the_loop(tmp_path):
    draw_set(tmp_path / "data", 4)
    draw_set(tmp_path / "data", 12, seed=1, colours={"red": (200, 50, 40)})
    plain, weighted = (
        train(tmp_path / "data", tmp_path / kind, f"{ONE_EPOCH} --balance {kind}") for kind in ("none", "weights")
    )
    assert history(plain)[0]["train_loss"] != history(weighted)[0]["train_loss"]


def test_preprocessing_and_the_average_travel_in_the_checkpoint(data, tmp_path, capsys):
    flags = "--img-size 12 20 --in-chans 1 --mean 0.4 --std 0.3 --crop-mode pad --crop-pct 0.9"
    train(data, tmp_path, f"{TINY} {flags} --interpolation bilinear --ema")
    assert list(saved(tmp_path)["preprocess"].values()) == [[12, 20], [0.4], [0.3], 0.9, "pad", "bilinear", None]
    assert evaluate(capsys, tmp_path / "checkpoint.pth", data)["loss"] == history(tmp_path)[-1]["test_loss"]


def test_a_new_head_is_fitted_on_a_frozen_backbone(trained, tmp_path):
    draw_set(tmp_path / "data", 10, colours={"cyan": (30, 200, 200), "orange": (230, 130, 20)})
    flags = f"--init-checkpoint {trained} --freeze-backbone --epochs 1 --device cpu"
    out = train(tmp_path / "data", tmp_path / "out", flags)
    before, after = saved(trained, "best.pth")["model"], saved(out)["model"]
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["head.weight", "head.bias"]
    assert history(out)[0]["head_fit_top1"] == 100 and saved(out)["preprocess"]["img_size"] == [16, 16]
    assert len(history(train(tmp_path / "data", out, f"{flags} --epochs 2"))) == 2
    assert "head_fit_top1" not in history(train(tmp_path / "data", tmp_path / "off", f"{flags} --head-fit-images 0"))[0]


@pytest.mark.parametrize(("choice", "fixed"), [("auto", True), ("false", False)])
def test_fine_tuning_on_a_small_set_keeps_batchnorm_statistics(trained, data, tmp_path, choice, fixed):
    train(data, tmp_path, f"{ONE_EPOCH} --init-checkpoint {trained} --freeze-bn-stats {choice}")
    before, after = saved(trained, "best.pth")["model"], saved(tmp_path)["model"]
    assert torch.equal(before["features.2.running_mean"], after["features.2.running_mean"]) == fixed
    assert not torch.equal(before["features.0.weight"], after["features.0.weight"])


@pytest.mark.parametrize("metric", ["loss", "top1", "balanced_accuracy", "macro_f1"])
def test_the_chosen_metric_picks_the_best(metric):
    plain = {"loss": 1.0, "top1": 50, "balanced_accuracy": 50, "macro_f1": 50}
    rivals = {name: plain | {"loss": 1.1} | {name: 0.5 if name == "loss" else 60} for name in plain}
    cfg = options(f"--eval-metric {metric}")
    assert max(rivals, key=lambda name: train_script.run_folder.merit(cfg, rivals[name])) == metric


@pytest.mark.parametrize(("images", "early_loss", "winner"), [(60, 0.42, 10), (60, 0.3, 4), (5000, 0.42, 4)])
def test_a_steady_loss_asks_more_of_an_early_epoch_on_few_images(images, early_loss, winner):
    cfg, run_folder = options("--eval-metric steady_loss"), train_script.run_folder

    def merit(epoch):
        scores = SimpleNamespace(count=images, headline=lambda: {"loss": early_loss if epoch == 4 else 0.49})
        return run_folder.merit(cfg, run_folder.judged(cfg, scores, epoch))

    assert max([4, 10], key=merit) == winner


def test_early_stopping_and_the_test_set(data, tmp_path, capsys):
    test = draw_set(tmp_path / "test", 2, seed=7)
    out = train(data, tmp_path / "out", f"{TINY} --epochs 40 --patience 2 --sched constant --lr 0.1 --test-path {test}")
    assert len(history(out)) == saved(out, "best.pth")["epoch"] + 2 < 40
    result = json.loads((out / "test.json").read_text())
    assert result["count"] == 6 and result["loss"] == evaluate(capsys, out, test)["loss"]


def test_preview_saves_a_picture_and_nothing_else(data, tmp_path):
    train(data, tmp_path / "out", f"{TINY} --batch-size 9 --cutmix 1 --preview {tmp_path / 'batch.png'}")
    assert Image.open(tmp_path / "batch.png").size == (3 * 164, 3 * 178) and not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="among the data"):
        train(data, tmp_path / "out", f"{TINY} --preview {next(data.glob('*/*/*.png'))}")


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


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real photos")
def test_real_photos(tmp_path, capsys):
    """With the published ResNet-18, which is downloaded."""
    photos = SHARED / "data/hymenoptera"
    flags = f"--data {photos} --output-dir {tmp_path} --img-size 96 --epochs 1 --freeze-backbone --no-aug"
    run("train.py", f"{flags} --amp false --device cpu", HF_HUB_OFFLINE="0")
    scores = evaluate(capsys, tmp_path, photos / "val")
    assert scores["count"] == 153 and scores["top1"] == history(tmp_path)[0]["best_top1"] > 75


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc")
def test_checking_weights_on_the_writers_thread_starts_no_more_threads():
    weights, threads_before, alive = {"weight": torch.zeros(10**6)}, torch.get_num_threads(), []

    def job():
        alive.append(set(os.listdir("/proc/self/task")))
        run_folder.refuse_if_not_finite(weights, step=1)
        alive.append(set(os.listdir("/proc/self/task")))

    torch.set_num_threads(2)
    try:
        with (writer := Writer()).in_background():
            writer.submit(job)
    finally:
        torch.set_num_threads(threads_before)
    assert alive[1] <= alive[0]
