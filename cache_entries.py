"""The cache folder: where an entry lies, and entries that hold the result of a slow pass over the data."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from config import Config
from errors import UserError
from files import written_aside


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plainfit"))


def entry_path(cfg: Config, key: object, suffix: str) -> Path:
    folder = cache_folder(cfg.cache_dir)
    if cfg.cache_dir and folder.resolve().is_relative_to(Path(cfg.data).resolve()):
        raise UserError(f"cache_dir {folder} is inside the data folder. Choose a place outside it.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (hashlib.sha1(ascii(key).encode()).hexdigest() + suffix)


def download_lock(cfg: Config) -> AbstractContextManager:
    """The ranks of a machine take turns, so that one downloads and the others find it there."""
    return FileLock(os.path.join(cfg.data_root, ".lock")) if cfg.data_download else nullcontext()


def remembered(cfg: Config, key: object, compute: Callable[[], Any]) -> Any:
    """Keep the result of a slow pass over the data, as JSON."""
    with suppress(OSError, ValueError):  # without a usable cache folder, the pass is simply made again
        if cfg.cache:
            path = entry_path(cfg, key, ".json")
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with written_aside(path) as file:
                        file.write(json.dumps(compute()).encode())
            return json.loads(path.read_text())
    return compute()
