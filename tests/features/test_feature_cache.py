"""Features kept by image."""

import pytest
import torch

from helpers import open_source, options, predict, train
from plainfit.features.extraction import features_of
from plainfit.models import checkpoint, inference, models


@pytest.fixture
def read(trained, data, tmp_path):
    cfg, backbone = options(f"--cache-dir {tmp_path}", data), models.backbone_of(checkpoint.load(trained))
    source, settings = open_source(str(data / "val"), cfg), inference.default_settings(backbone, torch.device("cpu"))
    return backbone.model, lambda: features_of(backbone, source, settings, cfg).vectors


def test_any_changed_weight_gives_new_features(read):
    model, features = read
    before = features()
    model.features[0].weight.data[-1] = 0
    assert not features().equal(before)


@pytest.mark.parametrize("damage", ["header", "vector"])
def test_a_damaged_entry_is_built_again(read, tmp_path, damage):
    before = read[1]()
    (file,) = tmp_path.glob("*.features")
    vector = before[0].numpy().tobytes()
    file.write_bytes(b"x" * 5000 if damage == "header" else file.read_bytes().replace(vector, bytes(len(vector))))
    after = read[1]()
    assert after.allclose(before, atol=1e-4)  # a batch of another size may round otherwise
    assert after[0].numpy().tobytes() in file.read_bytes()


def test_a_frozen_model_with_batchnorm_finds_its_features(trained, data, tmp_path, capsys, monkeypatch):
    out = train(data, tmp_path / "out", f"--init-checkpoint {trained} --freeze-backbone --no-aug --epochs 1")
    monkeypatch.setattr(inference, "logits_of", lambda *_: pytest.fail("an image is computed again"))
    assert len(predict(capsys, out, data)[1]) == 60
