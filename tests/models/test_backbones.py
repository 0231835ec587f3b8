"""The table of backbones."""

import json

import pytest

from helpers import TINY, copy_of_project, history, run, saved
from plainfit.models import hub, loading
from plainfit.models.backbones import BACKBONES, traits_of

OWN_FILE = '''"""A tiny backbone, whose makers' weights average each colour."""

import timm
import torch
from timm.models import register_model


@register_model
def tiny_vit(pretrained=False, **kwargs):
    return timm.create_model("test_vit", pretrained, **kwargs | {"depth": 1})


def published_weights(repository, model_kwargs):
    torch.manual_seed(1)
    weights = tiny_vit(img_size=32, num_classes=1000).state_dict()
    return weights | {"cls_token": torch.full_like(weights["cls_token"], 0.125)}
'''
ROW = """
from plainfit.models import tiny
BACKBONES.append(
    Backbone(
        "tiny_vit",
        aliases=("makers/tiny",),
        published_as="test_vit",
        repository="makers/tiny",
        megabytes=3,
        read_weights=tiny.published_weights,
        usual_temperature=0.5,
        sizes=(Size(32, cost=0.1),),
        stays_frozen=True,
        crop_mode="pad",
    )
)
"""


def test_a_new_backbone_takes_a_file_and_a_row(data, tmp_path):
    package = copy_of_project(tmp_path) / "plainfit/models"
    (package / "tiny.py").write_text(OWN_FILE)
    (package / "backbones.py").write_text((package / "backbones.py").read_text() + ROW)

    def script(name, words):
        return run(tmp_path / name, f"{words} --device cpu --amp false", PYTHONPATH="")

    err = script("train.py", f"--data {data}/train --model auto --val-fraction 0 --output-dir {tmp_path}/auto")[1]
    best = saved(tmp_path / "auto", "best.pth")
    assert "makers/tiny (3 MB)" in err and (best["model"]["cls_token"] == 0.125).all()
    assert (best["model_name"], best["preprocess"]["crop_mode"], best["temperature"]) == ("tiny_vit", "pad", 0.5)
    assert json.loads(script("evaluate.py", f"{tmp_path}/auto {data}/val --json")[0])["top1"] == 100

    flags = f"{TINY} --model makers/tiny --model-kwargs {{}} --pretrained true --img-size 32"
    script("train.py", f"--data {data} {flags} --output-dir {tmp_path}/named")
    assert (
        saved(tmp_path / "named")["model_name"] == "tiny_vit" and history(tmp_path / "named")[0]["head_fit_top1"] > 90
    )


@pytest.mark.parametrize("backbone", BACKBONES, ids=lambda backbone: backbone.name)
def test_every_name_of_a_backbone_leads_to_it(backbone, tmp_path):
    for name in (backbone.name, *backbone.aliases):
        architecture, config, _ = hub.published_config(name)
        assert traits_of(name) is backbone and architecture == backbone.name and config["fixed_input_size"]
    if backbone.makers_config:
        (tmp_path / "config.json").write_text(json.dumps(backbone.makers_config | {"other": 1}))
        assert loading.hub_model(str(tmp_path)) == backbone.name
