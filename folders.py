"""Find the images below a folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from errors import some
from images import is_image

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}


def visible(folder: str) -> list[os.DirEntry]:
    """A folder's entries without hidden ones and clutter, in an order that makes whole paths come out sorted."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    return sorted(kept, key=lambda entry: entry.name + os.sep * is_folder(entry))


def is_folder(entry: os.DirEntry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # is_dir raises on a link to itself


def identity(folder: str | Path | os.DirEntry) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def walk(folder: str, passed_over: Counter[str], seen: set[tuple[int, int]] | None = None) -> Iterator[str]:
    """Image paths in sorted order, following links. Other files are counted by extension in `passed_over`."""
    if seen is None:  # a link to any folder above is a loop too, and would pull in other classes and splits
        above = {
            identity(parent) for path in (os.path.abspath, os.path.realpath) for parent in Path(path(folder)).parents
        }
        if identity(folder) in above:
            return
        seen = above | {identity(folder)}
    for entry in visible(folder):
        if is_folder(entry):
            if identity(entry) not in seen:
                seen.add(identity(entry))
                yield from walk(entry.path, passed_over, seen)
        # A broken link is listed, so that it is named as unreadable. A pipe or device would hang the reader.
        elif (os.path.isfile(entry) or not os.path.exists(entry)) and is_image(entry.path):
            yield entry.path
        else:
            passed_over[kind_of(entry)] += 1


def kind_of(entry: os.DirEntry) -> str:
    return os.path.splitext(entry.name)[1].lower() or "without extension"


def passed_over_note(passed_over: Counter[str]) -> str:
    kinds = some(f"{count} {extension}" for extension, count in passed_over.most_common())
    return f"Passed over {passed_over.total()} files that are not images: {kinds}"
