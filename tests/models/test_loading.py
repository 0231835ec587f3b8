"""What a user may name as a model."""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import safetensors.torch
import timm
import torch

from helpers import (
    BARE,
    TINY,
    draw_set,
    evaluate,
    load,
    options,
    predict,
    saved,
    train,
)
from plainfit.errors import UserError
from plainfit.models import checkpoint, loading, models


def test_an_application_can_load_bare_weights(trained, data, tmp_path):
    torch.save(saved(trained, "best.pth")["model"], tmp_path / "bare.pth")
    given = {"model": "plainnet", "model_kwargs": {"widths": [8, 16]}, "img_size": 16}
    assert load(tmp_path / "bare.pth", "cpu", **given).predict(next(data.glob("val/red/*")))[0] == "2"


def test_a_timm_name_speaks_imagenet(tmp_path, capsys, monkeypatch):
    def always_tench(name, kwargs, classes, pretrained=False):
        assert pretrained
        model = timm.create_model(name, **kwargs)
        model.fc.bias.data[0] = 99
        return model

    monkeypatch.setattr(models, "build", always_tench)
    draw_set(tmp_path, 1, colours={"n01440764": (9, 9, 9), "n01443537": (9, 9, 9)})
    assert evaluate(capsys, "test_resnet.r160_in1k", tmp_path)["top1"] == 50
    assert predict(capsys, "test_resnet.r160_in1k", tmp_path)[1][0]["label"] == "tench, Tinca tinca"


@pytest.mark.parametrize("form", ["plain", "module.", "_orig_mod.module.", "timm", "safetensors"])
def test_bare_weights_load_once_the_model_is_named(trained, data, tmp_path, capsys, form):
    weights, file = saved(trained, "best.pth")["model"], tmp_path / f"weights.{form.strip('.')}"
    if form == "safetensors":
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in weights.items()}, file)
    elif form == "timm":
        torch.save({"state_dict": weights, "args": argparse.Namespace(lr=1)}, file)
    else:
        torch.save({form.replace("plain", "") + name: tensor for name, tensor in weights.items()}, file)
    with pytest.raises(UserError, match="--model"):
        evaluate(capsys, file, data)
    assert evaluate(capsys, file, data, *BARE)["loss"] == evaluate(capsys, trained, data)["loss"]
    (tmp_path / "map.txt").write_text("B\nG\nR")
    assert predict(capsys, file, data / "val/red", "--class-map", tmp_path / "map.txt", *BARE)[1][0]["label"] == "R"


VIT = "--model test_vit --model-kwargs patch_size=8 depth=1"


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
        model = loading.for_training(cfg, ["a", "b"])[0].model
        content = checkpoint.read(start)
        old = content.get("model", content)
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


def test_loading_and_predicting_leave_other_threads_alone(trained, data, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    paths, own_model = sorted(data.glob("val/*/*")), torch.nn.Linear(2, 2)
    expected, state = checkpoint.load(trained).probabilities(paths), torch.get_rng_state()

    def serve(_):
        return load(trained, "cpu").probabilities(paths)

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(serve, number) for number in range(8)]
        while not all(answer.done() for answer in answers):
            assert own_model(torch.ones(2)).shape == (2,)
    assert all(answer.result() == pytest.approx(expected, abs=1e-4) for answer in answers)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_nfnet"])
def test_building_a_model_can_leave_the_generator_alone(name):
    state = torch.get_rng_state()
    with loading.OwnGenerator():
        timm.create_model(name)
    assert torch.equal(state, torch.get_rng_state())
