"""Write a file whole or not at all, and never over one that the user made."""

import hashlib
import io
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from plainfit.errors import UserError
from plainfit.logs import log

RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 2)  # seconds
DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}  # as Google Drive is mounted
RECORD = ".plainfit"  # in each folder that we write to: a checksum for each output, which tells it from a user's file


def replace(source: Path, target: Path) -> None:
    """Windows refuses a rename for as long as another program, such as a virus scanner, has either file open."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def set_aside_on_drive(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def replace_without_waste(source: Path, target: Path) -> None:
    """Google Drive keeps a replaced file in its bin, where it counts against the quota. So there the old file is
    emptied first, once the new one is in its place."""
    if not (DRIVE_FOLDERS.intersection(target.resolve().parts) and target.exists()):
        return replace(source, target)
    old = set_aside_on_drive(target)
    replace(target, old)
    replace(source, target)
    os.truncate(old, 0)
    old.unlink()


def aside_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


@contextmanager
def written_aside(path: Path, keep_old_as: Path | None = None, is_private: bool = False) -> Iterator[BinaryIO]:
    """Write aside, sync, rename: whenever the process dies, the old file or the new one is there, whole."""
    aside = aside_of(path)
    try:
        with open(aside, "wb", opener=partial(os.open, mode=0o600 if is_private else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            replace_without_waste(path, keep_old_as)
        replace_without_waste(aside, path)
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
    log(f"{path} has been edited, was given to this command, or is not known as an output. It is kept as {backup}")


def checksum(content: bytes | Path) -> str:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        digest = hashlib.sha1()
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@cache
def checksums_in(record: Path) -> set[str]:
    return set(record.read_text(errors="replace").split()) if record.is_file() else set()


def is_output(content: bytes | Path, folder: Path) -> bool:
    """Whether we wrote this in the folder or below it, and nobody has edited it."""
    record, found = folder.absolute() / RECORD, checksum(content)
    if found not in checksums_in(record):
        checksums_in.cache_clear()  # it may have been written since
    return found in checksums_in(record)


def record_output(content: bytes | Path, folder: Path) -> None:
    with suppress(OSError), (folder / RECORD).open("a") as record:  # without it, the file is merely kept next time
        record.write(checksum(content) + "\n")


def disown(inputs: Iterable[Path], folder: Path) -> None:
    """An earlier output that a command is given to read has become the user's, and is kept like any such file."""
    given = {checksum(path) for path in inputs if path.parent == folder.resolve() and is_output(path, folder)}
    if given:
        checksums_in.cache_clear()
        write_atomically(folder / RECORD, "\n".join([*checksums_in(folder / RECORD) - given, ""]).encode())
        checksums_in.cache_clear()


def protect(path: Path, folder: Path | None = None) -> None:
    """Keep the file at `path`, unless it is empty or our own output."""
    if path.is_file() and path.stat().st_size and not is_output(path, folder or path.parent):
        keep_as_backup(path)


def remove_output(path: Path) -> None:
    protect(path)
    path.unlink(missing_ok=True)


def write_output(path: Path, content: bytes, folder: Path | None = None) -> None:
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return
    protect(path, folder)
    record_output(content, folder or path.parent)
    write_atomically(path, content)


@contextmanager
def replacing_output(path: Path) -> Iterator[None]:
    """As `write_output`, around code that writes the file bit by bit."""
    protect(path)
    try:
        yield
    finally:
        if path.is_file():
            record_output(path, path.parent)


def save_picture(picture: Image.Image, path: Path, folder: Path | None = None) -> None:
    content = io.BytesIO()
    picture.save(content, Image.registered_extensions()[path.suffix.lower()], quality=90)
    write_output(path, content.getvalue(), folder)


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
