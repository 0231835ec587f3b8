"""--unfamiliar and --embeddings."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import TINY, draw_set, predict, train
from plainfit.features import unfamiliar
from plainfit.models import checkpoint


def test_unfamiliar_images_and_embeddings(trained, data, tmp_path, capsys):
    foreign = draw_set(tmp_path / "foreign", 4, colours={"white": (250, 250, 250), "yellow": (250, 250, 0)})
    (foreign / "bad.png").write_text("x")
    flags = ["--unfamiliar", "--embeddings", tmp_path / "x.npz"]
    assert sum(row["unfamiliar"] for row in predict(capsys, trained, data / "val", *flags)[1]) <= 1
    rows = predict(capsys, trained, foreign, *flags)[1]
    assert [row["unfamiliar"] for row in rows] == [None] + [True] * 8 and not list(tmp_path.glob("*.bak"))
    stored, model = np.load(tmp_path / "x.npz"), checkpoint.load(trained)
    assert stored["paths"].tolist() == [row["path"] for row in rows[1:]]
    from_features = model.calibrated(model.model.head(torch.tensor(stored["features"]))).detach().numpy()
    assert from_features == pytest.approx(model.probabilities(stored["paths"].tolist()), abs=1e-5)


def test_copies_do_not_make_every_image_unfamiliar(data, tmp_path, capsys):
    doubled = shutil.copytree(data / "train", tmp_path / "doubled")
    for path in list(doubled.glob("*/*")):
        Image.open(path).save(path.with_suffix(".bmp"))
    out = train(doubled, tmp_path / "out", f"{TINY} --val-fraction 0")
    assert sum(row["unfamiliar"] for row in predict(capsys, out, data / "val", "--unfamiliar")[1]) <= 3


def test_python_callers_can_ask_too(trained, data, capsys):
    model, white = checkpoint.load(trained), np.full((20, 20, 3), 250, np.uint8)
    rows = predict(capsys, trained, data / "val", "--unfamiliar")[1]
    answers = model.predict([row["path"] for row in rows], unfamiliar=True)
    assert answers == [(row["label"], pytest.approx(row["probability"], abs=1e-5), row["unfamiliar"]) for row in rows]
    assert model.predict(white, unfamiliar=True)[2] is True and len(model.predict(white)) == 2


@pytest.mark.parametrize(
    "nearest", [np.linspace(0.5, 1, 100), [0.9, 0.7, 0.8], [0.8], [0.6] * 9, [0.3] * 3 + [0.9] * 37]
)
def test_no_image_lies_on_the_threshold(nearest):
    nearest = np.array(nearest, np.float32)
    threshold = unfamiliar.threshold_among(nearest)
    assert np.abs(nearest - threshold).min() > 1e-4
    assert (nearest < threshold).sum() == {100: 5, 3: 1, 1: 0, 9: 0, 40: 3}[len(nearest)]
