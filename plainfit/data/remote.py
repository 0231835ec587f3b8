"""Open a file wherever it lies: on a disk, behind a URL, in a bucket, or as the output of a `pipe:` command."""

import base64
import glob
import io
import os
import queue
import re
import string
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, Any

import fsspec

from plainfit.errors import UserError
from plainfit.privacy import public_name

REMOTE = re.compile(r"[a-zA-Z][\w+.-]+:")  # one letter is a Windows drive
RANGE = re.compile(r"(\d+)\.\.(\d+)(?:\.\.0*([1-9]\d*))?|([a-zA-Z])\.\.([a-zA-Z])")
MOST_FILES = 10**6
BLOCK_BYTES, STALL_SECONDS = 2**20, 120
PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def is_remote(location: str) -> bool:
    return bool(REMOTE.match(location)) and not os.path.exists(location)


def is_in_bucket(location: str) -> bool:
    """A place that fsspec lists and opens."""
    return is_remote(location) and "://" in location and not location.startswith(("pipe:", "http://", "https://"))


@contextmanager
def bucket(url: str) -> Iterator[tuple[Any, str]]:
    """(the file system, the path in it). Whatever its client raises becomes an OSError."""
    try:
        yield fsspec.core.url_to_fs(url)
    except ImportError:
        package = PACKAGES.get(scheme := url.partition(":")[0], f"fsspec[{scheme}]")
        raise UserError(f"{scheme}:// needs an optional package. Install it: pip install {package}") from None
    except (OSError, UserError):
        raise
    except Exception as error:
        raise OSError(f"{public_name(url)}: {type(error).__name__}: {error}") from None


def without_braces(pattern: str) -> list[str]:
    """As a shell expands {000..012} and {a,b}."""
    depth, marks = 0, []  # of the outermost braces: where they open, and their commas
    for mark in re.finditer(r"\\.|\$\{[^}]*\}|[{,}]", pattern):
        depth += mark[0] == "{"
        marks += [mark.start()] if depth == 1 and mark[0] in "{,}" else []
        if mark[0] == "}" and depth and not (depth := depth - 1):
            choices = [pattern[start + 1 : end] for start, end in pairwise(marks)]
            if len(choices) > 1 or (choices := range_in(choices[0])):
                endings = without_braces(pattern[mark.end() :])
                middles = [name for choice in choices for name in without_braces(choice)]
                if len(middles) * len(endings) > MOST_FILES:
                    raise UserError(f"the braces name over {MOST_FILES:,} files, which is the limit")
                return [pattern[: marks[0]] + middle + ending for middle in middles for ending in endings]
            marks = []
    return [pattern]


def range_in(text: str) -> list[str]:
    if not (found := RANGE.fullmatch(text)):
        return []
    first, last = map(int, found.group(1, 2)) if found[1] else map(ord, found.group(4, 5))
    direction = 1 if first <= last else -1
    numbers = range(first, last + direction, direction * int(found[3] or 1))[: MOST_FILES + 1]
    is_padded = found[1] and any(len(digits) > 1 and digits[0] == "0" for digits in found.group(1, 2))
    width = max(map(len, found.group(1, 2))) if is_padded else 0
    return [str(number).zfill(width) if found[1] else chr(number) for number in numbers]


def matching(pattern: str) -> list[str]:
    """The files that a pattern with * stands for."""
    if not is_in_bucket(pattern):
        return sorted(glob.glob(pattern))
    if "*" not in pattern:
        return []
    with bucket(pattern) as (system, path):
        return [f"{pattern.partition(':')[0]}://{found}" for found in sorted(system.glob(path))]


def version_of(url: str) -> object:
    """Changes when the file does, where that can be told without reading it."""
    if os.path.exists(url):
        return os.path.abspath(url), os.path.getsize(url), os.path.getmtime(url)
    if is_in_bucket(url):
        with suppress(FileNotFoundError), bucket(url) as (system, path):
            about = system.info(path)
            return [about.get(key) for key in ("size", "ETag", "etag", "blob_id", "mtime")]
    return None


def blocks_of(url: str, commands: list[subprocess.Popen]) -> Iterator[bytes]:
    if url.startswith("pipe:"):
        with subprocess.Popen(url.removeprefix("pipe:"), shell=True, stdout=subprocess.PIPE, bufsize=0) as command:
            commands.append(command)
            assert command.stdout is not None
            while block := command.stdout.read(BLOCK_BYTES):
                yield block
        if command.returncode:
            raise OSError(f"its command failed with status {command.returncode}")
    elif is_in_bucket(url):
        with bucket(url) as (system, path), system.open(path, "rb", cache_type="none") as file:
            while block := file.read(4 * BLOCK_BYTES):
                yield block
    else:
        try:
            with urllib.request.urlopen(request_for(url), timeout=STALL_SECONDS) as response:
                while block := response.read(BLOCK_BYTES):
                    yield block
                if getattr(response, "length", 0):
                    raise OSError(f"its last {response.length} bytes have not come")
        except urllib.error.HTTPError as error:
            kind = FileNotFoundError if error.code in (401, 403, 404) else OSError
            raise kind(f"the server answered {error.code}") from None


def request_for(url: str) -> urllib.request.Request:
    """urllib does not take a user and a password from the URL."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(urllib.parse.quote(parts._replace(netloc=host).geturl(), string.punctuation))
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


class Download(io.RawIOBase):
    """Reads ahead in a thread, so that a source which has stalled can be given up."""

    def __init__(self, url: str) -> None:
        self.blocks: queue.Queue[bytes | Exception] = queue.Queue(maxsize=1)
        self.rest, self.has_ended, self.is_unwanted = memoryview(b""), False, threading.Event()
        self.commands, self.pid = list[subprocess.Popen](), os.getpid()
        source = blocks_of(url, self.commands)
        threading.Thread(target=self.fetch, args=(source, self.blocks, self.is_unwanted), daemon=True).start()

    @staticmethod
    def fetch(source: Iterator[bytes], blocks: queue.Queue, is_unwanted: threading.Event) -> None:
        def hand_over(item: bytes | Exception) -> bool:
            while not is_unwanted.is_set():
                with suppress(queue.Full):
                    blocks.put(item, timeout=0.2)
                    return True
            return False

        try:
            if all(map(hand_over, source)):
                hand_over(b"")
        except Exception as error:
            hand_over(error if isinstance(error, OSError | UserError) else OSError(str(error)))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (self.rest or self.has_ended):
            try:
                block = self.blocks.get(timeout=STALL_SECONDS)
            except queue.Empty:
                raise TimeoutError(f"nothing has come for {STALL_SECONDS} s") from None
            if isinstance(block, Exception):
                raise block
            self.rest, self.has_ended = memoryview(block), not block
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count

    def close(self) -> None:
        if self.pid == os.getpid():  # and not a forked worker's copy
            self.is_unwanted.set()
            for command in self.commands:
                command.terminate()
        super().close()


def open_stream(url: str) -> IO[bytes]:
    """To be read from start to end."""
    return io.BufferedReader(Download(url), BLOCK_BYTES // 16) if is_remote(url) else open(url, "rb")
