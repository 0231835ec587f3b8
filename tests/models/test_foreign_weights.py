"""Weights as other programs save them."""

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

from helpers import (
    BARE,
    TINY,
    evaluate,
    options,
    predict,
    saved,
)
from plainfit.errors import UserError
from plainfit.models import loading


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
    started = loading.for_training(options(f"{TINY} --init-checkpoint {tmp_path / 'x.pth'}"), ["a", "b"])[0]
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


def test_weights_with_one_output_are_refused(data, tmp_path, capsys):
    torch.save(timm.create_model("plainnet", num_classes=1, widths=[8, 16]).state_dict(), tmp_path / "one.pth")
    with pytest.raises(UserError, match="has one output"):
        predict(capsys, tmp_path / "one.pth", data, *BARE)


def test_a_hub_folder_may_give_its_classes_among_the_model_arguments(data, tmp_path, capsys):
    safetensors.torch.save_file(
        timm.create_model("test_resnet", num_classes=5).state_dict(), tmp_path / "model.safetensors"
    )
    about = {
        "architecture": "test_resnet",
        "num_classes": 5,
        "label_names": list("abcde"),
        "model_args": {"num_classes": 5},
    }
    (tmp_path / "config.json").write_text(
        json.dumps(about | {"pretrained_cfg": timm.get_pretrained_cfg("test_resnet").to_dict()})
    )
    assert predict(capsys, tmp_path, data / "val/red")[1][0]["label"] in "abcde"
    classifier, new_head = loading.for_training(options(f"--init-checkpoint {tmp_path}"), ["x", "y"])
    assert new_head and classifier.model.get_classifier().out_features == 2
