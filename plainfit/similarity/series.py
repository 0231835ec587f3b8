"""Find series: several shots of one part or shelf, which are no copies and yet give each other away.

Two images are linked if their fine structure is far more alike than either is to the rest of the set.
"""

import math
import os

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.logs import progress_bar
from plainfit.names import natural
from plainfit.similarity.thumbnails import SIDE

BLOCK = 5000  # images that are all compared with each other. A larger set is taken in the order of its file names.
FEWEST_IMAGES = 16
BORDER = 5  # pixels of a thumbnail that are ignored, or all photos in a white frame would be one series
LEAST_DEVIATIONS = 6  # median ones, or four standard ones. In a small set, the rival alone would let chance through.
RIVAL, LEAD = 13, 2  # an image's likeness to its 13th nearest shows what chance gives, and a link needs twice that
# A longer series holds that rival. It shows as a cliff instead: many images are far nearer than a later rival.
LONGEST, LEAD_AT_CLIFF = 500, 2.5
SURE_MARGIN = 0.1  # of a link, above what is needed; look-alikes such as two hands in one pose seldom reach it


def blur_matrix(width: int) -> Tensor:
    is_near = (torch.arange(SIDE)[:, None] - torch.arange(SIDE)).abs() <= width // 2
    return is_near / is_near.sum(1, keepdim=True)


def structure(grey: Tensor) -> Tensor:
    """Of each thumbnail, with exposure and local contrast taken out."""
    fine, coarse, wide = map(blur_matrix, (3, 9, 13))
    light = (grey + 8.0).log()
    detail = fine @ light @ fine.T - coarse @ light @ coarse.T
    evened = detail / (0.01 + (wide @ detail.square() @ wide.T).sqrt())
    return evened[:, BORDER:-BORDER, BORDER:-BORDER].flatten(1)


def links_in_block(grey: Tensor, margin: float) -> Tensor:
    vectors = torch.cat([structure(few) for few in grey.split(128)])
    vectors = functional.normalize(vectors.sub_(vectors.mean(0)))
    likeness = (vectors @ vectors.T).fill_diagonal_(-1)
    sample = likeness[:, :: len(grey) // 500 + 1]
    usual = sample.median(1).values
    by_chance = LEAST_DEVIATIONS * (sample - usual[:, None]).abs().median(1).values
    nearest = likeness.topk(min(LONGEST, len(grey) // 2)).values - usual[:, None]

    rival = min(RIVAL, len(grey) // 8 + 1)
    needed = torch.maximum(LEAD * nearest[:, rival - 1], by_chance)
    needed_at_cliff = torch.full_like(needed, torch.inf)
    rival = 2 * RIVAL
    while rival <= nearest.shape[1]:
        level = torch.maximum(LEAD_AT_CLIFF * nearest[:, rival - 1], by_chance)
        is_first_cliff = (nearest[:, int(0.4 * rival)] > level) & needed_at_cliff.isinf()
        needed_at_cliff[is_first_cliff] = level[is_first_cliff]
        rival = int(1.4 * rival)
    is_linked = likeness > (usual + margin + torch.minimum(needed, needed_at_cliff))[:, None]
    return (is_linked & is_linked.T).triu(1).nonzero()


def links(grey: Tensor, rows: np.ndarray, paths: np.ndarray, margin: float = 0) -> list[list[int]]:
    """Pairs among the `rows`. Those should hold no copies, which would crowd out their series."""
    if len(rows) < FEWEST_IMAGES:
        return []
    if len(rows) > BLOCK:  # a camera numbers the shots of a series in a row
        rows = np.array(sorted(rows, key=lambda row: natural(os.path.basename(paths[row]))))
    blocks = progress_bar("Looking for series", None, np.array_split(rows, math.ceil(len(rows) / BLOCK)))
    return [pair for block in blocks for pair in block[links_in_block(grey[block], margin).numpy()].tolist()]
