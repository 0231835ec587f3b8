"""How well a head can do on frozen features. A least-squares head has leave-one-out scores in closed form."""

import numpy as np
import torch
from torch import Tensor

import label_kinds
from sources import Source

PENALTY = 0.1  # on the squared weights, for features of unit length


def held_out_scores(sample: Source, features: Tensor, asked: Tensor) -> Tensor:
    """Each row of `asked` is one view of the sample's image of that row. It is scored by a ridge regression on the
    sample without that image and its group: above 0 for a class that fits, and below for one that does not."""
    centre = features.mean(0)
    seen, asked = (features - centre).double(), (asked - centre).double()
    spread = seen.square().sum(1).mean().clamp(min=1e-12)
    targets = label_kinds.targets(torch.from_numpy(sample.labels), len(sample.classes), smoothing=0).double()
    # The 1 gives the head a bias.
    inverse = torch.linalg.inv(seen @ seen.T / spread + 1 + PENALTY * torch.eye(len(seen)))
    influence = (asked @ seen.T / spread + 1) @ inverse  # of each image's label on each answer
    targets -= targets.mean(0)
    scores, misfits = influence @ targets, inverse @ targets
    group_of = np.arange(len(sample)) if sample.groups is None else sample.groups
    for group in np.unique(group_of):
        rows = torch.from_numpy(np.flatnonzero(group_of == group))
        scores[rows] -= influence[rows][:, rows] @ torch.linalg.solve(inverse[rows][:, rows], misfits[rows])
    return scores.float()


def losses_by_trust(scores: Tensor, labels: Tensor, prior: Tensor | float = 0.0) -> dict[float, float]:
    """The loss as the scores are trusted more and more. At 0 it is that of guessing, by the classes' shares and the
    `prior` logits."""
    classes = scores.shape[1]
    shares = label_kinds.targets(labels, classes, smoothing=1 / len(labels)).mean(0)
    guess = (shares.logit() if labels.ndim == 2 else shares.log()) + prior
    return {
        trust: float(label_kinds.summed_loss(guess + trust * scores, labels, torch.ones(classes))) / len(labels)
        for trust in (0, *(2 ** (step / 4) for step in range(21)))
    }
