"""DINOv2 as a timm model."""

import pytest
import timm
import torch

from helpers import (
    ONLINE,
    SHARED,
    finish,
    history,
    saved,
    start,
)
from plainfit.models.backbones import GRID_SMALL


@pytest.mark.hub
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real photos")
def test_the_real_dinov2_under_torchrun(tmp_path):
    """Downloads the model. Wrongly mapped weights would score about 50%."""
    flags = f"--data {SHARED / 'data/hymenoptera'} --output-dir {tmp_path}"
    flags += " --model auto --device cpu --amp false --epochs 1 --img-size 56"
    (tmp_path / "two.py").write_text(
        "import config, train\nfrom plainfit.recipes import auto\n"
        "auto.CANDIDATES = auto.CANDIDATES[:1]\ntrain.main(config.parse())"
    )
    finish(start(tmp_path / "two.py", f"{flags} --crop-mode center --freeze-backbone --no-aug", 2, **ONLINE))
    assert saved(tmp_path)["model_name"] == GRID_SMALL.name and history(tmp_path)[0]["best_top1"] > 65


def test_plain_attention_gives_the_same_output_and_ends_with_the_epoch():
    model, inputs = timm.create_model(GRID_SMALL.name, img_size=42, depth=1, num_classes=3), torch.randn(2, 3, 42, 42)
    fused = model(inputs)
    with GRID_SMALL.training_mode(model, torch.device("cpu"), torch.bfloat16):
        assert not model.blocks[0].attn.fused_attn and torch.allclose(model(inputs), fused, atol=1e-5)
    assert model.blocks[0].attn.fused_attn
