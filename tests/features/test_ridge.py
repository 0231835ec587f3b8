"""Held-out scores of a least-squares head."""

import numpy as np
import torch

from helpers import (
    listed,
)
from plainfit.features import head_fit


def test_held_out_scores_are_those_of_fits_without_the_group():
    rng = np.random.default_rng(0)
    features, views = rng.normal(size=(2, 30, 50))
    labels, groups = rng.integers(3, size=30), np.arange(30) // 4
    scores = head_fit.held_out_scores(listed(labels, groups), torch.tensor(features), torch.tensor(views))
    centre = features.mean(0)
    spread = np.sqrt(((features - centre) ** 2).sum(1).mean())
    inputs, asked = (np.column_stack([(rows - centre) / spread, np.ones(30)]) for rows in (features, views))
    targets = np.eye(3)[labels] - np.eye(3)[labels].mean(0)
    for group in np.unique(groups):
        seen = inputs[groups != group]
        weights = np.linalg.solve(
            seen.T @ seen + head_fit.RIDGE_PENALTY * np.eye(51), seen.T @ targets[groups != group]
        )
        np.testing.assert_allclose(scores[groups == group], asked[groups == group] @ weights, atol=1e-5)
