"""How a model sees an image."""

import numpy as np
import pytest
from PIL import Image
from timm.data import create_transform

from helpers import scene
from plainfit.imaging.preprocess import Preprocess

SCENE = np.asarray(scene(0, (64, 48)))


@pytest.mark.parametrize("size", [(24, 24), (16, 32)])
@pytest.mark.parametrize(("mode", "timm_mode"), [("center", "center"), ("squash", "squash"), ("pad", "border")])
def test_evaluation_view_is_timms(size, mode, timm_mode):
    mean, std = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
    theirs = create_transform(
        (3, *size), crop_pct=0.8, crop_mode=timm_mode, interpolation="bicubic", mean=mean, std=std, normalize=False
    )
    ours = Preprocess(list(size), mean, std, 0.8, mode, "bicubic").evaluation_view(SCENE)
    assert np.abs(ours - theirs(Image.fromarray(SCENE)).permute(1, 2, 0).numpy().astype(int)).max() <= 1


def test_a_long_strip_needs_no_more_memory_than_its_crop():
    preprocess = Preprocess([224, 224], [0.5], [0.5], 0.9, "center", "bicubic")
    assert preprocess.evaluation_view(np.zeros((1, 1_000_000), np.uint8)).shape == (224, 224, 1)
