"""--unfamiliar and --embeddings."""

import numpy as np
import pytest
import torch

import checkpoint
from helpers import draw_set, predict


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
