"""Decode once: resized pixels in a memory-mapped file, outside the data folder.

An entry holds exactly what decoding gives, so results are the same with and without it.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL
import torch

from plainfit import errors
from plainfit.data.cache_folder import entry_path, waiting_for_lock
from plainfit.data.image_set import Source
from plainfit.data.shards import Shards
from plainfit.errors import UserError
from plainfit.files import written_aside
from plainfit.imaging import images
from plainfit.job import devices
from plainfit.job.process import MACHINE_CORES, in_threads
from plainfit.logs import log, progress_bar
from plainfit.options.options import Config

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
    view: Callable[[images.Encoded], np.ndarray]
    file: Path | None = None  # all pixels, then a table of (offset, height, width, channels)
    mapped: tuple[np.ndarray, np.ndarray] | None = None
    features: Features | None = None  # in a run where they never change

    @property
    def is_streamed(self) -> bool:
        """Going back in a shard means reading it again."""
        return isinstance(self.source.store, Shards) and self.file is None

    def __getstate__(self) -> dict:
        return vars(self) | {"mapped": None}  # a spawned worker maps the file itself

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            if self.file:
                self.mapped = self.mapped or mapped(self.file, len(self.source))
                offset, height, width, channels = self.mapped[1][row].tolist()
                if height:  # otherwise it was unreadable: try again, which also gives the reason
                    return np.ndarray((height, width, channels), np.uint8, self.mapped[0], offset)
        except (OSError, ValueError, TypeError):
            log(f"The cache entry {self.file} has been cleared or cut, so images are decoded afresh")
            self.file = None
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

    def flattened(self, rows: Iterable[int]) -> tuple[bytes, list[tuple[int, ...]]]:
        parts = []
        for row in rows:
            try:
                parts.append(self[row])
            except errors.UnreadableImage:
                parts.append(np.empty((0, 0, 0), np.uint8))
        return b"".join(part.tobytes() for part in parts), [part.shape for part in parts]


def mapped(file: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    content = np.asarray(np.memmap(file, np.uint8, "r"))  # a writable map would have to fit the memory
    return content, content[-32 * count :].view(np.int64).reshape(count, 4)


def is_whole(file: Path, count: int) -> bool:
    try:
        content, table = mapped(file, count)
    except (FileNotFoundError, ValueError):
        return False
    ends = np.cumsum(table[:, 1:].prod(axis=1))
    return np.array_equal(table[:, 0], [0, *ends[:-1]]) and ends[-1] + table.nbytes == len(content)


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


def cached(source: Source, view: Callable[[images.Encoded], np.ndarray], cfg: Config) -> Pixels:
    pixels = Pixels(source, view)
    if not cfg.cache or not len(source):
        return pixels
    code = decoding_code()
    try:
        file = entry_path(cfg, (source.version(), view, code, PIL.__version__, images.FORMATS), ".pixels")
        with waiting_for_lock(f"{file}.lock"):  # on each machine one rank builds, and the others wait here
            if not is_whole(file, len(source)):
                build(pixels, file, share=FREE_DISK_SHARE if cfg.cache == "auto" else 1)
            return Pixels(source, view, file, mapped(file, len(source)))  # a map outlives `cache.py --clear`
    except OSError as error:
        if cfg.cache is True:
            raise UserError(f"cannot build the cache: {error}. Choose another --cache-dir, or --cache false.") from None
        log(f"Decoding {source.location} afresh in every epoch, with no cache: {error}")
        return pixels


def build(pixels: Pixels, file: Path, share: float) -> None:
    count = len(pixels.source)
    for unfinished in file.parent.glob(f"*{file.name}.part"):  # left by a killed build
        unfinished.unlink()
    sample = range(0, count, count // 8 + 1) if pixels.source.store is None else range(min(count, 8))
    needed, free = len(pixels.flattened(sample)[0]) * count / len(sample), shutil.disk_usage(file.parent).free
    if needed > share * free:
        raise OSError(f"it needs {needed / 2**30:.1f} GiB, over {share:.0%} of the {free / 2**30:.1f} GiB free")
    log(f"Caching {count} decoded images ({needed / 2**20:.0f} MiB) in {file.parent}")
    chunk = int(np.clip(2**22 * count / max(needed, 1), 1, 512))  # about 4 MiB
    chunks = [range(start, min(start + chunk, count)) for start in range(0, count, chunk)]
    decoded: Iterator = map(pixels.flattened, chunks)  # shards are read in order
    if pixels.source.store is None:
        decoded = in_threads(pixels.flattened, chunks, min(MACHINE_CORES, 16), devices.compute_on_one_core)
    shapes = np.zeros((count, 3), np.int64)
    with written_aside(file, is_private=True) as out, progress_bar("Caching", count, unit="img") as bar:
        for rows, (content, chunk_shapes) in zip(chunks, decoded, strict=True):
            out.write(content)
            shapes[rows] = chunk_shapes
            bar.update(len(rows))
            if out.tell() > share * free:
                raise OSError(f"it needs over {share:.0%} of the {free / 2**30:.1f} GiB free")
        sizes = shapes.prod(axis=1)
        out.write(np.column_stack([np.cumsum(sizes) - sizes, shapes]).tobytes())
