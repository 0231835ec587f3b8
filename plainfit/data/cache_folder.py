"""The folder that holds the cache: where it is, how its entries are named, and who may write them."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plainfit.errors import UserError
from plainfit.files import written_aside
from plainfit.logs import log
from plainfit.options.options import Config

OWNER_ONLY = 0o700  # the images may be private, and their decoded pixels outlive them
LOCK_NOTE_SECONDS, LOCK_IDLE_SECONDS = 10, 600
ENTRY = re.compile(
    r"\.?[0-9a-f]{40}\.(pixels|index|piece|thumbnails|json|features|csv|id)((\.\w{32})?\.part|\.lock|-journal)?"
)


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plainfit"))


def entry_path(cfg: Config, key: object, suffix: str) -> Path:
    folder = cache_folder(cfg.cache_dir)
    if cfg.cache_dir and folder.resolve().is_relative_to(Path(cfg.data).resolve()):
        raise UserError(f"cache_dir {folder} is inside the data folder. Choose a place outside it.")
    folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    if not cfg.cache_dir:  # an earlier release left it open; a folder that the user names may have other uses
        folder.chmod(OWNER_ONLY)
    return folder / (hashlib.sha1(ascii(key).encode()).hexdigest() + suffix)


@contextmanager
def waiting_for_lock(file: str | Path) -> Iterator[None]:
    """Waits for as long as someone is writing in the lock's folder. Some cluster disks keep a dead machine's lock."""
    lock, began = FileLock(file), time.time()
    for attempt in count():
        with suppress(Timeout):
            lock.acquire(LOCK_NOTE_SECONDS)
            break
        if attempt == 0:
            log(f"Waiting for another process, which holds {file}", every_rank=True)
        with suppress(FileNotFoundError):  # a file that has just been renamed is work too
            changes = [path.stat().st_mtime for path in Path(file).parent.rglob("*") if not path.match("*.lock")]
            if time.time() - max([began, *changes]) > LOCK_IDLE_SECONDS:
                raise TimeoutError(f"{file} is locked, but nothing is being written. If its holder has died, delete it")
    try:
        yield
    finally:
        lock.release()


def download_lock(cfg: Config) -> AbstractContextManager:
    """The ranks of a machine take turns, so that one downloads and the others find it there."""
    return waiting_for_lock(os.path.join(cfg.data_root, ".lock")) if cfg.data_download else nullcontext()


def remembered(cfg: Config, key: object, compute: Callable[[], Any]) -> Any:
    """Keep the result of a slow pass over the data, as JSON."""
    with suppress(OSError):  # without a usable cache folder, the pass is simply made again
        if cfg.cache:
            path = entry_path(cfg, key, ".json")
            with waiting_for_lock(f"{path}.lock"):
                with suppress(FileNotFoundError, ValueError):  # a damaged entry is built again
                    return json.loads(path.read_bytes())
                with written_aside(path, is_private=True) as file:
                    file.write(text := json.dumps(compute()).encode())
                return json.loads(text)
    return compute()
