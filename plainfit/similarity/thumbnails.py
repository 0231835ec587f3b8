"""Small copies of a set's images, on which they are compared without a model."""

import pickle
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainfit.data.cache import decoding_code
from plainfit.data.cache_folder import entry_path
from plainfit.data.image_set import Source
from plainfit.data.shards import content_stamp
from plainfit.errors import UnreadableImage, UserError
from plainfit.files import written_aside
from plainfit.imaging import images
from plainfit.job.process import CORES, in_chunks
from plainfit.logs import progress_bar
from plainfit.options.options import Config

SIDE = 64
COLOUR_SIDE = 4


@dataclass
class Thumbnails:
    """A row for each image, squashed to a square. That of an unreadable image holds zeros."""

    grey: Tensor  # uint8 (image, SIDE, SIDE)
    colour: Tensor  # uint8 (image, COLOUR_SIDE, COLOUR_SIDE, 3)
    sizes: Tensor  # the original's (width, height)
    plainness: Tensor  # the share that its two commonest tones cover: near 1 in a blank, a mask or a drawn shape
    digests: Tensor  # equal for equal thumbnails
    errors: dict[int, str]  # the unreadable rows, and why

    @classmethod
    def blank(cls, count: int) -> "Thumbnails":
        """The system gives memory only to the rows that are filled."""
        grey, colour = (np.zeros((count, *shape), np.uint8) for shape in ((SIDE, SIDE), (COLOUR_SIDE, COLOUR_SIDE, 3)))
        columns = grey, colour, np.zeros((count, 2), np.int64), np.zeros(count), np.zeros(count, np.int64)
        return cls(*map(torch.from_numpy, columns), errors={})  # type: ignore[misc,arg-type]

    @property
    def columns(self) -> list[Tensor]:
        return [self.grey, self.colour, self.sizes, self.plainness, self.digests]

    def fill(self, rows: np.ndarray, part: "Thumbnails") -> None:
        for column, values in zip(self.columns, part.columns, strict=True):
            column[rows] = values
        self.errors |= {int(rows[row]): reason for row, reason in part.errors.items()}

    def readable(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, list(self.errors))]


def cached_thumbnails(source: Source, cfg: Config) -> Thumbnails:
    if not cfg.cache:
        return read_thumbnails(source)
    key = (source.version(), decoding_code(), SIDE)
    with suppress(OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError):  # absent or damaged
        found = Thumbnails(**torch.load(entry_path(cfg, key, ".thumbnails"), weights_only=True))
        # A package may have been installed since, or a permission given.
        if not any(images.is_readable(source.read(row)) for row in found.errors):
            return found
    found = read_thumbnails(source)
    of_full_disk_or_other_run = (OSError, RuntimeError, UserError)
    with (
        suppress(*of_full_disk_or_other_run),
        written_aside(entry_path(cfg, key, ".thumbnails"), is_private=True) as file,
    ):
        torch.save(vars(found), file)
    return found


def read_thumbnails(source: Source) -> Thumbnails:
    found, rows = Thumbnails.blank(len(source)), range(len(source))
    grey, colour, sizes, plainness, digests = (column.numpy() for column in found.columns)

    threads = min(16, CORES) if source.store is None else 1  # shards are read in order
    results = in_chunks(lambda row: thumbnail(source.read(row)), rows, threads)
    for row, result in zip(progress_bar("Reading images", len(rows), rows), results, strict=True):
        if isinstance(result, str):
            found.errors[row] = result
        else:
            grey[row], colour[row], sizes[row], plainness[row] = result
            digests[row] = content_stamp(grey[row].tobytes() + colour[row].tobytes())[1]
    return found


def thumbnail(encoded: images.Encoded) -> tuple | str:
    """(grey, colour, original size, plainness), or why it cannot be read."""
    try:
        image = images.decode(encoded, shortest_side=2 * SIDE)
    except UnreadableImage as reason:
        return str(reason)
    size = image.size
    if min(size) >= 2 * SIDE and isinstance(encoded, str | bytes):  # decoding may have shrunk it, and turned it
        with images.open_file(encoded) as original:
            size = original.size if (original.width > original.height) == (size[0] > size[1]) else original.size[::-1]
    grey = image.convert("L")
    counts = np.convolve(grey.histogram(), np.ones(7), "same")  # compression smears a tone over a few levels
    commonest = counts.argmax()
    two_tones = counts[commonest] + counts[abs(np.arange(256) - commonest) >= 7].max()
    return (
        np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC)),
        np.asarray(image.resize((COLOUR_SIDE, COLOUR_SIDE), Image.Resampling.BOX)),
        size,
        two_tones / (image.width * image.height),
    )
