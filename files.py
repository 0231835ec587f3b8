"""Write a file whole or not at all, and never over one that the user made."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from errors import UserError
from runtime import log

RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 2)  # seconds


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
