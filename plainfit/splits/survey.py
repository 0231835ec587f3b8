"""One pass over a set's pixels, for all that its split needs to know of them. The result is kept in the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plainfit import ranks
from plainfit.data.cache import decoding_code
from plainfit.data.cache_folder import remembered
from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Place, read_thumbnails
from plainfit.data.trained_on import MOST_REMEMBERED, VALUES, signatures_of
from plainfit.imaging.images import is_readable
from plainfit.options import Config
from plainfit.splits import near_copies, series
from plainfit.splits.duplicates import identical_images

Groups = list[list[Place]]


@dataclass
class Survey:
    identical: Groups  # files
    equal: Groups  # thumbnails
    near: Groups
    series: Groups
    likely_series: Groups
    lost: dict[Place, str]  # the unreadable images, and why
    signatures: np.ndarray | None  # of the training part, unless it is too large to be remembered

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Survey":
        groups = {
            key: [list(map(tuple, group)) for group in found[key]]
            for key in ("identical", "equal", "near", "series", "likely_series")
        }
        lost = {(part, row): reason for part, row, reason in found["lost"]}
        signatures = np.frombuffer(bytes.fromhex(found["signatures"]), "<i2").reshape(-1, VALUES)
        return cls(**groups, lost=lost, signatures=signatures if len(signatures) else None)  # type: ignore[arg-type]


def look_at(parts: list[Source]) -> dict[str, Any]:
    """As JSON. No label plays a part."""
    thumbnails = read_thumbnails(parts)
    near, equal = near_copies.near_and_equal(thumbnails)
    sure, likely = series.links(parts, thumbnails, repeats={place for group in near for place in group[1:]})
    is_remembered = len(parts[0]) <= MOST_REMEMBERED
    return {
        "identical": identical_images(parts),
        "equal": equal,
        "near": near,
        "series": sure,
        "likely_series": likely,
        "lost": [[*place, reason] for place, reason in thumbnails.skipped.items()],
        "signatures": signatures_of(thumbnails, len(parts[0])).astype("<i2").tobytes().hex() if is_remembered else "",
    }


def search_code() -> list[bytes]:
    return [Path(str(module.__file__)).read_bytes() for module in (near_copies, series)]


def survey(parts: list[Source], cfg: Config) -> Survey:
    """Call this on every rank."""

    def from_cache() -> Survey:
        key: list = ["survey", [part.version() for part in parts], decoding_code(), search_code()]
        found = Survey.from_json(remembered(cfg, key, lambda: look_at(parts)))
        # A package may have been installed since, or a permission given.
        if mended := [(part, row) for part, row in found.lost if is_readable(parts[part].read(row))]:
            return Survey.from_json(remembered(cfg, [*key, mended], lambda: look_at(parts)))
        return found

    return ranks.on_rank_0(from_cache)
