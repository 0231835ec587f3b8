import os

import pytest
import torch

from helpers import COLOURS, EVENTFUL, TINY, draw_set, train
from listings import ROWS, touch
from plainfit import logs
from plainfit.data import shards
from plainfit.imaging.images import configure_process
from plainfit.models import models, siglip
from plainfit.recipes import auto

configure_process()  # as every script does


os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # this process has read the variable already
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """45 training and 15 validation images in three colours. Tests that change it take a copy."""
    root = tmp_path_factory.mktemp("colours")
    draw_set(root / "train", 15)
    draw_set(root / "val", 5, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run that has learnt the colours."""
    return train(data, tmp_path_factory.mktemp("trained"), f"{TINY} --epochs 4 --checkpoint-freq 2")


@pytest.fixture(scope="session")
def plain(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("unbroken"), f"{EVENTFUL} --workers 0")


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_folder_with_images(in_own_folder):
    touch(*(f"images/{i}.jpg" for i, _ in ROWS))


@pytest.fixture
def tiny_siglip(monkeypatch):
    """Stands in for SigLIP, as auto's candidate beside a blind one. A text's vector is that of the colour that it
    names. Gives the real text side."""
    build, embed_texts = models.build, siglip.embed_texts

    def offline(name, kwargs, classes, pretrained=False):
        torch.manual_seed(0)
        model = build(name, kwargs | {"embed_dim": 48, "depth": 1}, 0)
        model.reset_classifier(classes)
        if name != models.SIGLIP:
            torch.nn.init.zeros_(model.patch_embed.proj.weight)
        return model

    def by_colour(texts):
        pixels = torch.tensor([COLOURS[text.split()[-1]] for text in texts]) / 127.5 - 1
        with torch.no_grad():
            vectors = offline(models.SIGLIP, {}, 0).eval()(pixels[..., None, None].expand(-1, -1, 224, 224))
        return torch.nn.functional.normalize(vectors - vectors.mean(0))

    monkeypatch.setattr(models, "build", offline)
    monkeypatch.setattr(siglip, "embed_texts", by_colour)
    monkeypatch.setattr(auto, "CANDIDATES", [auto.Candidate("test_vit3", 32, 1), auto.CANDIDATES[-1]])
    logs.say_once.cache_clear()
    return embed_texts


@pytest.fixture
def tiny_dinov2(monkeypatch):
    """Two random blocks stand in for DINOv2, and keep each patch's colour."""
    build = models.build

    def offline(name, kwargs, classes, pretrained=False):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = build(name, kwargs | {"embed_dim": 48, "depth": 2}, classes)
        torch.nn.init.zeros_(model.pos_embed)
        return model

    monkeypatch.setattr(models, "build", offline)


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr(shards, "PAUSES", (0, 0, 0))
