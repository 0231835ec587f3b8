"""Small copies of a set's images, on which they are compared without a model."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainfit.data.image_set import Source
from plainfit.errors import UnreadableImage
from plainfit.imaging import images
from plainfit.job import CORES
from plainfit.logs import progress_bar

SIDE = 64
COLOUR_SIDE = 4
Place = tuple[int, int]  # (which of the sources, row in it)


@dataclass
class Thumbnails:
    """A row for each readable image, squashed to a square."""

    places: list[Place]
    grey: Tensor  # uint8 (image, SIDE, SIDE)
    colour: Tensor  # uint8 (image, COLOUR_SIDE, COLOUR_SIDE, 3)
    sizes: Tensor  # the original's (width, height)
    plainness: Tensor  # the share that its two commonest tones cover: near 1 in a blank, a mask or a drawn shape
    digests: list[bytes]  # equal for equal thumbnails
    skipped: dict[Place, str]  # the unreadable images, and why


def read_thumbnails(parts: list[Source]) -> Thumbnails:
    places = [(number, row) for number, part in enumerate(parts) for row in range(len(part))]
    grey = np.empty((len(places), SIDE, SIDE), np.uint8)
    colour = np.empty((len(places), COLOUR_SIDE, COLOUR_SIDE, 3), np.uint8)
    sizes, plainness = np.empty((len(places), 2), np.int64), np.empty(len(places))
    kept: list[Place] = []
    digests, skipped = [], {}

    def read(chunk: list[Place]) -> list[tuple | str]:
        return [thumbnail(parts[part].read(row)) for part, row in chunk]

    chunks = [places[start : start + 32] for start in range(0, len(places), 32)]
    threads = min(16, CORES) if all(part.store is None for part in parts) else 1  # shards are read in order
    pool = ThreadPoolExecutor(threads)
    try:
        results = (result for chunk in pool.map(read, chunks) for result in chunk)
        for place, result in zip(progress_bar("Reading images", len(places), places), results, strict=True):
            if isinstance(result, str):
                skipped[place] = result
                continue
            row = len(kept)
            grey[row], colour[row], sizes[row], plainness[row] = result
            digests.append(hashlib.sha1(grey[row].tobytes() + colour[row].tobytes()).digest())
            kept.append(place)
    finally:
        pool.shutdown(cancel_futures=True)
    greys, colours, all_sizes, shares = (
        torch.from_numpy(rows[: len(kept)]) for rows in (grey, colour, sizes, plainness)
    )
    return Thumbnails(kept, greys, colours, all_sizes, shares, digests, skipped)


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
