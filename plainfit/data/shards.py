"""Shards, which are read as streams: WebDataset's tar files, and Parquet files."""

import glob
import hashlib
import os
import re
import tarfile
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from plainfit.data import parquet, remote
from plainfit.errors import UserError, abbreviate
from plainfit.imaging import folders
from plainfit.imaging.images import EXTENSIONS, is_image
from plainfit.logs import log
from plainfit.privacy import HIDDEN, public_name

SHUFFLE_WINDOW = 1000  # samples
OPEN_STREAMS = 8
PAUSES = (0.5, 5, 20)  # seconds before each new attempt at a remote shard
SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)[^a-z]", re.IGNORECASE)
ENDINGS = (".tar", ".tar.gz", ".tgz", ".parquet")
PHOTO_KINDS = ("rgb", "image", "img", "color", "colour", "input")  # as in 0.rgb.png beside 0.depth.png

Reader = Callable[[str], Iterator[tuple[str, bytes, str]]]  # such as `stream`


def is_shards(location: str) -> bool:
    if os.path.isdir(location):
        entries, urls = folders.visible(location), expand(location)
        if any(map(parquet.is_parquet, urls)) and any(is_image(entry.path) for entry in entries):
            return False  # it only describes those images
        return bool(urls) and [entry.name for entry in entries if entry.is_dir()] in ([], ["data"])
    is_pattern = location.split("?")[0].lower().endswith(ENDINGS)
    return is_pattern or location.startswith("pipe:") or remote.is_in_bucket(location)


def expand(location: str) -> list[str]:
    if location.startswith(HIDDEN):
        raise UserError(f"'{location}' stands for a command or URL that was not stored. Give it again, as in --data.")
    if os.path.isdir(location) or (remote.is_in_bucket(location) and not location.lower().endswith((*ENDINGS, "*"))):
        folder = glob.escape(location) if os.path.isdir(location) else location.rstrip("/")
        patterns = ("*.tar", "*.parquet", "data/*.parquet")  # the last is the hub's layout
        return next(filter(None, (remote.matching(f"{folder}/{pattern}") for pattern in patterns)), [])
    if not remote.is_remote(location) and not os.path.exists(location):
        location = location.replace("\\", "/")  # a backslash before a brace would escape it
    return [url for pattern in remote.without_braces(location) for url in remote.matching(pattern) or [pattern]]


def parts_of(folder: str) -> dict[str, str]:
    """The pattern of each split, if the folder's Parquet files are named as on the hub: train-00000.parquet."""
    is_folder = not folder.lower().endswith((*ENDINGS, "*")) and not folder.startswith("pipe:") and is_shards(folder)
    patterns = {}
    for url in filter(parquet.is_parquet, expand(folder) if is_folder else []):
        name = os.path.basename(url)
        if split := SPLIT_IN_NAME.search(name) or re.match(r"(.+?)[-.]", name):
            start = url[: len(url) - len(name) + split.end()]
            is_whole = name[split.end() :].lower() == "parquet"
            patterns[split[1].lower()] = (
                url if is_whole else f"{start if remote.is_remote(url) else glob.escape(start)}*.parquet"
            )
    return patterns if {"train", "training"} & patterns.keys() else {}


def members(url: str) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file in a shard. It ends in an error unless the whole shard came."""
    with remote.open_stream(url) as file:
        with tarfile.open(fileobj=file, mode="r|*") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                is_meta = re.search(r"(^|/)(\.[^/]*$|__MACOSX/)|^__[^/]*__($|/)", member.name)
                if member.isreg() and not is_meta and (content := archive.extractfile(member)):
                    yield member.name, content.read()
            check_end(archive)
        file.read()  # raises if a command has failed


def check_end(archive: tarfile.TarFile) -> None:
    """tarfile takes any break for the end. A whole archive ends in two empty blocks, padded to a record."""
    content: Any = archive.fileobj
    while rest := content.read(2**16):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("it breaks off, and other data follows")
    size = content.tell()
    padding = size - archive.offset
    if padding < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it ends early")
    record = max(tarfile.RECORDSIZE, size & -size)  # tar's own, or any power of two that divides the size
    if padding >= record + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"its last {padding} bytes are zeros, as a broken download leaves them")


def stem(name: str) -> str:
    return os.path.splitext(name)[0]


def key_of(name: str) -> str:
    """WebDataset's rule: the path up to the first dot of the file's name."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def sample_files(url: str) -> Iterator[dict[str, bytes]]:
    """The images and the label of each sample. Where names hold dots (cat.1.jpg, cat.2.jpg), the label's decides."""
    files: dict[str, bytes] = {}
    label = ""
    for name, content in members(url):
        is_label = name.lower().endswith(".cls")
        if not is_label and os.path.splitext(name)[1].lower() not in EXTENSIONS:
            continue
        is_whole = label and sum(stem(other) == stem(label) for other in files) > 1
        has_own_key = files and key_of(name) != key_of(next(iter(files)))
        if has_own_key or (label and is_label) or (is_whole and not name.startswith(stem(label) + ".")):
            yield files
            files, label = {}, ""
        if name in files:
            raise ValueError(f"it holds {name} twice")
        files[name] = content
        label = name if is_label else label
    if files:
        yield files


class NoLabel(Exception):
    """Holds the name of the sample."""


def tar_samples(url: str) -> Iterator[tuple[str, bytes, str]]:
    try:
        for files in sample_files(url):
            yield labelled(public_name(url), files)
    except NoLabel as sample:
        refuse_unsorted(url, str(sample))
        raise UserError(
            f"{public_name(url)}/{sample} has no label: each sample needs a .cls file with its class name or number"
        ) from None


