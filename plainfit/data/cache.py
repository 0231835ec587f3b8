"""Decode once: resized pixels in a memory-mapped file, outside the data folder.

An entry holds exactly what decoding gives, so results are the same with and without it.
"""

import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch

from plainfit import errors
from plainfit.data.cache_folder import entry_path, waiting_for_lock
from plainfit.data.image_set import Source, random_keys
from plainfit.data.shards import Shards
from plainfit.data.shared_work import MOST_THREADS, folder_id
from plainfit.errors import UserError
from plainfit.imaging import images
from plainfit.job import devices, ranks
from plainfit.job.process import CORES, RANK, in_threads
from plainfit.logs import log, progress_bar
from plainfit.options.options import Config

View = Callable[[images.Encoded], np.ndarray]
TOKEN_BYTES, BLOCK_BYTES = 16, 2**23
ONE_WRITER = threading.Lock()  # the lock file is polled, which threads of one process can spare
FREE_DISK_SHARE = 0.25
PROBED_FILES = 200  # when a file has gone, this many others show whether the whole set is going


@dataclass
class Features:
    """A model's feature vectors of a set's images."""

    vectors: torch.Tensor
    places: np.ndarray  # for each row of the set, its place in `vectors`; -1 for an unreadable image

    @classmethod
    def of_rows(cls, readable: np.ndarray, vectors: torch.Tensor, images: int) -> "Features":
        places = np.full(images, -1)
        places[readable] = np.arange(len(readable))
        return cls(vectors, places)

    @property
    def is_readable(self) -> np.ndarray:
        return self.places >= 0

    def __getitem__(self, rows: np.ndarray | list[int]) -> torch.Tensor:
        return self.vectors[self.places[rows]]

    def subset(self, rows: np.ndarray | list[int]) -> "Features":
        return Features(self.vectors, self.places[rows])

    def readable(self) -> tuple[np.ndarray, torch.Tensor]:
        """Those rows, and their vectors."""
        rows = np.flatnonzero(self.is_readable)
        is_whole = np.array_equal(self.places[rows], np.arange(len(self.vectors)))  # then no copy is needed
        return rows, self.vectors if is_whole else self[rows]


@dataclass
class Pixels:
    """A source's images after `view`, from the cache if there is one. An unreadable image raises UnreadableImage."""

    source: Source
    view: View
    pack: "Pack | None" = None
    places: np.ndarray | None = None  # of each row in the pack: (offset, height, width, channels)
    mapped: np.ndarray | None = None
    features: Features | None = None  # in a run where they never change

    @property
    def file(self) -> Path | None:
        return self.pack.file if self.pack else None

    @property
    def is_streamed(self) -> bool:
        """Going back in a shard means reading it again."""
        return isinstance(self.source.store, Shards) and self.file is None

    def __getstate__(self) -> dict:
        return vars(self) | {"mapped": None}  # a spawned worker maps the file itself

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            if self.pack and self.places is not None:
                self.mapped = self.pack.mapped() if self.mapped is None else self.mapped
                offset, height, width, channels = self.places[row].tolist()
                if height:  # otherwise it was unreadable: try again, which also gives the reason
                    return np.ndarray((height, width, channels), np.uint8, self.mapped, offset)
        except (OSError, ValueError, TypeError):
            log(f"The cache entry {self.file} has been cleared or cut, so images are decoded afresh")
            self.pack = None
        try:
            return self.view(self.source.read(row))
        except errors.UnreadableImage:
            if has_gone(self.source, row):
                refuse_if_many_have_gone(self.source, row)
        return self.view(self.source.read(row))  # raises again, unless the disk was away for only a moment

    def why_unreadable(self, row: int) -> str:
        try:
            self[row]
        except errors.UnreadableImage as reason:
            return str(reason)
        return "could not be read at the start"

    def or_empty(self, row: int) -> np.ndarray:
        try:
            return self[row]
        except errors.UnreadableImage:
            return np.empty((0, 0, 0), np.uint8)


