"""Write a file whole or not at all, and never over one that the user made."""

import hashlib
import io
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock
from PIL import ExifTags, Image

from config import Config
from errors import UserError
from runtime import log

RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 2)  # seconds
SIGNATURE = "plainfit"  # in the picture's EXIF data, so that only our own pictures are ever replaced


def replace(source: Path, target: Path) -> None:
    """Windows refuses a rename for as long as another program, such as a virus scanner, has either file open."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def aside_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


@contextmanager
def written_aside(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write aside, sync, rename: whenever the process dies, the old file or the new one is there, whole."""
    aside = aside_of(path)
    try:
        with aside.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            replace(path, keep_old_as)
        replace(aside, path)
    finally:
        with suppress(OSError):
            aside.unlink()
    with suppress(OSError):  # makes the rename survive a power cut, where folders can be synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, content: bytes | memoryview, keep_old_as: Path | None = None) -> None:
    try:
        with written_aside(path, keep_old_as) as file:
            file.write(content)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Earlier files are intact; mend this and run the same command."
        ) from None


def keep_as_backup(path: Path) -> None:
    """Call this before replacing a file that we did not write. It becomes NAME.bak, or NAME.2.bak and so on."""
    names = (f"{path}.{number}.bak" if number > 1 else f"{path}.bak" for number in count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    shutil.copy2(path, backup)
    log(f"{path} was not written by plainfit, or has been edited. It is kept as {backup}")


def is_output(path: Path, own_start: bytes) -> bool:
    """Whether the file begins like our own output, for which `own_start` is a regular expression."""
    with path.open("rb") as file:
        return bool(re.match(own_start, file.read(4096)))


def protect(path: Path, own_start: bytes) -> None:
    """Keep the file at `path`, unless it is empty or our own output."""
    if path.is_file() and path.stat().st_size and not is_output(path, own_start):
        keep_as_backup(path)


def remove_output(path: Path, own_start: bytes) -> None:
    if path.is_file() and is_output(path, own_start):
        path.unlink()


def write_output(path: Path, content: bytes, own_start: bytes) -> None:
    protect(path, own_start)
    write_atomically(path, content)


def save_picture(picture: Image.Image, path: Path) -> None:
    is_ours = not path.exists()
    with suppress(OSError), Image.open(path) as old:
        is_ours = old.getexif().get(ExifTags.Base.Software) == SIGNATURE
    if not is_ours:
        keep_as_backup(path)
    content, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    picture.save(content, Image.registered_extensions()[path.suffix.lower()], exif=exif, quality=90)
    write_atomically(path, content.getvalue())


class Writer:
    """Does writing jobs one at a time, in order: at once, or within `in_background` on a thread."""

    def __init__(self) -> None:
        self.thread: ThreadPoolExecutor | None = None
        self.latest: Future | None = None

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """However this ends, the jobs end first."""
        try:
            with ThreadPoolExecutor(1) as self.thread:
                yield
        finally:
            self.thread = None
            self.wait()

    def submit(self, job: Callable[[], None]) -> None:
        """The job must use nothing that the caller goes on changing."""
        if self.thread is None:
            return job()
        before = self.latest

        def in_turn() -> None:
            if before:
                before.result()  # after a failure nothing more is written, and the last job carries the error
            job()

        self.latest = self.thread.submit(in_turn)

    @property
    def has_failed(self) -> bool:
        return self.latest is not None and self.latest.done() and self.latest.exception() is not None

    def wait(self) -> None:
        """Raises the error of a job that failed."""
        latest, self.latest = self.latest, None
        if latest:
            latest.result()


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
