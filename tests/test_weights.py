"""Other people's weights, and heads of other shapes."""

import argparse
import collections
import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

import checkpoint
import classifiers
import features
import models
from errors import UserError
from helpers import TINY, draw_set, evaluate, history, options, saved, train

BARE = ["--model", "plainnet", "--model-kwargs", "widths=[8,16]", "--img-size", 16]
VIT = "--model test_vit --model-kwargs patch_size=8 depth=1"


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


FORMS = {
    "timm's average": lambda good, bad: {"state_dict": bad, "state_dict_ema": good, "arch": "x"},
    "torchvision's average": lambda good, bad: {
        "model": bad,
        "model_ema": prefixed("module.", good) | {"n_averaged": torch.ones(())},
    },
    "average beside": lambda good, bad: {"state_dict": prefixed("net.", bad) | prefixed("ema.module.", good)},
    "lightning": lambda good, _: {"state_dict": prefixed("model._orig_mod.", good) | {"loss.weight": torch.ones(3)}},
    "nested": lambda good, _: {"run": {"net": good, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}}},
    "with extras": lambda good, _: {
        "weights": good,
        "best": np.float64(0.9),
        "curve": np.arange(3),
        "args": argparse.Namespace(out=pathlib.Path("x")),
        "counts": collections.defaultdict(list, a=[1]),
        "version": torch.__version__,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_found_under_any_wrapper(trained, data, tmp_path, capsys, form):
    good = saved(trained, "best.pth")["model"]
    torch.save(FORMS[form](good, {name: 0 * tensor for name, tensor in good.items()}), tmp_path / "x.pth")
    assert evaluate(capsys, tmp_path / "x.pth", data, *BARE)["loss"] == evaluate(capsys, trained, data)["loss"]
    started = classifiers.for_training(options(f"{TINY} --init-checkpoint {tmp_path / 'x.pth'}"), ["a", "b"])[0]
    assert torch.equal(started.model.features[0].weight, good["features.0.weight"])
    assert ("moving average" in capsys.readouterr().err) == ("average" in form)


def test_weights_that_do_not_fit_say_why(trained, data, tmp_path, capsys):
    good = saved(trained, "best.pth")["model"]
    for content, model, message in (
        ({"teacher": good, "student": good}, BARE, "several models.*teacher., student."),
        (torchvision.models.squeezenet1_1().state_dict(), ["--model", "test_resnet"], "look like torchvision's"),
        (
            {"vit.encoder.layer.0.output.dense.weight": torch.ones(1)},
            ["--model", "test_vit"],
            "look like Transformers'",
        ),
    ):
        torch.save(content, tmp_path / "x.pth")
        with pytest.raises(UserError, match=message):
            evaluate(capsys, tmp_path / "x.pth", data, *model)


def test_timm_orders_classes_without_letter_case(trained, data, tmp_path, capsys):
    for old, new in {"blue": "apple", "green": "Berry2", "red": "berry10"}.items():
        shutil.copytree(data / "val" / old, tmp_path / "set" / new)
    torch.save({"state_dict": saved(trained, "best.pth")["model"], "arch": "plainnet"}, tmp_path / "x.pth.tar")
    assert evaluate(capsys, tmp_path / "x.pth.tar", tmp_path / "set", *BARE)["top1"] == 100


def test_imagenet_folders_may_be_numbers(tmp_path, capsys, monkeypatch):
    def always_class_10(name, kwargs, classes, pretrained=False):
        model = timm.create_model(name, **kwargs)
        model.fc.bias.data[10] = 99
        return model

    monkeypatch.setattr(models, "build", always_class_10)
    draw_set(tmp_path, 1, colours=dict.fromkeys(["0", "2", "10", "999"], (9, 9, 9)))
    scores = evaluate(capsys, "test_resnet.r160_in1k", tmp_path)
    assert scores["top1"] == 25 and scores["per_class"]["n01530575"]["recall"] == 100


def test_another_size_and_another_number_of_channels(data, tmp_path, capsys):
    first = train(data, tmp_path / "first", f"{TINY} {VIT} --img-size 16 32 --epochs 1")
    torch.save(timm.create_model("test_vit", img_size=16, patch_size=8, depth=1).state_dict(), tmp_path / "bare.pth")
    for start in (first, tmp_path / "bare.pth"):
        cfg = options(f"{TINY} {VIT} --init-checkpoint {start} --img-size 32 --in-chans 1")
        model = classifiers.for_training(cfg, ["a", "b"])[0].model
        old = checkpoint.weights_in(checkpoint.read(start))
        assert model.pos_embed.shape[1] == 17 and torch.equal(model.pos_embed[:, 0], old["pos_embed"][:, 0])
        torch.testing.assert_close(model.patch_embed.proj.weight, old["patch_embed.proj.weight"].sum(1, keepdim=True))
    assert evaluate(capsys, first, data, "--img-size", 24)["count"] == 15


@pytest.mark.parametrize("flags", ["--model local-dir:{}", "--init-checkpoint {}", "--init-checkpoint {} --in-chans 1"])
def test_a_downloaded_hub_folder(data, tmp_path, flags):
    hub, weights = tmp_path / "hub", timm.create_model("test_resnet").state_dict()
    hub.mkdir()
    safetensors.torch.save_file(weights, hub / "model.safetensors")
    about = {"architecture": "test_resnet", "pretrained_cfg": timm.get_pretrained_cfg("test_resnet").to_dict()}
    (hub / "config.json").write_text(json.dumps(about))
    out = train(data, tmp_path / "out", f"--img-size 32 --epochs 1 --freeze-backbone --device cpu {flags.format(hub)}")
    shutil.rmtree(hub)
    assert torch.equal(checkpoint.load(out).model.layer1[0].conv1.weight, weights["layer1.0.conv1.weight"])


@pytest.mark.parametrize(
    ("name", "fitted"),
    [("test_resnet", True), ("dla46_c", True), ("dpn48b", True), ("deit_tiny_distilled_patch16_224", False)],
)
def test_the_head_fit_takes_what_it_can_reproduce(data, tmp_path, monkeypatch, capsys, name, fitted):
    build = models.build
    monkeypatch.setattr(models, "build", lambda *args, pretrained=False: build(*args))
    out = train(data, tmp_path, f"--model {name} --img-size 32 --epochs 1 --freeze-backbone --no-aug --device cpu")
    assert history(out)[0].get("head_fit_top1", 0) > 90 if fitted else "No head fit" in capsys.readouterr().err


def test_a_model_that_goes_on_after_its_head_has_no_features(trained):
    classifier = checkpoint.load(trained)
    assert features.backbone_of(classifier) is not None
    classifier.model.register_forward_hook(lambda _model, _inputs, logits: logits.tanh())
    assert features.backbone_of(classifier) is None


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
