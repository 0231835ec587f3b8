"""A new head on frozen features."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from helpers import (
    draw_set,
    history,
    listed,
    noisy,
    saved,
    train,
)
from plainfit.data.image_set import sample_rows
from plainfit.features import head_fit
from plainfit.models import models


@pytest.mark.parametrize("strength", [1.0, 10.0])
def test_the_head_fit_finds_the_optimum(strength):
    logits, labels = noisy(np.random.default_rng(0), 200, 4)
    features, weights = 50 * logits + 7, torch.tensor([1.0, 2.0, 0.5, 1.0])
    weight, bias = head_fit.logistic_regression(features, torch.tensor(labels), weights, strength)
    inverse_penalty = 16 / 4 / strength / float((features - features.mean(0)).square().mean())
    peer = LogisticRegression(
        C=inverse_penalty, class_weight=dict(enumerate(weights.tolist())), tol=1e-9, max_iter=9999
    )
    expected = peer.fit(features.double(), labels).predict_proba(features.double())
    assert (features @ weight.T + bias).softmax(1).numpy() == pytest.approx(expected, abs=2e-3)


def test_a_sample_keeps_the_proportions_and_every_class():
    source = listed(np.repeat([0, 1, 2], [900, 99, 1]))
    rows = sample_rows(source, 101, seed=0)
    assert np.bincount(source.labels[rows]).tolist() == [90, 10, 1] and len(set(rows)) == 101
    assert rows.tolist() != sample_rows(source, 101, seed=1).tolist()


@pytest.mark.parametrize(
    ("name", "fitted"),
    [("test_resnet", True), ("dla46_c", True), ("dpn48b", True), ("deit_tiny_distilled_patch16_224", False)],
)
def test_the_head_fit_takes_what_it_can_reproduce(data, tmp_path, monkeypatch, capsys, name, fitted):
    build = models.build
    monkeypatch.setattr(models, "build", lambda *args, pretrained=False: build(*args))
    out = train(data, tmp_path, f"--model {name} --img-size 32 --epochs 1 --freeze-backbone --no-aug --device cpu")
    assert history(out)[0].get("head_fit_top1", 0) > 90 if fitted else "No head fit" in capsys.readouterr().err


def test_a_new_head_is_fitted_on_a_frozen_backbone(trained, tmp_path):
    draw_set(tmp_path / "data", 10, colours={"cyan": (30, 200, 200), "orange": (230, 130, 20)})
    flags = f"--init-checkpoint {trained} --freeze-backbone --epochs 1 --device cpu"
    out = train(tmp_path / "data", tmp_path / "out", flags)
    before, after = saved(trained, "best.pth")["model"], saved(out)["model"]
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["head.weight", "head.bias"]
    assert history(out)[0]["head_fit_top1"] == 100 and saved(out)["preprocess"]["img_size"] == [16, 16]
    assert len(history(train(tmp_path / "data", out, f"{flags} --epochs 2"))) == 2
    assert "head_fit_top1" not in history(train(tmp_path / "data", tmp_path / "off", f"{flags} --head-fit-images 0"))[0]
