"""What a model remembers of its training images, so that no later score counts them.

It knows a file by a hash of its bytes, and a picture that was saved again by a signature: 32 sums of its grey
thumbnail under fixed random signs. No image can be rebuilt from so few numbers.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.image_set import Source, random_keys
from plainfit.job.process import batched
from plainfit.names import Spellings
from plainfit.options.options import Config
from plainfit.scores.exclusions import Standing
from plainfit.similarity.copies import TURNS, turned_back
from plainfit.similarity.thumbnails import Thumbnails, cached_thumbnails, read_thumbnails

MOST_REMEMBERED = 50_000  # training images, over a model's whole chain of runs
VALUES, CELLS = 32, 32 * 32  # of a signature, and of the thumbnail that it sums
SIGNS = 2.0 * np.unpackbits(np.frombuffer(hashlib.shake_128(b"plainfit").digest(VALUES * CELLS // 8), np.uint8)) - 1
LEVEL = 4  # two thumbnails that differ by one grey level everywhere differ by about this in each value
UNREADABLE = -(2**15)
NONE = np.empty((0, VALUES), np.int16)
COPY_LEVELS, LOOKALIKE_LEVELS = 2, 3  # by which the thumbnails may differ
# A fixed camera's next frame may be as close as a copy. But it is about equally close to many, and a copy to one alone.
RIVAL, MOST_OF_RIVALS_DISTANCE = 4, 0.25
ANY_LABEL = 0


def signatures_of(thumbnails: Thumbnails, turn: int = 0) -> np.ndarray:
    signs = torch.from_numpy(SIGNS).float().view(CELLS, VALUES)  # the sums are exact in float32

    def of_few(grey: Tensor) -> np.ndarray:
        cells = turned_back(functional.avg_pool2d(grey.float(), 2), torch.full((len(grey),), turn))
        return np.rint((cells.flatten(1) @ signs).double().numpy() * LEVEL / CELLS**0.5)

    batches = batched(range(len(thumbnails.grey)), 256)
    signatures = np.vstack([NONE, *(of_few(thumbnails.grey[rows]) for rows in batches)]).astype(np.int16)
    signatures[list(thumbnails.errors)] = UNREADABLE
    return signatures


def label_hashes(source: Source) -> np.ndarray:
    return random_keys((sorted(map(Spellings.key, source.label_names(row))) for row in range(len(source))), seed=0)


def standing_by(signatures: np.ndarray, labels: np.ndarray, known: np.ndarray, known_labels: np.ndarray) -> np.ndarray:
    references, found = torch.from_numpy(known).double(), []
    for start in range(0, len(signatures), 256):
        few = torch.from_numpy(signatures[start : start + 256]).double()
        distances, nearest = torch.cdist(few, references).topk(min(RIVAL, len(known)), largest=False)
        levels, theirs = distances.numpy() / (LEVEL * VALUES**0.5), known_labels[nearest[:, 0].numpy()]
        has_label = (theirs == labels[start : start + 256]) | (theirs == ANY_LABEL)
        is_copy = levels[:, 0] <= np.minimum(COPY_LEVELS, MOST_OF_RIVALS_DISTANCE * levels[:, -1])
        conditions = [has_label & is_copy, has_label & (levels[:, 0] <= LOOKALIKE_LEVELS)]
        found.append(np.select(conditions, [Standing.TRAINED_ON, Standing.LOOKALIKE], Standing.NEW))
    return np.concatenate(found)


class TrainedOn(NamedTuple):
    """The images that a model has trained on, in all the runs that led to it."""

    contents: np.ndarray = np.empty(0, np.int64)  # `Source.content_hashes`
    signatures: np.ndarray = NONE
    labels: np.ndarray = np.empty(0, np.int64)  # a hash for each signature, since only the same label makes a copy
    calibrated_on: np.ndarray = NONE  # the signatures of the images that its thresholds were fitted on
    is_complete: bool = False  # otherwise there may be more

    def standing_by_content(self, source: Source) -> np.ndarray:
        is_known = np.isin(source.content_hashes, self.contents) if len(self.contents) else np.zeros(len(source), bool)
        return np.where(is_known, Standing.TRAINED_ON, Standing.NEW)

    def standing_of(self, source: Source, cfg: Config) -> np.ndarray:
        standing = self.standing_by_content(source)
        if len(self.signatures) and len(others := np.flatnonzero(standing == Standing.NEW)):
            unknown = source.subset(others)
            thumbnails, labels = cached_thumbnails(unknown, cfg), label_hashes(unknown)
            by_turn = (
                standing_by(signatures_of(thumbnails, turn), labels, self.signatures, self.labels) for turn in TURNS
            )
            standing[others] = np.max(list(by_turn), axis=0)
        return standing

    def calibration_rows_in(self, source: Source) -> list[int]:
        if not len(self.calibrated_on):
            return []
        own, known = signatures_of(read_thumbnails(source)), self.calibrated_on
        standing = standing_by(own, np.full(len(own), ANY_LABEL), known, np.full(len(known), ANY_LABEL))
        return np.flatnonzero(standing == Standing.TRAINED_ON).tolist()

    def and_also(self, train: Source, val: Source, signatures: np.ndarray | None) -> "TrainedOn":
        """Without the `signatures` of the training images, it knows only their bytes."""
        known = self._replace(calibrated_on=signatures_of(read_thumbnails(val)) if val.multi_label else NONE)
        if (
            len(train) > MOST_REMEMBERED
            or len(both := np.union1d(self.contents, train.content_hashes)) > MOST_REMEMBERED
        ):
            return known._replace(is_complete=False)
        known = known._replace(contents=both[both != 0])
        if signatures is None:
            return known
        old, new = np.column_stack([self.signatures, self.labels]), np.column_stack([signatures, label_hashes(train)])
        rows = np.unique(np.vstack([old, new[signatures[:, 0] != UNREADABLE]]), axis=0)
        return known._replace(signatures=rows[:, :VALUES].astype(np.int16), labels=rows[:, VALUES].copy())

    def as_stored(self) -> dict[str, Any]:
        return {
            key: value if key == "is_complete" else torch.from_numpy(value) for key, value in self._asdict().items()
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrainedOn":
        return cls(**{key: value if key == "is_complete" else value.numpy() for key, value in stored.items()})
