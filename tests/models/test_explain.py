"""Heat maps."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from helpers import TINY, predict, train
from plainfit.imaging.preprocess import Preprocess
from plainfit.models import explain
from plainfit.models.models import Classifier


def marked(rng, count, classes):
    """Noise with one 16-pixel patch, whose colour is the class, and a white one that says nothing.

    The third class has no colour. Without it, a model could know blue by the lack of red, which lies in no patch.
    """
    pixels, labels = rng.integers(90, 166, (count, 64, 64, 3), dtype=np.uint8), rng.integers(classes, size=count)
    cells = np.array([rng.choice(16, 2, replace=False) for _ in range(count)])
    for image, label, places in zip(pixels, labels, cells, strict=True):
        for place, colour in zip(places, [[(250, 20, 20), (20, 20, 250), 128][label], 250], strict=True):
            image[place // 4 * 16 :, place % 4 * 16 :][:16, :16] = colour
    return torch.from_numpy(pixels), torch.from_numpy(labels), torch.from_numpy(cells[:, 0])


@pytest.mark.parametrize(
    ("name", "kwargs"), [("plainnet", {"widths": [8, 16]}), ("test_vit", {"img_size": 64, "depth": 2})]
)
def test_the_heat_maps_peak_is_in_the_deciding_patch(name, kwargs):
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), timm.create_model(name, num_classes=3, **kwargs)
    classifier = Classifier(
        model, name, {}, ["a", "b", "c"], Preprocess([64, 64], [0.5] * 3, [0.25] * 3, 1.0, "center", "bicubic")
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(150):
        pixels, labels, _ = marked(rng, 16, classes=3)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(classifier.logits(pixels), labels).backward()
        optimizer.step()
    model.eval()
    pixels, labels, cells = marked(rng, 100, classes=2)
    assert (classifier.logits(pixels).argmax(1) == labels).sum() >= 95
    peaks = explain.heat(classifier, pixels).flatten(1).argmax(1)
    assert (peaks // 64 // 16 * 4 + peaks % 64 // 16 == cells).sum() >= 90


def test_heat_maps_are_saved_and_shown(trained, data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    for _ in range(2):  # the second time, they are neither input nor backed up
        assert len(predict(capsys, trained, copy / "val", "--explain", copy / "val/why")[1]) == 15
    assert len(list(copy.glob("val/why/*/*"))) == 15 and Image.open(copy / "val/why/red/red1_0.png.heat.jpg").size == (
        16,
        16,
    )
    shutil.rmtree(copy / "val/why")
    (copy / "val/red/red1_0.png").rename(copy / "val/blue/wrong.png")
    page = (train(copy, tmp_path / "out", f"{TINY} --epochs 4") / "report.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "wrong.png" in page


@pytest.mark.parametrize(
    ("name", "kwargs", "grids"),
    [
        ("xcit_nano_12_p16_224", {"depth": 2}, {(4, 6)}),
        ("pit_ti_224", {"depth": (1, 1, 1)}, {(7, 11), (4, 6)}),
        ("test_vit", {"reg_tokens": 4}, {(4, 6)}),
    ],
)
def test_a_transformers_patches_are_found_among_its_tokens(name, kwargs, grids):
    model = timm.create_model(name, num_classes=3, img_size=(64, 96), **kwargs).eval()
    view = Preprocess([64, 96], [0.5] * 3, [0.25] * 3, 1.0, "center", "bicubic")
    classifier, pixels = Classifier(model, name, {}, list("abc"), view), torch.randint(256, (2, 64, 96, 3)).byte()
    assert {
        explain.grid_of(tokens.shape[1], classifier) for tokens in explain.late_maps(classifier, pixels)[1]
    } == grids
    assert explain.heat(classifier, pixels).amax((1, 2)).tolist() == [1, 1]
