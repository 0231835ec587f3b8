"""Search a table for images that look alike: copies, and series such as several shots of one part or shelf.

No label plays a part, and results are kept in the cache.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.image_table import ImageTable
from plainfit.data.shared_work import results
from plainfit.job import ranks
from plainfit.names import natural
from plainfit.options.options import Config
from plainfit.similarity import copies
from plainfit.similarity.thumbnails import SIDE, Thumbnails, cached_thumbnails

Links = list[list[int]]  # each holds rows that belong together


class Similar(NamedTuple):
    identical: Links  # files
    copies: Links
    lookalikes: Links  # edited copies, and frames of a film or of a fixed camera
    series: Links


def joined(*found: Similar) -> Similar:
    return Similar(*([link for each in found for link in each[kind]] for kind in range(len(Similar._fields))))


def sharing(keyed_rows: Iterable[tuple[Hashable, int]]) -> Links:
    members = defaultdict(list)
    for key, row in keyed_rows:
        members[key].append(row)
    return [rows for rows in members.values() if len(rows) > 1]


def components(links: Iterable[list[int]], count: int) -> np.ndarray:
    """For each of so many rows, the first row that a chain of links leads to."""
    parent: dict[int, int] = {}

    def root(row: int) -> int:
        while (above := parent.get(row, row)) != row:
            parent[row] = parent.get(above, above)  # halves the way for the next time
            row = parent[row]
        return row

    for link in links:
        first, *others = sorted(set(map(root, link)))
        parent |= dict.fromkeys(others, first)
    firsts = np.arange(count)
    firsts[list(parent)] = [root(row) for row in list(parent)]
    return firsts


class Search:
    """Make it and use it on every rank."""

    def __init__(
        self, table: ImageTable, parts: Iterable[np.ndarray], cfg: Config, view: partial | None = None
    ) -> None:
        """Reads the rows of the `parts`. The first of them will train, in this `view`."""
        self.table, self.cfg, self.thumbnails = table, cfg, Thumbnails.blank(len(table))
        for number, rows in enumerate(parts):
            if len(rows):
                self.thumbnails.fill(rows, cached_thumbnails(table.images(rows), cfg, None if number else view))

    def among(self, rows: np.ndarray) -> Similar:
        return self.compare(rows, None)

    def between(self, queries: np.ndarray, references: np.ndarray) -> Similar:
        return self.compare(references, queries) if len(queries) and len(references) else joined()

    def compare(self, references: np.ndarray, queries: np.ndarray | None) -> Similar:
        rows = self.thumbnails.readable(references if queries is None else np.union1d(references, queries))
        digests, code = (
            self.thumbnails.digests.numpy()[rows],
            [Path(file).read_bytes() for file in (__file__, copies.__file__)],
        )
        asked = None if queries is None else queries.tobytes()
        key = ranks.digest_of(
            [rows.tobytes(), digests.tobytes(), self.thumbnails.sizes.numpy()[rows].tobytes(), asked, *code]
        )

        def share(title: str, count: int, work: Callable[[int], np.ndarray], dtype: Any, more: object = "") -> Iterator:
            keys = [(key, more, title, number) for number in range(count)]
            return (
                np.frombuffer(found, dtype) for found in results(self.cfg, keys, lambda at: work(at).tobytes(), title)
            )

        equal = sharing(zip(digests.tolist(), rows.tolist(), strict=True))
        identical = ranks.on_rank_0(
            lambda: sharing((self.table.content_hash(row) or -row, row) for link in equal for row in link)
        )
        matches = copies.find(self.thumbnails, references, queries, share)
        pictures = components(equal + matches.copies + matches.lookalikes, len(self.table))
        blocks = []
        if queries is None or len(rows) <= MOST_IN_ONE_BLOCK:  # between parts, a series only adds a figure
            blocks = ranks.on_rank_0(lambda: blocks_of(rows[pictures[rows] == rows], self.table.path))

        def series_in(number: int) -> np.ndarray:
            block = blocks[number]
            return block[links_in_block(self.thumbnails.grey[block], 0 if queries is None else SURE_MARGIN).numpy()]

        order = ranks.digest_of(block.tobytes() for block in blocks)
        found = share("Looking for series", len(blocks), series_in, np.int64, order)
        shots = [pair for pairs in found for pair in pairs.reshape(-1, 2).tolist()]
        return Similar(identical, equal + matches.copies, matches.lookalikes, shots)


# Find series: several shots of one part or shelf, which are no copies and yet give each other away.
#
# Two images are linked if their fine structure is far more alike than either is to the rest of the set.


MOST_IN_ONE_BLOCK, BLOCK_IMAGES = 5000, 1250  # all images of a block are compared with each other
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
    likeness = torch.empty(len(grey), len(grey))
    for start in range(0, len(grey), 256):  # half of the products, since the matrix is symmetric
        band = vectors[start : start + 256] @ vectors[start:].T
        likeness[start : start + 256, start:], likeness[start:, start : start + 256] = band, band.T
    likeness.fill_diagonal_(-1)
    sample = likeness[:, :: len(grey) // 500 + 1]
    usual = sample.median(1).values
    by_chance = LEAST_DEVIATIONS * (sample - usual[:, None]).abs().median(1).values
    in_order = torch.from_numpy(np.sort(likeness.numpy())[:, -min(LONGEST, len(grey) // 2) :])  # quicker than topk
    nearest = in_order.flip(1) - usual[:, None]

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


def blocks_of(rows: np.ndarray, paths: np.ndarray) -> list[np.ndarray]:
    """The `rows` should hold no copies, which would crowd out their series."""
    if len(rows) <= MOST_IN_ONE_BLOCK:
        return [rows] if len(rows) >= FEWEST_IMAGES else []
    # A camera numbers the shots of a series in a row.
    in_order = sorted(
        rows.tolist(), key=lambda row: (os.path.dirname(paths[row]), natural(os.path.basename(paths[row])))
    )
    return np.array_split(np.array(in_order, np.int64), math.ceil(len(rows) / BLOCK_IMAGES))
