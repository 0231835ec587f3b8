"""Augmentation and sampling, compared with timm's where it has the same."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import Mixup, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision.transforms.functional import resized_crop

from helpers import (
    options,
)
from plainfit.errors import UserError
from plainfit.imaging.preprocess import Preprocess
from plainfit.job import runtime
from plainfit.training import augment

NOISE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
STILL = "--scale 1 1 --ratio 1 1 --hflip 0"


def smooth(height, width):
    return np.array(Image.fromarray(NOISE).resize((width, height), Image.Resampling.BICUBIC))


def augmented(flags, image, size=32, count=4, crop_mode="center"):
    preprocess = Preprocess([size, size], [0.5] * 3, [0.5] * 3, 1.0, crop_mode, "bicubic")
    return augment.Augment(options(flags), preprocess)([image] * count, augment.draws_at(0, 1, 0, count))


def test_draws_depend_on_the_position_alone():
    assert (augment.draws_at(3, 2, 0, 10)[7:] == augment.draws_at(3, 2, 7, 3)).all()
    assert not (augment.draws_at(3, 2, 0, 10) == augment.draws_at(3, 1, 0, 10)).any()


@pytest.mark.parametrize("shape", [(300, 400), (40, 900)])
def test_crop_boxes_are_distributed_like_timms(shape):
    random.seed(0)
    image = Image.new("L", shape[::-1])
    theirs = [RandomResizedCropAndInterpolation.get_params(image, (0.08, 1), (0.75, 1.3333)) for _ in range(5000)]
    ours = augment.crop_boxes(
        options("--scale 0.08 1"), np.array([shape] * 5000), np.array(1), augment.draws_at(0, 1, 0, 5000)
    )
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()
    np.testing.assert_allclose(*(np.percentile(boxes, [20, 50, 80], axis=0) for boxes in (ours, theirs)), atol=6)


@pytest.mark.parametrize("shape", [(90, 120), (32, 32)], ids=["one by one", "together"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_crops_have_the_pixels_of_timms(shape, mode):
    image = smooth(*shape)
    boxes = augment.crop_boxes(options(), np.array([shape] * 4), np.array(1), augment.draws_at(0, 1, 0, 4))
    for ours, box in zip(augmented(f"--hflip 0 --train-interpolation {mode}", image), boxes.tolist(), strict=True):
        theirs = resized_crop(Image.fromarray(image), *box, [32, 32], Image.Resampling[mode.upper()].value)
        assert np.abs(ours - np.asarray(theirs, int)).mean() < 1.5


def test_flips_and_shifts():
    image = smooth(32, 32)
    assert (augmented(STILL, image) == image).all()
    assert (augmented(f"{STILL} --hflip 1", image) == image[:, ::-1]).all()
    assert (augmented(f"{STILL} --vflip 1", image) == image[::-1]).all()
    windows = {image[y : y + 28, x : x + 28].tobytes() for y in range(5) for x in range(5)}
    assert {view[2:-2, 2:-2].tobytes() for view in augmented(f"{STILL} --translate 2", image, count=300)} == windows


@pytest.mark.parametrize(("crop_mode", "keeps_the_top"), [("center", False), ("squash", True), ("pad", True)])
def test_tall_images_keep_their_ends(crop_mode, keeps_the_top):
    image = np.zeros((200, 50, 3), np.uint8)
    image[:20] = 255
    assert (augmented(STILL, image, crop_mode=crop_mode).max() == 255) == keeps_the_top


def test_randaugment_is_timms_and_the_first_split_is_clean():
    image, flags = smooth(32, 32), f"{STILL} --aa rand-m9-p1"
    theirs = rand_augment_transform("rand-m9-p1", {"translate_const": 14, "img_mean": (128,) * 3, "interpolation": 2})
    for ours, seed in zip(augmented(flags, image), augment.seeds_of(augment.draws_at(0, 1, 0, 4)), strict=True):
        runtime.seed_all(seed, 0)
        assert (ours == np.asarray(theirs(Image.fromarray(image)))).all()
    clean, second, third = np.split(augmented(f"{flags} --aug-splits 3", image), 3)
    assert (clean == image).all() and (second != image).any() and (second != third).any()
    with pytest.raises(UserError, match="not a policy"):
        augmented("--aa nonsense", image)


@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
def test_erasing_is_timms(mode):
    ours, theirs = torch.ones(4, 3, 16, 16), torch.ones(4, 3, 16, 16)
    erase(options(f"--reprob 1 --remode {mode} --recount 3 --resplit"), ours, [5, 6, 7, 8])
    for i in (2, 3):
        runtime.seed_all(5 + i, 0, 1)
        RandomErasing(1, mode=mode, max_count=3, device="cpu")(theirs[i])
    assert torch.equal(ours, theirs) and (ours != 1).any()


def test_reprob_is_the_share_of_erased_images():
    inputs = torch.ones(1000, 1, 16, 16)
    erase(options("--reprob 0.25"), inputs, augment.seeds_of(augment.draws_at(0, 1, 0, 1000)))
    assert 210 < (inputs != 1).flatten(1).any(1).sum() < 290


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
def test_mixing_is_timms_and_takes_odd_batches(mode):
    cfg = options(f"--mixup 0.8 --cutmix 1 --mixup-prob 0.9 --mixup-switch-prob 0.4 --mixup-mode {mode} --smoothing 0")
    labels = torch.arange(8)
    inputs = labels.float().view(-1, 1, 1, 1).repeat(1, 3, 16, 16)
    for seed in range(5):
        runtime.seed_all(seed)
        ours = augment.mix(cfg, inputs.clone(), labels, 8)
        runtime.seed_all(seed)
        torch.testing.assert_close(ours, Mixup(0.8, 1, None, 0.9, 0.4, mode, True, 0, 8)(inputs.clone(), labels))
        mixed, targets = augment.mix(cfg, inputs[:7].clone(), labels[:7], 8)
        assert len(mixed) == 7
        torch.testing.assert_close(mixed.mean((1, 2, 3)), targets @ labels.float())  # the pixels are the label


@pytest.mark.parametrize("mode", ["batch", "elem", "pair"])
def test_mixing_gives_timms_bits(mode):
    cfg, labels = (
        options(f"--mixup 0.8 --cutmix 1 --mixup-prob 0.8 --smoothing 0.1 --mixup-mode {mode}"),
        torch.arange(12) % 5,
    )
    for seed in range(5):
        inputs = torch.randn(12, 3, 9, 9)
        np.random.seed(seed)
        expected = Mixup(0.8, 1.0, prob=0.8, mode=mode, label_smoothing=0.1, num_classes=5)(inputs.clone(), labels)
        np.random.seed(seed)
        torch.testing.assert_close(augment.mix(cfg, inputs, labels, 5), expected, rtol=0, atol=0)


def erase(cfg, inputs, seeds):
    augment.fill_boxes(inputs, *augment.draw_erasures(cfg, inputs.shape, seeds))
