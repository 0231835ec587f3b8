"""What a model remembers of its training images, so that no later score counts them.

It knows a file by a hash of its bytes, and a picture that was saved again by a signature: 32 sums of its grey
thumbnail under fixed random signs. No image can be rebuilt from so few numbers.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from plainfit import ranks
from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Thumbnails, read_thumbnails

MOST_REMEMBERED = 50_000  # training images, over a model's whole chain of runs
VALUES, CELLS = 32, 32 * 32  # of a signature, and of the thumbnail that it sums
SIGNS = 2.0 * np.unpackbits(np.frombuffer(hashlib.shake_128(b"plainfit").digest(VALUES * CELLS // 8), np.uint8)) - 1
LEVEL = 4  # two thumbnails that differ by one grey level everywhere differ by about this in each value
UNREADABLE = -(2**15)
NONE = np.empty((0, VALUES), np.int16)
MOST_LEVELS = 3  # by which saving again changes a thumbnail
# A fixed camera's next frame may be as close as that. But it is about equally close to many, and a copy to one alone.
RIVAL, MOST_OF_RIVALS_DISTANCE = 4, 0.25


def signatures_of(thumbnails: Thumbnails, images: int) -> np.ndarray:
    """A row for each of the first source's `images`."""
    signatures = np.full((images, VALUES), UNREADABLE, np.int16)
    rows = [row for part, row in thumbnails.places if part == 0]
    for start in range(0, len(rows), 1024):
        few = rows[start : start + 1024]
        cells = functional.avg_pool2d(thumbnails.grey[start : start + len(few)].double(), 2).flatten(1).numpy()
        signatures[few] = np.rint(cells @ SIGNS.reshape(CELLS, VALUES) * LEVEL / CELLS**0.5)
    return signatures


def signatures_in(source: Source) -> np.ndarray:
    return signatures_of(read_thumbnails([source]), len(source)) if source.signatures is None else source.signatures


def are_among(signatures: np.ndarray, known: np.ndarray, needs_lead: bool = True) -> np.ndarray:
    if not len(known) or not len(signatures):
        return np.zeros(len(signatures), bool)
    references, found = torch.from_numpy(known).double(), []
    for few in torch.from_numpy(signatures).double().split(256):
        distances = torch.cdist(few, references).topk(min(RIVAL, len(known)), largest=False).values
        nearest, rival = distances[:, 0], distances[:, -1]
        is_close = nearest <= MOST_LEVELS * LEVEL * VALUES**0.5
        found.append(is_close & (nearest <= MOST_OF_RIVALS_DISTANCE * rival) if needs_lead else is_close)
    return torch.cat(found).numpy()


def joined(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    both = np.unique(np.vstack([signatures, others]), axis=0)
    return both[both[:, 0] != UNREADABLE]


class TrainedOn(NamedTuple):
    """The images that a model has trained on, in all the runs that led to it. Call its methods on every rank."""

    contents: np.ndarray = np.empty(0, np.int64)  # `Source.content_hashes`
    signatures: np.ndarray = NONE  # formats up to 4 have none
    frames: np.ndarray = NONE  # those of a film, where the next frame is no new image
    calibrated_on: np.ndarray = NONE  # of the images that its thresholds were fitted on
    is_complete: bool = False  # otherwise there may be more

    def rows_in(self, source: Source) -> np.ndarray:
        def search() -> np.ndarray:
            is_known = np.isin(source.content_hashes, self.contents)
            if len(self.signatures) and len(others := np.flatnonzero(~is_known)):
                own = signatures_in(source.subset(others))
                is_known[others] = are_among(own, self.signatures) | are_among(own, self.frames, needs_lead=False)
            return np.flatnonzero(is_known)

        return ranks.on_rank_0(search) if len(self.contents) else np.empty(0, np.int64)

    def calibration_rows_in(self, source: Source) -> np.ndarray:
        if not len(self.calibrated_on):
            return np.empty(0, np.int64)
        return ranks.on_rank_0(lambda: np.flatnonzero(are_among(signatures_in(source), self.calibrated_on)))

    def and_also(self, train: Source, val: Source) -> "TrainedOn":
        known = self._replace(calibrated_on=ranks.on_rank_0(lambda: signatures_in(val)) if val.multi_label else NONE)
        if len(train) > MOST_REMEMBERED:
            return known._replace(is_complete=False)
        contents = np.union1d(self.contents, ranks.on_rank_0(lambda: train.content_hashes))
        if len(contents) > MOST_REMEMBERED:
            return known._replace(is_complete=False)
        new = ranks.on_rank_0(lambda: signatures_in(train))
        frames = joined(self.frames, NONE if train.is_frame is None else new[train.is_frame])
        return known._replace(contents=contents[contents != 0], signatures=joined(self.signatures, new), frames=frames)

    def as_stored(self) -> dict[str, Any]:
        return {
            key: value if key == "is_complete" else torch.from_numpy(value) for key, value in self._asdict().items()
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrainedOn":
        return cls(**{key: value if key == "is_complete" else value.numpy() for key, value in stored.items()})
