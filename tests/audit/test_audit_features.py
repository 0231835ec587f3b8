"""What frozen features say about a set."""

import numpy as np
import pytest
import torch

from plainfit.audit.checks import (
    default_backbone,
    held_out_scores,
    learning_curve,
    right_with_share,
    suspect_rows,
    unlike_the_rest,
)
from plainfit.models import models


def suspects_among(counts, noise, flipped=0):
    """(true labels, given labels, suspect rows, whether the features are called weak)"""
    rng, true = np.random.default_rng(0), np.repeat(np.arange(len(counts)), counts)
    vectors, labels = torch.tensor(np.eye(20)[true] + noise * rng.normal(size=(len(true), 20))).float(), true.copy()
    rows = rng.choice(len(true), flipped, replace=False)
    labels[rows] = (true[rows] + 1) % len(counts)
    groups = np.arange(len(true))
    scores = held_out_scores(vectors, labels, len(counts), groups)
    return true, labels, *suspect_rows(scores, labels, groups)


@pytest.mark.parametrize("values", [3, 40])  # fewer than a fold has rows, and more
def test_held_out_scores_are_those_of_fits_without_the_group(values):
    rng = np.random.default_rng(0)
    vectors, labels, groups = rng.normal(size=(60, values)), rng.integers(0, 3, 60), np.arange(60) // 10
    scores = held_out_scores(torch.tensor(vectors).float(), labels, 3, groups)
    centred = vectors - vectors.mean(0)
    inputs = np.column_stack([centred / np.sqrt((centred**2).sum(1).mean()), np.ones(60)])
    counts = np.bincount(labels)[labels]
    emphasis = np.sqrt(np.median(counts) / counts).clip(min=1)[:, None]
    for group in range(6):
        seen, targets = ((rows * emphasis)[groups != group] for rows in (inputs, np.eye(3)[labels]))
        weights = np.linalg.solve(seen.T @ seen + np.eye(values + 1), seen.T @ targets)
        np.testing.assert_allclose(scores[groups == group], inputs[groups == group] @ weights, atol=1e-4)


def test_default_features_grow_coarser_with_the_set(monkeypatch):
    build = models.build
    monkeypatch.setattr(models, "build", lambda name, kwargs, *_, **__: build(name, kwargs | {"embed_dim": 12}, 0))
    for images, side, size, values in [(400, 500, 224, 120), (400, 32, 126, 120), (60_000, 32, 56, 24)]:
        backbone = default_backbone(images, side)
        assert backbone.logits(torch.zeros(2, size, size, 3, dtype=torch.uint8)).shape == (2, values)


def test_a_rare_class_is_no_more_suspect_than_the_others():
    true, _, suspects, _ = suspects_among([400, 400, 40, 40], noise=0.35)
    shares = np.bincount(true[suspects], minlength=4) / np.bincount(true)
    assert shares[2:].mean() < shares[:2].mean() + 0.1
    true, labels, suspects, _ = suspects_among([400, 400, 40, 40], noise=0.25, flipped=30)
    assert (true != labels)[suspects[:60]].sum() >= 27


def test_weak_features_list_only_confident_suspects():
    *_, suspects, is_weak = suspects_among([200] * 5, noise=0.7)
    assert is_weak and len(suspects) < 100


def test_something_else_is_odd_but_a_rare_class_is_not():
    labels = np.array([0] * 30 + [1] * 30 + [2] * 2)
    vectors = torch.eye(8)[labels] + 0.05 * torch.randn(62, 8, generator=torch.Generator().manual_seed(0))
    vectors[5] = torch.eye(8)[7]
    assert np.flatnonzero(unlike_the_rest(vectors, labels)).tolist() == [5]


def test_only_the_hard_classes_still_gain_from_more_images():
    rng, labels, groups = np.random.default_rng(0), np.repeat(np.arange(3), 100), np.arange(300)
    centres = np.eye(150)[:3] * np.array([[30], [2], [2]])
    vectors = torch.tensor(centres[labels] + rng.normal(size=(300, 150))).float()
    found = learning_curve([right_with_share(vectors, labels, 3, groups, n) for n in (4, 2, 1)], labels, [*"abc"])
    quarter, half, whole = (point["top1"] for point in found["learning_curve"])
    assert quarter < half < whole and found["still_gaining"] and "a" not in found["still_gaining"]
