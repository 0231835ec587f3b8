"""Small copies of a set's images, on which they are compared without a model."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from plainfit.data import shared_work
from plainfit.data.cache import Prefill, decoding_code
from plainfit.data.image_set import Source
from plainfit.data.shards import Shards, content_stamp
from plainfit.errors import UnreadableImage
from plainfit.imaging import images
from plainfit.job import ranks
from plainfit.options.options import Config

SIDE = 64
COLOUR_SIDE = 4


FACTS = np.dtype(
    [("colour", "u1", (COLOUR_SIDE, COLOUR_SIDE, 3)), ("sizes", "i8", 2), ("plainness", "f8"), ("digests", "i8")]
)
MOST_IN_MEMORY = 10_000  # images. The thumbnails of a larger set are read from the cache as they are needed.


@dataclass
class Piece:
    """The grey thumbnails of some images, with which a piece of the pass begins."""

    count: int
    content: bytes | None
    file: Path | None
    make_again: Callable[[], bytes]

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        if self.content is None and self.file:
            with suppress(OSError, ValueError):
                return np.memmap(self.file, np.uint8, "r", shape=(self.count, SIDE, SIDE))[places]
        self.content = self.content or self.make_again()  # the cache has been cleared
        return np.ndarray((self.count, SIDE, SIDE), np.uint8, self.content)[places]


class Greys:
    """Gives uint8 (image, SIDE, SIDE) for a list of rows."""

    def __init__(self, count: int) -> None:
        self.pieces: list[Piece] = []
        self.piece_of, self.place_of = np.full(count, -1, np.int32), np.zeros(count, np.int32)

    def __len__(self) -> int:
        return len(self.piece_of)

    def __getitem__(self, rows: Any) -> Tensor:
        rows = np.asarray(rows)
        grey, pieces = np.zeros((len(rows), SIDE, SIDE), np.uint8), self.piece_of[rows]
        for piece in set(pieces.tolist()) - {-1}:
            grey[pieces == piece] = self.pieces[piece][self.place_of[rows[pieces == piece]]]
        return torch.from_numpy(grey)

    def fill(self, rows: np.ndarray, part: "Greys") -> None:
        self.piece_of[rows], self.place_of[rows] = part.piece_of + len(self.pieces), part.place_of
        self.pieces += part.pieces


@dataclass
class Thumbnails:
    """A row for each image, squashed to a square. That of an unreadable image holds zeros."""

    grey: Greys
    colour: Tensor  # uint8 (image, COLOUR_SIDE, COLOUR_SIDE, 3)
    sizes: Tensor  # the original's (width, height)
    plainness: Tensor  # the share that its two commonest tones cover: near 1 in a blank, a mask or a drawn shape
    digests: Tensor  # equal for equal thumbnails
    errors: dict[int, str]  # the unreadable rows, and why

    @classmethod
    def blank(cls, count: int) -> "Thumbnails":
        columns = (torch.from_numpy(np.zeros(count, FACTS[name])) for name in FACTS.names or ())
        return cls(Greys(count), *columns, errors={})  # type: ignore[misc,arg-type]

    def fill(self, rows: np.ndarray, part: "Thumbnails") -> None:
        self.grey.fill(rows, part.grey)
        for name in FACTS.names or ():
            getattr(self, name)[rows] = getattr(part, name)
        self.errors |= {int(rows[row]): reason for row, reason in part.errors.items()}

    def take_in(self, rows: np.ndarray, content: bytes, piece: Piece) -> None:
        """`content` is what `read_piece` has given for these rows."""
        self.grey.piece_of[rows], self.grey.place_of[rows] = len(self.grey.pieces), np.arange(len(rows))
        self.grey.pieces.append(piece)
        facts = np.frombuffer(content, FACTS, len(rows), len(rows) * SIDE**2)
        for name in FACTS.names or ():
            getattr(self, name).numpy()[rows] = facts[name]
        self.errors |= {
            int(rows[at]): reason for at, reason in json.loads(content[len(rows) * SIDE**2 + facts.nbytes :])
        }

    def readable(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, list(self.errors))]


def cached_thumbnails(source: Source, cfg: Config, view: partial | None = None) -> Thumbnails:
    """Call this on every rank. Given the training `view`, the same pass fills the cache of pixels."""
    found, pieces = Thumbnails.blank(len(source)), source.pieces()
    code = ranks.digest_of([*decoding_code(), images.FORMATS, SIDE])
    keys = [("thumbnails", code, source.version(rows)) for rows in pieces]
    files = shared_work.files_of(cfg, keys)
    prefill = ranks.each_alone(lambda: Prefill(source, view, cfg) if view and cfg.cache else None)
    contents = shared_work.results(cfg, keys, lambda at: read_piece(source, pieces[at], prefill), "Reading images")
    to_read_again = []
    for content, rows, file in zip(contents, pieces, files, strict=True):
        has_errors = not content.endswith(b"[]")
        is_kept = has_errors or not file or len(source) <= MOST_IN_MEMORY
        found.take_in(
            rows, content, Piece(len(rows), content if is_kept else None, file, partial(read_piece, source, rows))
        )
        to_read_again += [file] if file and has_errors else []
    for file in to_read_again:  # by the next run, a package may be installed, or a permission given
        with suppress(OSError):
            file.unlink()
    return found


def read_thumbnails(source: Source) -> Thumbnails:
    return ranks.alone(partial(cached_thumbnails, source, Config(cache=False)))


def read_piece(source: Source, rows: np.ndarray, prefill: Prefill | None = None) -> bytes:
    """The grey thumbnails, their FACTS, and the unreadable ones as JSON."""
    grey, facts, errors = np.zeros((len(rows), SIDE, SIDE), np.uint8), np.zeros(len(rows), FACTS), []
    read = source.subset(rows).read if isinstance(source.store, Shards) else lambda at: source.read(rows[at])

    def decoded() -> Iterator[tuple[int, images.Encoded]]:
        for at, row in enumerate(rows.tolist()):
            if isinstance(result := thumbnail(encoded := read(at)), str):
                errors.append((at, result))
                continue
            grey[at], colour, size, plainness, whole, may_shrink = result
            facts[at] = colour, size, plainness, content_stamp(grey[at].tobytes() + colour.tobytes())[1]
            if prefill:  # a large JPEG is decoded at a reduced size, and the view needs another than the thumbnail
                wanted_side = prefill.view.keywords["scale"] * max(prefill.view.func.__self__.img_size)
                has_range = prefill.view.func.__self__.pixel_range is not None
                is_same = whole and not has_range and not (may_shrink and min(size) >= 2 * wanted_side)
                yield row, np.asarray(whole) if is_same else encoded

    prefill.add(decoded()) if prefill else deque(decoded(), maxlen=0)
    return grey.tobytes() + facts.tobytes() + json.dumps(errors).encode()


def thumbnail(encoded: images.Encoded) -> tuple | str:
    """(grey, colour, original size, plainness, the image if it came whole, whether it may be a JPEG),
    or why it cannot be read."""
    try:
        image = images.decode(encoded, shortest_side=2 * SIDE)
    except UnreadableImage as reason:
        return str(reason)
    size, may_shrink = image.size, True
    if min(size) >= 2 * SIDE and isinstance(encoded, str | bytes):  # decoding may have shrunk it, and turned it
        with suppress(OSError), images.open_file(encoded) as original:  # Pillow cannot open every TIFF
            size = original.size if (original.width > original.height) == (size[0] > size[1]) else original.size[::-1]
            may_shrink = original.format in ("JPEG", "MPO")
    grey = image.convert("L")
    counts = np.convolve(grey.histogram(), np.ones(7), "same")  # compression smears a tone over a few levels
    commonest = counts.argmax()
    two_tones = counts[commonest] + counts[abs(np.arange(256) - commonest) >= 7].max()
    return (
        np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC)),
        np.asarray(image.resize((COLOUR_SIDE, COLOUR_SIDE), Image.Resampling.BOX)),
        size,
        two_tones / (image.width * image.height),
        image if image.size == size else None,
        may_shrink,
    )
