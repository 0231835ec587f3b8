"""What a run stores of its split: the part that each row of its training set plays."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plainfit.data.image_set import Source


def packed(mask: np.ndarray) -> str:
    return np.packbits(mask).tobytes().hex()


def unpacked(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(text or "00"), np.uint8), count=count) > 0


@dataclass(frozen=True)
class Cut:
    """A checkpoint holds this by position, as text."""

    is_held_out: np.ndarray
    is_unused: np.ndarray  # it would give a scored image away
    fold_of: np.ndarray | None = None  # with fold: all, each row's fold from 1; 0 for a row that is never scored
    unused_in_folds: list[list[int]] = field(default_factory=list)  # for each fold, further rows that it cannot use

    @classmethod
    def from_stored(cls, stored: dict[str, Any], train: Source) -> "Cut":
        is_unused, unused_in_folds = unpacked(stored.get("unused", ""), len(train)), stored.get("unused_in_folds", [])
        covered = np.arange(len(train))
        if "left_out" in stored:  # format 4 named unused images by content, and its other entries skip them
            is_unused[added_rows_with(train, stored["left_out"])] = True
            unused_in_folds = [added_rows_with(train, contents) for contents in stored.get("left_out_of_folds", [])]
            covered = np.flatnonzero(~is_unused)

        def spread(values: np.ndarray) -> np.ndarray:
            column = np.zeros(len(train), values.dtype)
            column[covered] = np.resize(values, len(covered))  # changed data is refused later, by its fingerprint
            return column

        fold_of = spread(np.frombuffer(bytes.fromhex(stored["fold_of"]), np.uint8)) if "fold_of" in stored else None
        return cls(spread(unpacked(stored.get("held_out", ""), len(covered))), is_unused, fold_of, unused_in_folds)

    def as_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"held_out": packed(self.is_held_out), "unused": packed(self.is_unused)}
        if self.fold_of is not None:
            stored |= {"fold_of": self.fold_of.tobytes().hex(), "unused_in_folds": self.unused_in_folds}
        return stored

    @property
    def training_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.is_held_out & ~self.is_unused)

    @property
    def held_out_rows(self) -> np.ndarray:
        return np.flatnonzero(self.is_held_out & ~self.is_unused)

    def of_fold(self, fold: int) -> "Cut":
        is_unused = self.is_unused.copy()
        is_unused[self.unused_in_folds[fold - 1] if self.unused_in_folds else []] = True
        return Cut(np.equal(self.fold_of, fold), is_unused)  # type: ignore[arg-type]


def added_rows_with(train: Source, contents: list[int]) -> list[int]:
    first, wanted = set((train.unamended or train).names), set(contents)
    added = [row for row, name in enumerate(train.names) if wanted and name not in first]
    return [row for row in added if train.content_hash(row) in wanted]
