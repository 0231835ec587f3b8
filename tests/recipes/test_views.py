"""No default erases what tells the classes."""

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import ONE_EPOCH, TINY, evaluate, history, options, saved, splits_of, train
from plainfit.errors import UserError
from plainfit.recipes import choosing, views


def photos(folder, columns):
    """Of 3:1. A patch in those columns gives the class, and the rest has a random colour."""
    rng = np.random.default_rng(0)
    for number in range(60):
        pixels = rng.normal(rng.integers(0, 256, 3), 30, (24, 72, 3)).clip(0, 255).astype(np.uint8)
        pixels[:, columns] = rng.normal([(200, 50, 40), (40, 60, 200)][number % 2], 30, (24, len(columns), 3)).clip(
            0, 255
        )
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


@pytest.mark.parametrize(("columns", "mode"), [(range(22), "squash"), (range(26, 46), "center")])
def test_the_training_images_decide_the_crop(trained, tmp_path, columns, mode):
    torch.save(saved(trained, "best.pth")["model"], tmp_path / "bare.pth")
    typed = options(f"{TINY} --init-checkpoint {tmp_path / 'bare.pth'}", photos(tmp_path / "data", columns))
    assert choosing.resolve(typed, None, torch.device("cpu"))[0].crop_mode == mode


def test_without_pretrained_features_the_whole_image_is_kept(tmp_path):
    out = train(photos(tmp_path / "data", range(8)), tmp_path / "out", ONE_EPOCH)
    assert {"crop_mode": "squash", "crop_pct": 1.0}.items() <= saved(out)["preprocess"].items()


def thermal(folder, dtype, scale):
    rng = np.random.default_rng(0)
    for number in range(40):
        kelvin = rng.normal((295, 325)[number % 2], 3, (16, 16))
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((kelvin * scale).astype(dtype)).save(folder / "ab"[number % 2] / f"{number}.tif")
    return folder


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("uint16", 100)])
def test_deep_images_get_one_range_that_the_model_keeps(tmp_path, dtype, scale):
    out = train(thermal(tmp_path / "data", dtype, scale), tmp_path / "out", f"{TINY} --epochs 4")
    low, high = saved(out, "best.pth")["preprocess"]["pixel_range"]
    assert 270 < low / scale < 290 and 330 < high / scale < 350 and history(out)[-1]["best_top1"] == 100


def test_ordinary_images_get_no_range(trained):
    assert saved(trained)["preprocess"]["pixel_range"] is None


def test_shares_beside_counts_are_refused(tmp_path):
    data = thermal(tmp_path / "data", "uint16", 100)
    Image.fromarray(np.random.default_rng(0).random((16, 16), np.float32)).save(data / "a/other.tif")
    with pytest.raises(UserError, match=r"other\.tif has values from 0 to 1.*--pixel-range"):
        train(data, tmp_path / "out", f"{ONE_EPOCH} --val-fraction 0")


def test_blank_frames_and_borders_without_data_do_not_count(tmp_path):
    data = thermal(tmp_path / "data", "uint16", 100)
    Image.fromarray(np.zeros((16, 16), np.uint16)).save(data / "a/blank.tif")
    Image.fromarray(np.pad(np.array(Image.open(data / "a/0.tif")), 4)).save(data / "a/bordered.tif")
    low, high = views.range_of_images(splits_of(data, "--val-fraction 0").train, seed=0)
    assert 27_000 < low < high < 35_000


def test_a_range_is_inherited_only_if_it_shows_the_new_images(tmp_path, capsys):
    first = train(thermal(tmp_path / "first", "uint16", 100), tmp_path / "1", ONE_EPOCH)
    other, again = thermal(tmp_path / "other", "uint16", 5), thermal(tmp_path / "again", "uint16", 101)
    starts = [options(f"--init-checkpoint {first}", data) for data in (other, again)]
    new, kept = (views.with_pixel_range(cfg, splits_of(cfg.data).train).pixel_range for cfg in starts)
    assert new[1] < 2000 and kept is None
    with pytest.raises(UserError, match=r"would be blank.*--pixel-range"):
        evaluate(capsys, first, other)
