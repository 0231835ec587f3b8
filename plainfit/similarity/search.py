"""Search a table for images that look alike: copies, and series such as several shots of one part or shelf.

No label plays a part, and results are kept in the cache.
"""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.cache_folder import remembered
from plainfit.data.image_table import ImageTable
from plainfit.logs import progress_bar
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
    def __init__(self, table: ImageTable, parts: Iterable[np.ndarray], cfg: Config) -> None:
        """Reads the rows of the `parts`. Each part has its own entry in the cache, which outlasts the others."""
        self.table, self.cfg, self.thumbnails = table, cfg, Thumbnails.blank(len(table))
        for rows in filter(len, parts):
            self.thumbnails.fill(rows, cached_thumbnails(table.images(rows), cfg))

    def among(self, rows: np.ndarray) -> Similar:
        return self.remembered(rows, None)

    def between(self, queries: np.ndarray, references: np.ndarray) -> Similar:
        return self.remembered(references, queries) if len(queries) and len(references) else joined()

    def remembered(self, references: np.ndarray, queries: np.ndarray | None) -> Similar:
        rows = self.thumbnails.readable(references if queries is None else np.union1d(references, queries))
        pictures = np.column_stack([rows, self.table.size[rows], self.thumbnails.digests.numpy()[rows]])
        code = [Path(file).read_bytes() for file in (__file__, copies.__file__)]
        asked = None if queries is None else queries.tobytes()
        key = hashlib.sha1(pictures.tobytes() + ascii([asked, code, self.table.path[rows].tolist()]).encode()).digest()
        return Similar(*remembered(self.cfg, key, lambda: self.compare(rows, references, queries)))

    def compare(self, rows: np.ndarray, references: np.ndarray, queries: np.ndarray | None) -> Similar:
        equal = sharing(zip(self.thumbnails.digests[rows].tolist(), rows.tolist(), strict=True))
        identical = sharing((self.table.content_hash(row) or -row, row) for link in equal for row in link)
        matches = copies.find(self.thumbnails, references, queries)
        pictures = components(equal + matches.copies + matches.lookalikes, len(self.table))
        originals, shots = rows[pictures[rows] == rows], []
        if queries is None:
            shots = series_links(self.thumbnails.grey, originals, self.table.path)
        elif len(rows) <= SERIES_BLOCK:  # between parts a series only adds a figure, which should be cheap and sure
            shots = series_links(self.thumbnails.grey, originals, self.table.path, SURE_MARGIN)
        return Similar(identical, equal + matches.copies, matches.lookalikes, shots)


# Find series: several shots of one part or shelf, which are no copies and yet give each other away.
#
# Two images are linked if their fine structure is far more alike than either is to the rest of the set.


SERIES_BLOCK = (
    5000  # images that are all compared with each other. A larger set is taken in the order of its file names.
)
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


def series_links(grey: Tensor, rows: np.ndarray, paths: np.ndarray, margin: float = 0) -> list[list[int]]:
    """Pairs among the `rows`. Those should hold no copies, which would crowd out their series."""
    if len(rows) < FEWEST_IMAGES:
        return []
    if len(rows) > SERIES_BLOCK:  # a camera numbers the shots of a series in a row
        rows = np.array(sorted(rows, key=lambda row: natural(os.path.basename(paths[row]))))
    blocks = progress_bar("Looking for series", None, np.array_split(rows, math.ceil(len(rows) / SERIES_BLOCK)))
    return [pair for block in blocks for pair in block[links_in_block(grey[block], margin).numpy()].tolist()]
