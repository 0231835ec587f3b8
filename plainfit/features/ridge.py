"""How well a head can do on frozen features. A least-squares head has leave-one-out scores in closed form."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.image_set import Source
from plainfit.scores import label_kinds

PENALTY = 0.1  # on the squared weights, for features of unit length


def cross_validated(
    inputs: Tensor, targets: Tensor, fold_of: np.ndarray, penalty: float, asked: Tensor | None = None
) -> Tensor:
    """Each row's answer from a ridge regression without its fold. One fit serves any number of folds.
    `asked` has other inputs to answer in the rows' place. The tensors are overwritten, since they can be very large."""
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype)
    factor = torch.linalg.cholesky((inputs.T @ inputs + penalty * identity).double()).to(inputs.dtype)
    for few in [*inputs.split(4096), *([] if asked is None else [asked])]:  # whitened, the fit is one product
        few.copy_(torch.linalg.solve_triangular(factor.T, few, upper=True, left=False))
    weights = inputs.T @ targets
    for fold in np.unique(fold_of):
        rows = torch.from_numpy(np.flatnonzero(fold_of == fold))
        held_out = inputs[rows]
        errors = targets[rows] - held_out @ weights
        # Woodbury's identity gives the errors of a fit without these rows. Either form does; take the smaller.
        if len(rows) < len(identity):
            errors = torch.linalg.solve(torch.eye(len(rows)) - held_out @ held_out.T, errors)
        else:
            errors = errors + held_out @ torch.linalg.solve(identity - held_out.T @ held_out, held_out.T @ errors)
        targets[rows] = targets[rows] - errors if asked is None else asked[rows] @ (weights - held_out.T @ errors)
    return targets


def held_out_scores(sample: Source, features: Tensor, asked: Tensor) -> Tensor:
    """Each row of `asked` is one view of the sample's image of that row. It is scored without that image and its
    group: above 0 for a class that fits, and below for one that does not."""
    centre = features.mean(0)
    spread = (features - centre).square().sum(1).mean().clamp(min=1e-12).sqrt()
    seen, asked = (functional.pad((rows - centre).double() / spread, (0, 1), value=1) for rows in (features, asked))
    basis = torch.linalg.qr(seen.T).Q  # a sample spans fewer dimensions than its features have
    targets = label_kinds.targets(torch.from_numpy(sample.labels), len(sample.classes), smoothing=0).double()
    group_of = np.arange(len(sample)) if sample.groups is None else sample.groups
    return cross_validated(seen @ basis, targets - targets.mean(0), group_of, PENALTY, asked @ basis).float()


def folds_of(sample: Source, count: int) -> np.ndarray:
    """A fold for each row. Groups stay whole, and each goes to the fold that has the least of its class."""
    group_of = np.arange(len(sample)) if sample.groups is None else sample.groups
    strata, fold_of = label_kinds.strata(sample.labels), np.zeros(len(sample), np.int64)
    filled = np.zeros((strata.max() + 1, count))
    for group in dict.fromkeys(group_of[np.argsort(sample.sort_keys(0))].tolist()):
        rows = np.flatnonzero(group_of == group)
        fold_of[rows] = np.lexsort((filled.sum(0), filled[strata[rows[0]]]))[0]
        np.add.at(filled, (strata[rows], fold_of[rows]), 1)
    return fold_of


def losses_by_logit_scale(scores: Tensor, labels: Tensor, prior: Tensor | float = 0.0) -> dict[float, float]:
    """The loss as the scores are trusted more and more. At 0 it is that of guessing, by the classes' shares and the
    `prior` logits."""
    classes = scores.shape[1]
    shares = label_kinds.targets(labels, classes, smoothing=1 / len(labels)).mean(0)
    guess = (shares.logit() if labels.ndim == 2 else shares.log()) + prior
    return {
        logit_scale: float(label_kinds.summed_loss(guess + logit_scale * scores, labels, torch.ones(classes)))
        / len(labels)
        for logit_scale in (0, *(2 ** (step / 4) for step in range(21)))
    }
