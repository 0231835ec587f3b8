"""WebDataset tar shards, read as streams: files, URLs or `pipe:` commands."""

import glob
import hashlib
import os
import tarfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import runtime
from errors import UserError, optional_import
from images import EXTENSIONS

SHUFFLE_WINDOW = 1000  # samples
OPEN_STREAMS = 8


def is_shards(location: str) -> bool:
    if os.path.isdir(location):
        return bool(expand(location)) and not any(entry.is_dir() for entry in os.scandir(location))
    return location.startswith("pipe:") or location.split("?")[0].lower().endswith((".tar", ".tar.gz", ".tgz"))


def expand(location: str) -> list[str]:
    if os.path.isdir(location):
        return sorted(glob.glob(os.path.join(glob.escape(location), "*.tar")))
    patterns = optional_import("braceexpand", "webdataset").braceexpand(location)
    return [url for pattern in patterns for url in sorted(glob.glob(pattern)) or [pattern]]


def stream(url: str) -> Iterator[tuple[str, bytes, str]]:
    """(name, image, label) for each sample of one shard. A sample without an image gets an empty one."""
    webdataset = optional_import("webdataset", "webdataset")
    try:
        for sample in webdataset.tariterators.tarfile_samples([{"url": url}]):
            name = f"{url}/{sample['__key__']}"
            if "cls" not in sample:
                raise UserError(f"{name} has no label: each sample needs a .cls file with its class name or number")
            image = next((sample[key] for key in sample if "." + key.rsplit(".")[-1] in EXTENSIONS), b"")
            yield name, image, sample["cls"].decode("utf-8-sig").strip()
    except (OSError, ValueError, tarfile.TarError, EOFError) as error:
        raise UserError(f"cannot read the shard {url}: {getattr(error, 'strerror', None) or error.args[0]}") from None


def content_stamp(content: bytes) -> tuple[int, int]:
    return len(content), int.from_bytes(hashlib.sha1(content).digest()[:7], "big")


def index(urls: list[str]) -> dict[str, list]:
    """One pass over all shards, for each sample's name, label, stamp and place."""
    found: dict[str, list] = {"names": [], "labels": [], "stamps": [], "places": []}
    for shard, url in enumerate(runtime.progress_bar("Indexing shards", len(urls), urls)):
        for position, (name, image, label) in enumerate(stream(url)):
            for column, value in zip(
                found.values(), (name, label, content_stamp(image), (shard, position)), strict=True
            ):
                column.append(value)
    return found


@dataclass
class Shards:
    """Looks like a list of encoded images. Any order is read correctly, and `streaming_order` is read quickly."""

    urls: list[str]
    places: np.ndarray  # (shard, position in it) of each sample, in rising order
    sizes: np.ndarray

    def __post_init__(self) -> None:
        self.keys = self.places[:, 0] * 2**32 + self.places[:, 1]
        self.lock, self.pid = threading.Lock(), os.getpid()
        self.streams: OrderedDict[int, tuple[int, Iterator]] = OrderedDict()  # shard to (next position, samples)
        self.passed: OrderedDict[int, bytes] = OrderedDict()  # read on the way to another sample, and wanted soon

    def __reduce__(self) -> tuple:
        return Shards, (self.urls, self.places, self.sizes)

    def subset(self, rows: np.ndarray) -> "Shards":
        return Shards(self.urls, self.places[rows], self.sizes[rows])

    def __getitem__(self, row: int) -> bytes:
        if self.pid != os.getpid():  # a forked worker must not move its parent's file offsets
            self.inherited = self.streams
            self.__post_init__()
        with self.lock:
            image = self.passed.pop(row) if row in self.passed else self.read_up_to(row)
        if len(image) != self.sizes[row]:
            raise UserError(f"{self.urls[self.places[row, 0]]} has changed. Index it again: python cache.py --clear")
        return image

    def read_up_to(self, row: int) -> bytes:
        shard, wanted = self.places[row].tolist()
        position, samples = self.streams.pop(shard, (2**62, iter([])))
        if position > wanted:
            position, samples = 0, stream(self.urls[shard])
        for passing in range(position, wanted):
            image = next(samples, ("", b"", ""))[1]
            other = int(np.searchsorted(self.keys, shard * 2**32 + passing))
            if self.keys[other] == shard * 2**32 + passing:
                self.passed[other] = image
            if len(self.passed) > 2 * SHUFFLE_WINDOW:
                self.passed.popitem(last=False)
        self.streams[shard] = wanted + 1, samples
        if len(self.streams) > OPEN_STREAMS:
            self.streams.popitem(last=False)
        return next(samples, ("", b"", ""))[1]

    def streaming_order(self, generator: np.random.Generator, lanes: int, batch_size: int) -> np.ndarray:
        """Shuffle the shards, cut the sequence into one lane for each worker of each rank, and shuffle each lane
        in windows. Batches then take turns among the lanes. Lanes are equally long, however uneven the shards."""
        sequence = np.argsort(generator.permutation(len(self.urls))[self.places[:, 0]], kind="stable")
        lane_of = np.arange(len(sequence)) // batch_size % lanes
        order = np.empty_like(sequence)
        for lane, rows in enumerate(np.split(sequence, np.cumsum(np.bincount(lane_of))[:-1])):
            windows = np.arange(len(rows)) // SHUFFLE_WINDOW
            order[lane_of == lane] = rows[np.lexsort((generator.random(len(rows)), windows))]
        return order