class Pack:
    """One view of a set's images. Any number of processes add to it, in any order, and a kill loses one block.

    `file` holds the pixels, and `index` a row of (key, offset, height, width, channels) for each image. Both begin
    with the same random token, which tells whether they still belong together."""

    def __init__(self, view: View, cfg: Config) -> None:
        key = (os.path.abspath(cfg.data), view, decoding_code(), PIL.__version__, images.FORMATS)
        self.file = entry_path(cfg, key, ".pixels")
        self.index, self.token = self.file.with_suffix(".index"), b""
        self.share = FREE_DISK_SHARE if cfg.cache == "auto" else 1
        self.most_bytes = 0.0  # until `make_room`

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ONE_WRITER, waiting_for_lock(f"{self.file}.lock"):
            yield

    def entries(self) -> np.ndarray:
        """A pack that is absent or damaged starts anew."""
        with self.locked():
            with suppress(FileNotFoundError), self.file.open("rb") as file:
                self.token, index = file.read(TOKEN_BYTES), self.index.read_bytes()
                if len(self.token) == TOKEN_BYTES and index.startswith(self.token):
                    entries = np.frombuffer(index, np.int64, (len(index) - TOKEN_BYTES) // 40 * 5, TOKEN_BYTES).reshape(
                        -1, 5
                    )
                    if (entries[:, 1] + entries[:, 2:].prod(1)).max(initial=0) <= self.file.stat().st_size:
                        return entries
            self.discard()
            self.token = os.urandom(TOKEN_BYTES)
            for path in (self.file, self.index):
                with open(path, "xb", opener=partial(os.open, mode=0o600)) as new:
                    new.write(self.token)
        return np.zeros((0, 5), np.int64)

    def discard(self) -> None:
        for path in (self.index, self.file):
            path.unlink(missing_ok=True)

    def places_of(self, keys: np.ndarray) -> np.ndarray:
        """The offset is 0 for an image that the pack lacks."""
        entries = np.vstack([self.entries(), [np.iinfo(np.int64).max, 0, 0, 0, 0]])
        order = np.argsort(entries[:, 0])
        found = entries[order[np.searchsorted(entries[order, 0], keys)]]
        return found[:, 1:] * (found[:, :1] == keys[:, None])

    def mapped(self) -> np.ndarray:
        content = np.asarray(np.memmap(self.file, np.uint8, "r"))  # a writable map would have to fit the memory
        if content[:TOKEN_BYTES].tobytes() != self.token:
            raise ValueError
        return content

    def make_room(self, pixels: Pixels, missing: np.ndarray) -> float:
        """Returns the bytes that these rows will need, or raises if they do not fit."""
        sample = missing[:: len(missing) // 8 + 1] if pixels.source.store is None else missing[:8]
        few = Pixels(pixels.source.subset(sample), pixels.view)
        needed = np.mean([few.or_empty(row).nbytes for row in range(len(sample))]) * len(missing)
        free = shutil.disk_usage(self.file.parent).free
        if needed > self.share * free:
            raise OSError(
                f"it needs {needed / 2**30:.1f} GiB, over {self.share:.0%} of the {free / 2**30:.1f} GiB free"
            )
        self.most_bytes = self.file.stat().st_size + self.share * free
        return float(needed)

    def append(self, path: Path, content: bytes, row_bytes: int = 1) -> int:
        """Returns where the content begins. A row that a kill has cut short is overwritten."""
        with path.open("r+b") as file:
            with self.locked():
                if file.read(TOKEN_BYTES) != self.token:
                    raise OSError(f"{path} has been cleared")
                end = file.seek(0, os.SEEK_END)
                start = file.seek(end - (end - TOKEN_BYTES) % row_bytes)
                file.write(content)
                file.flush()
            if row_bytes == 1:  # before the index names these pixels
                os.fsync(file.fileno())
        return start

    def add(self, keyed_pixels: Iterable[tuple[int, np.ndarray]]) -> None:
        block, size = [], 0
        for item in chain(keyed_pixels, [None]):
            if item:
                block.append(item)
                size += item[1].nbytes
            if block and (size >= BLOCK_BYTES or not item):
                start = self.append(self.file, b"".join(pixels.tobytes() for _, pixels in block))
                offsets = accumulate((pixels.nbytes for _, pixels in block), initial=start)
                rows = [(key, offset, *pixels.shape) for (key, pixels), offset in zip(block, offsets, strict=False)]
                self.append(self.index, np.array(rows, np.int64).tobytes(), row_bytes=40)
                if start + size > self.most_bytes:
                    self.discard()
                    raise OSError(f"it needs over {self.share:.0%} of the free space")
                block, size = [], 0


def keys_of(source: Source) -> np.ndarray:
    """An image has the same key in every split and fold, until its file changes."""
    names = source.names if source.store is None else [""] * len(source)  # there, the stamp is a hash of the content
    folder = os.getcwd()
    stamps = zip(names, source.stamps.tolist(), strict=True)
    return random_keys(((name and os.path.join(folder, name), stamp) for name, stamp in stamps), seed=0)


def has_gone(source: Source, row: int) -> bool:
    """Whether a file that was there when the set was listed is now missing, changed or out of reach."""
    if source.store is not None or not source.stamps[row, 0]:
        return False
    try:
        status = os.stat(source.names[row])
        if os.access(source.names[row], os.R_OK):  # a file that we never might read is just skipped
            with open(source.names[row], "rb") as file:
                file.read(1)
    except OSError:
        return True
    return [status.st_size, status.st_mtime_ns] != source.stamps[row].tolist()


def refuse_if_many_have_gone(source: Source, row: int) -> None:
    """One deleted file is skipped. Steps and scores without many of their images would be wrong, and be saved."""
    probed = {row, *range(0, len(source), len(source) // PROBED_FILES + 1)}
    gone = sum(has_gone(source, other) for other in probed)
    if gone >= min(len(probed), max(2, len(probed) // 50)):
        raise UserError(
            f"{gone} of {len(probed)} files checked in {source.location} have gone or changed since the start, such "
            f"as {source.names[row]}. Is its disk still there? Once they are back, the same command resumes."
        )


def decoding_code() -> list[bytes]:
    """People edit these files, so the code that decodes an image is part of an entry's key."""
    return [file.read_bytes() for file in sorted(Path(images.__file__).parent.glob("*.py"))]


def cached(source: Source, view: View, cfg: Config) -> Pixels:
    """Call this on every rank. Those that have one cache folder share the decoding."""
    pixels = Pixels(source, view)
    folders = ranks.gather(folder_id(cfg))
    me = RANK if len(folders) > 1 else 0
    team = [rank for rank, folder in enumerate(folders) if folder == folders[me]]
    keys, is_wanted = keys_of(source) if cfg.cache else np.zeros(0, np.int64), bool(cfg.cache and len(source))

    def filled(own_pieces: slice) -> Pixels:
        nonlocal is_wanted
        try:
            return fill(pixels, Pack(view, cfg), keys, own_pieces) if is_wanted else pixels
        except OSError as error:
            if cfg.cache is True:
                raise UserError(
                    f"cannot build the cache: {error}. Choose another --cache-dir, or --cache false."
                ) from None
            log(f"Decoding {source.location} afresh in every epoch, with no cache: {error}")
            is_wanted = False
            return pixels

    if len(folders) > 1:
        ranks.each_alone(partial(filled, slice(team.index(me), None, len(team))))
    return ranks.each_alone(partial(filled, slice(None)))


def fill(pixels: Pixels, pack: Pack, keys: np.ndarray, own_pieces: slice) -> Pixels:
    source, places = pixels.source, pack.places_of(keys)
    is_missing = places[:, 0] == 0
    if pieces := [missing for rows in source.pieces()[own_pieces] if len(missing := rows[is_missing[rows]])]:
        needed = pack.make_room(pixels, np.flatnonzero(is_missing))
        log(f"Caching {is_missing.sum()} decoded images ({needed / 2**20:.0f} MiB) in {pack.file.parent}")

        def add(rows: np.ndarray) -> int:
            piece = Pixels(source.subset(rows), pixels.view)
            pack.add(zip(keys[rows].tolist(), map(piece.or_empty, range(len(rows))), strict=True))
            return len(rows)

        with progress_bar("Caching", sum(map(len, pieces)), unit="img") as bar:
            for count in in_threads(add, pieces, min(CORES, MOST_THREADS), devices.compute_on_one_core):
                bar.update(count)
        places = pack.places_of(keys)
    return Pixels(source, pixels.view, pack, places, pack.mapped())  # a map outlives `cache.py --clear`


class Prefill:
    """Lets an earlier pass over the images, which has decoded them anyway, fill the cache."""

    def __init__(self, source: Source, view: Any, cfg: Config) -> None:
        self.view, self.keys, self.is_missing = view, keys_of(source), np.zeros(len(source), bool)
        with suppress(OSError):  # `cached` will say why
            self.pack = Pack(view, cfg)
            if (is_missing := self.pack.places_of(self.keys)[:, 0] == 0).any():
                needed = self.pack.make_room(Pixels(source, view), np.flatnonzero(is_missing))
                log(f"Caching {is_missing.sum()} decoded images ({needed / 2**20:.0f} MiB) in {self.pack.file.parent}")
                self.is_missing = is_missing

    def add(self, decoded: Iterator[tuple[int, images.Encoded]]) -> None:
        """Takes all of `decoded`, which has rows with their images."""
        with suppress(OSError, errors.UnreadableImage):
            if self.is_missing.any():
                self.pack.add((int(self.keys[row]), self.view(image)) for row, image in decoded if self.is_missing[row])
        deque(decoded, maxlen=0)
