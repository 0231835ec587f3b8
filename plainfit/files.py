"""Write a file whole or not at all, and never over one that the user made."""

import hashlib
import io
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from plainfit.errors import UserError
from plainfit.logs import log
from plainfit.names import digest

RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 2)  # seconds
DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}  # as Google Drive is mounted
LONGEST_NAME = 255  # bytes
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


def shortened(name: str, room: int = 0) -> str:
    """A file's name, with `room` for that many more bytes. One that is too long keeps its start, and gets a hash."""
    if len(os.fsencode(name)) + room <= LONGEST_NAME:
        return name
    return os.fsencode(name)[: LONGEST_NAME - room - 9].decode(errors="ignore") + "_" + digest(name)


def aside_of(path: Path) -> Path:
    return path.with_name(f".{shortened(path.name, room=6)}.part")


@contextmanager
def written_aside(
    path: Path, before_renaming: Callable[[Path], object] = lambda _: None, is_private: bool = False
) -> Iterator[BinaryIO]:
    """Write aside, sync, rename: whenever the process dies, the old file or the new one is there, whole."""
    aside, mode = aside_of(path), 0o600 if is_private else 0o666
    with suppress(OSError):
        mode &= path.stat().st_mode | 0o600  # a private file stays private
    aside.unlink(missing_ok=True)  # if another command is writing it, that one then finds its file gone

    def is_still_ours() -> bool:
        return aside.exists() and os.path.samestat(own, aside.stat())

    file = open(aside, "wb", opener=partial(os.open, mode=mode))  # noqa: SIM115
    own = aside.stat()
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not is_still_ours():
            raise UserError(f"another command has begun to write {path}. Give each a file of its own.")
        before_renaming(aside)
        replace_without_waste(aside, path)
    finally:
        with suppress(OSError):
            if is_still_ours():
                aside.unlink()
    with suppress(OSError):  # makes the rename survive a power cut, where folders can be synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Earlier files are intact; mend this and run the same command."
        ) from None


def write_atomically(path: Path, content: bytes | memoryview, keep_old_as: Path | None = None) -> None:
    def keep_old(_aside: Path) -> None:
        if keep_old_as and path.exists():
            replace_without_waste(path, keep_old_as)

    with explaining_failure(path), written_aside(path, keep_old) as file:
        file.write(content)


def keep_as_backup(path: Path) -> None:
    """Renames a file that we did not write to NAME.bak, or NAME.2.bak and so on. Unlike a copy, that cannot be cut."""
    stem = path.with_name(shortened(path.name, room=10))
    names = (f"{stem}.{number}.bak" if number > 1 else f"{stem}.bak" for number in count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    replace(path, Path(backup))
    log(f"{path} has been edited, was given to this command, or is not known as an output. It is kept as {backup}")


def checksum(content: bytes | Path) -> str:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        hashed = hashlib.sha1()
        while block := stream.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


@dataclass
class Record:
    """What has been read of a folder's RECORD. That file only grows, so its earlier part is not read again."""

    checksums: set[str] = field(default_factory=set)
    last_bytes: bytes = b""
    length: int = 0


RECORDS: dict[Path, Record] = {}


def checksums_in(folder: Path) -> set[str]:
    path = folder.absolute() / RECORD
    record = RECORDS.setdefault(path, Record())
    with path.open("rb") if path.is_file() else io.BytesIO() as file:
        file.seek(record.length - len(record.last_bytes))
        if file.read(len(record.last_bytes)) != record.last_bytes:  # it has been deleted or replaced
            record = RECORDS[path] = Record()
            file.seek(0)
        if added := file.read():
            record.checksums.update(added.decode(errors="replace").split())
            record.last_bytes, record.length = added[-100:], file.tell()
    return record.checksums


def is_output(content: bytes | Path, folder: Path) -> bool:
    """Whether we wrote this in the folder or below it, and nobody has edited it."""
    known = checksums_in(folder)
    return bool(known) and checksum(content) in known


def record_output(content: bytes | Path, folder: Path) -> None:
    with suppress(PermissionError), (folder / RECORD).open("a") as record:  # then the file is merely kept next time
        record.write("\n" + checksum(content))  # on a line of its own, even after one that a full disk has cut


def sorting_mark(content: str, class_folders: Iterable[str]) -> bytes:
    """Recorded in each folder that predict.py sorts an image into, so that it travels with a copy of the folder."""
    return os.fsencode("/".join([*sorted(class_folders), content]))


def lie_as_sorted(images: Sequence[Path]) -> list[bool]:
    """For each, whether its copies are still in just those class folders that predict.py has put them into."""
    if not any(map(checksums_in, {image.parent for image in images})):
        return [False] * len(images)
    contents = [checksum(image) if os.access(image, os.R_OK) else "" for image in images]
    folders_of = defaultdict(set)
    for image, content in zip(images, contents, strict=True):
        folders_of[content].add(image.parent.name)
    marks = (sorting_mark(content, folders_of[content]) for content in contents)
    return [is_output(mark, image.parent) for image, mark in zip(images, marks, strict=True)]


def forget_outputs(inputs: Iterable[Path], folder: Path) -> None:
    """An earlier output that a command is given to read has become the user's, and is kept like any such file."""
    given = {checksum(path) for path in inputs if path.parent == folder.resolve() and is_output(path, folder)}
    if given:
        write_atomically(folder / RECORD, "\n".join(checksums_in(folder) - given).encode())
        RECORDS.clear()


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
    with explaining_failure(path), writing_output(path, folder) as file:
        file.write(content)


def writing_output(path: Path, folder: Path | None = None) -> AbstractContextManager[BinaryIO]:
    """As `write_output`, bit by bit. What lies at `path` is looked at last, since the user may save there meanwhile."""

    def record_and_protect(aside: Path) -> None:
        record_output(aside, folder or path.parent)
        protect(path, folder)

    return written_aside(path, record_and_protect)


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
