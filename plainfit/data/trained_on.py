"""What a model remembers of its training images, so that no later score counts them."""

from typing import NamedTuple

import numpy as np

from plainfit import ranks
from plainfit.data.image_set import Source

MOST_REMEMBERED = 50_000  # training images, over a model's whole chain of runs


class TrainedOn(NamedTuple):
    """The images that a model has trained on, in all the runs that led to it."""

    contents: np.ndarray = np.empty(0, np.int64)  # `Source.content_hashes`
    is_complete: bool = False  # otherwise there may be more

    def rows_in(self, source: Source) -> np.ndarray:
        """Call this on every rank."""
        if not len(self.contents):
            return np.empty(0, np.int64)
        return ranks.on_rank_0(lambda: np.flatnonzero(np.isin(source.content_hashes, self.contents)))

    def and_also(self, source: Source) -> "TrainedOn":
        """Call this on every rank."""
        if len(source) <= MOST_REMEMBERED:
            contents = np.union1d(self.contents, ranks.on_rank_0(lambda: source.content_hashes))
            if len(contents) <= MOST_REMEMBERED:
                return TrainedOn(contents[contents != 0], self.is_complete)
        return TrainedOn(self.contents)
