"""Decode once: resized pixels in a memory-mapped file, outside the data folder.

    python cache.py            # where the cache is, and its size
    python cache.py --clear    # empty it

An entry holds exactly what decoding gives, so results are the same with and without it.
"""

import argparse
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch

import images
import runtime
from config import Config
from errors import UserError, explained
from files import cache_folder, entry_path, waiting_for_lock, written_aside
from shards import Shards
from sources import Source

FREE_DISK_SHARE = 0.25
ENTRY = re.compile(r"\.?[0-9a-f]{40}\.(pixels|json|features)(\.part|\.lock|-journal)?")
DECODING_FILES = ("images.py", "preprocess.py", "extras/intensities.py", "extras/tiffs.py")
PROBED_FILES = 200  # when a file has gone, this many others show whether the whole set is going


@dataclass
class Pixels:
    """A source's images after `view`, from the cache if there is one. An unreadable image raises UnreadableImage."""

    source: Source
    view: Callable[[images.Encoded], np.ndarray]
    file: Path | None = None  # all pixels, then a table of (offset, height, width, channels)
    mapped: tuple[np.ndarray, np.ndarray] | None = None
    features: torch.Tensor | None = None  # of the readable images, in a run where they never change
    feature_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # -1 for an unreadable image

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
            runtime.log(f"The cache entry {self.file} has been cleared or cut, so images are decoded afresh")
            self.file = None
        try:
            return self.view(self.source.read(row))
        except images.UnreadableImage:
            if has_gone(self.source, row):
                refuse_if_many_have_gone(self.source, row)
        return self.view(self.source.read(row))  # raises again, unless the disk was away for only a moment

    def with_features(self, readable: np.ndarray, features: torch.Tensor) -> "Pixels":
        feature_rows = np.full(len(self.source), -1)
        feature_rows[readable] = np.arange(len(readable))
        return replace(self, features=features, feature_rows=feature_rows)

    def why_unreadable(self, row: int) -> str:
        try:
            self[row]
        except images.UnreadableImage as reason:
            return str(reason)
        return "could not be read at the start"

    def flattened(self, rows: Iterable[int]) -> tuple[bytes, list[tuple[int, ...]]]:
        parts = []
        for row in rows:
            try:
                parts.append(self[row])
            except images.UnreadableImage:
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
    """People edit these scripts, so the code that decodes an image is part of an entry's key."""
    files = (Path(__file__).parent / name for name in DECODING_FILES)
    return [file.read_bytes() for file in files if file.exists()]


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
        runtime.log(f"Decoding {source.location} afresh in every epoch, with no cache: {error}")
        return pixels


def in_threads(work: Callable[[Any], Any], items: list) -> Iterator:
    """In order, and only a few ahead. Decoding releases the GIL, and a spawned process would first import torch."""
    threads = min(runtime.MACHINE_CORES, 16)
    with ThreadPoolExecutor(threads, initializer=runtime.compute_on_one_core) as pool:
        pending: deque[Future] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def build(pixels: Pixels, file: Path, share: float) -> None:
    count = len(pixels.source)
    for unfinished in file.parent.glob(f"*{file.name}.part"):  # left by a killed build
        unfinished.unlink()
    sample = range(0, count, count // 8 + 1) if pixels.source.store is None else range(min(count, 8))
    needed, free = len(pixels.flattened(sample)[0]) * count / len(sample), shutil.disk_usage(file.parent).free
    if needed > share * free:
        raise OSError(f"it needs {needed / 2**30:.1f} GiB, over {share:.0%} of the {free / 2**30:.1f} GiB free")
    runtime.log(f"Caching {count} decoded images ({needed / 2**20:.0f} MiB) in {file.parent}")
    chunk = int(np.clip(2**22 * count / max(needed, 1), 1, 512))  # about 4 MiB
    chunks = [range(start, min(start + chunk, count)) for start in range(0, count, chunk)]
    decoded = in_threads(pixels.flattened, chunks) if pixels.source.store is None else map(pixels.flattened, chunks)
    shapes = np.zeros((count, 3), np.int64)
    with written_aside(file) as out, runtime.progress_bar("Caching", count, unit="img") as bar:
        for rows, (content, chunk_shapes) in zip(chunks, decoded, strict=True):
            out.write(content)
            shapes[rows] = chunk_shapes
            bar.update(len(rows))
            if out.tell() > share * free:
                raise OSError(f"it needs over {share:.0%} of the {free / 2**30:.1f} GiB free")
        sizes = shapes.prod(axis=1)
        out.write(np.column_stack([np.cumsum(sizes) - sizes, shapes]).tobytes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clear", action="store_true", help="delete every entry")
    parser.add_argument("--cache-dir", help="as given to train.py")
    args = parser.parse_args(argv)
    folder = cache_folder(args.cache_dir)
    entries = [path for path in folder.glob("*") if ENTRY.fullmatch(path.name)]
    sizes, in_use = {path: path.stat().st_size for path in entries}, []
    for path in entries if args.clear else []:
        try:
            path.unlink()
        except PermissionError:  # Windows deletes no file that a run has open
            in_use.append(sizes.pop(path))
    print(f"{folder}: {sum(sizes.values()) / 2**20:.0f} MiB{' cleared' if args.clear else ''}")
    if in_use:
        print(f"{len(in_use)} files of {sum(in_use) / 2**20:.0f} MiB are in use or protected, and stay")


if __name__ == "__main__":
    with explained():
        main()