def refuse_unsorted(url: str, sample: str) -> None:
    """For a sample that lacks its image or its label."""
    places = [number for number, (name, _) in enumerate(members(url)) if name.startswith(f"{sample}.")]
    if places and places[-1] - places[0] >= len(places):
        raise UserError(
            f"{public_name(url)} is not sorted: the files of {sample} lie apart, and a stream needs them together. "
            "Write it again with: tar --sort=name"
        )


def labelled(url: str, files: dict[str, bytes]) -> tuple[str, bytes, str]:
    label_file = next((name for name in files if name.lower().endswith(".cls")), "")
    key = re.sub(r"\.(output|target|label)$", "", stem(label_file))
    images = [name for name in files if name != label_file]
    strays = [stem(name) for name in images if not name.startswith(key + ".")]
    label = files[label_file].decode("utf-8-sig").strip() if label_file else ""
    if strays or not label:
        name = strays[0] if strays else key
        raise NoLabel(name)
    named = [name for name in images if stem(name) == key]
    named = named or [name for name in images if stem(name)[len(key) + 1 :].lower() in PHOTO_KINDS]
    if not named and len(images) > 1:
        raise UserError(
            f"{url}/{key} has several images: {abbreviate(images)}. Name the one to use like its .cls file."
        )
    jpegs = [name for name in named if name.lower().endswith((".jpg", ".jpeg"))]  # 0.png beside 0.jpg is its mask
    return f"{url}/{key}", next((files[name] for name in jpegs or named or images), b""), label


def stream(url: str, columns: parquet.Columns | None = None) -> Iterator[tuple[str, bytes, str]]:
    """(name, image, label) for each sample of one shard. A sample without an image gets an empty one.
    `columns` are those of a Parquet file. A remote shard that breaks off is opened again."""
    done, pauses = 0, list(PAUSES) if remote.is_remote(url) else []
    while True:
        try:
            for sample in islice(
                parquet.samples(url, columns or parquet.Columns()) if parquet.is_parquet(url) else tar_samples(url),
                done,
                None,
            ):
                done += 1
                yield sample
            return
        except (OSError, ValueError, tarfile.TarError, EOFError, zlib.error) as error:
            cause = (getattr(error, "strerror", None) or str(error)).replace(url, public_name(url))
            cause = re.sub(r"\?\S+", "", cause)  # a query may hold a token
            if isinstance(error, FileNotFoundError | PermissionError):
                cause = f"it is not there, or may not be read ({cause})"
            elif pauses and not isinstance(error, ValueError):
                log(f"Opening {public_name(url)} again: {cause}", every_rank=True)
                time.sleep(pauses.pop(0))
                continue
            elif not isinstance(error, ValueError):
                cause = f"it is incomplete ({cause}). Fetch or write it again."
            raise UserError(f"cannot read the shard {public_name(url)}: {cause}") from None


def content_stamp(content: bytes) -> tuple[int, int]:
    return len(content), int.from_bytes(hashlib.sha1(content).digest()[:7], "big")


def index(url: str, reader: Reader | None = None) -> list[tuple[str, str, int, int]]:
    """Each sample's name and label, and its image's size and hash."""
    return [(name, label, *content_stamp(image)) for name, image, label in (reader or stream)(url)]


@dataclass
class Shards:
    """Looks like a list of encoded images. Any order is read correctly, and `streaming_order` is read quickly."""

    urls: list[str]
    places: np.ndarray  # (shard, position in it) of each sample, in rising order
    sizes: np.ndarray
    reader: Reader | None = None  # in place of `stream`

    def __post_init__(self) -> None:
        self.keys = self.places[:, 0] * 2**32 + self.places[:, 1]
        self.parents_streams: list[OrderedDict] = []
        self.start_reading()

    def start_reading(self) -> None:
        self.lock, self.pid = threading.Lock(), os.getpid()
        self.streams: OrderedDict[int, tuple[int, Iterator]] = OrderedDict()  # shard to (next position, samples)
        self.passed: OrderedDict[int, bytes] = OrderedDict()  # read on the way to another sample, and wanted soon

    def __reduce__(self) -> tuple:
        return Shards, (self.urls, self.places, self.sizes, self.reader)

    def subset(self, rows: np.ndarray) -> "Shards":
        return Shards(self.urls, self.places[rows], self.sizes[rows], self.reader)

    def __getitem__(self, row: int) -> bytes:
        if self.pid != os.getpid():
            # A forked worker shares its parent's open files and pipes. Reading them would move the parent's place,
            # and dropping them would close them, which can too. So they are kept aside, and it opens its own.
            self.parents_streams.append(self.streams)
            self.start_reading()
        with self.lock:
            image = self.passed.pop(row) if row in self.passed else self.read_up_to(row)
        if len(image) != self.sizes[row]:
            shard = public_name(self.urls[self.places[row, 0]])
            raise UserError(f"{shard} has changed. Index it again: python cache.py --clear")
        return image

    def read_up_to(self, row: int) -> bytes:
        shard, wanted = self.places[row].tolist()
        position, samples = self.streams.pop(shard, (2**62, iter([])))
        if position > wanted:
            position, samples = 0, (self.reader or stream)(self.urls[shard])
        for passing in range(position, wanted):
            image = next(samples, ("", b"", ""))[1]
            other = int(np.searchsorted(self.keys, shard * 2**32 + passing))
            if self.keys[other] == shard * 2**32 + passing:
                self.passed[other] = image
            if len(self.passed) > 4 * SHUFFLE_WINDOW:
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
