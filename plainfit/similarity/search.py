"""Search the rows of a table for images that look alike. No label plays a part, and results are kept in the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainfit.data.cache_folder import remembered
from plainfit.data.image_table import ImageTable
from plainfit.options import Config
from plainfit.similarity import copies, series
from plainfit.similarity.thumbnails import Thumbnails, cached_thumbnails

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
        code = [Path(file).read_bytes() for file in (__file__, copies.__file__, series.__file__)]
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
            shots = series.links(self.thumbnails.grey, originals, self.table.path)
        elif len(rows) <= series.BLOCK:  # between parts a series only adds a figure, which should be cheap and sure
            shots = series.links(self.thumbnails.grey, originals, self.table.path, series.SURE_MARGIN)
        return Similar(identical, equal + matches.copies, matches.lookalikes, shots)
