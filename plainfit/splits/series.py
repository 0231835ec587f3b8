"""Find series: several shots of one part or shelf, which are no copies and yet give each other away.

Two images are linked if their fine structure is far more alike than either is to the rest of the set.
"""

import math
import os

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.image_set import Source
from plainfit.data.thumbnails import SIDE, Place, Thumbnails
from plainfit.logs import progress_bar
from plainfit.names import natural

BLOCK = 5000  # images that are all compared with each other. A larger set is taken in the order of its file names.
FEWEST_IMAGES = 16
BORDER = 5  # pixels of a thumbnail that are ignored, or all photos in a white frame would be one series
SURE_MARGIN = 0.1  # of a link, above what is needed; look-alikes such as two hands in one pose seldom reach it
LEAST_DEVIATIONS = 6  # median ones, or four standard ones. In a small set, the rival alone would let chance through.
Pair = list[Place]
RIVAL = 13  # an image's likeness to its 13th nearest shows what chance gives; a longer series hides itself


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


def links_in_block(grey: Tensor) -> list[tuple[float, int, int]]:
    """(margin, one row, the other)"""
    vectors = torch.cat([structure(few) for few in grey.split(128)])
    vectors = functional.normalize(vectors.sub_(vectors.mean(0)))
    likeness = (vectors @ vectors.T).fill_diagonal_(-1)
    rival = likeness.topk(min(RIVAL, len(grey) // 8 + 1)).values[:, -1]
    sample = likeness[:, :: len(grey) // 500 + 1]
    usual = sample.median(1).values
    deviation = (sample - usual[:, None]).abs().median(1).values
    needed = torch.maximum(2 * rival - usual, usual + LEAST_DEVIATIONS * deviation)
    margins = likeness.sub_(torch.maximum(needed[:, None], needed))
    return [(float(margins[one, other]), one, other) for one, other in (margins > 0).triu(1).nonzero().tolist()]


def links(parts: list[Source], thumbnails: Thumbnails, repeats: set[Place]) -> tuple[list[Pair], list[Pair]]:
    """(sure pairs, likely ones), the surest first. `repeats` are copies, which would crowd out their series."""
    places = thumbnails.places
    rows = [row for row, place in enumerate(places) if place not in repeats]
    if len(rows) < FEWEST_IMAGES:
        return [], []
    if len(rows) > BLOCK:  # a camera numbers the shots of a series in a row
        rows.sort(key=lambda row: natural(os.path.basename(parts[places[row][0]].names[places[row][1]])))
    found = []
    for block in progress_bar("Looking for series", None, np.array_split(rows, math.ceil(len(rows) / BLOCK))):
        in_block = links_in_block(thumbnails.grey[block])
        found += [(margin, [places[block[one]], places[block[other]]]) for margin, one, other in in_block]
    found.sort(reverse=True)
    sure = [pair for margin, pair in found if margin >= SURE_MARGIN]
    return sure, [pair for _, pair in found[len(sure) :]]
