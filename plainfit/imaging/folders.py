"""Find the images below a folder."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from plainfit.errors import UserError, abbreviate
from plainfit.imaging.images import is_image
from plainfit.names import composed

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}
CLUTTER |= {"lost+found"}
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".ndjson")
# The name of an image in a torchvision set (groups: the set, its half) or in a shard (the third group)
STORED_IMAGE = re.compile(r"(torch/\w+)/(train|test)/\d+$|(.+?\.(?:tar|tar\.gz|tgz|parquet))/", re.IGNORECASE)


def sort_key(path: str) -> str:
    """Gives the same order on every system."""
    return composed(path).replace(os.sep, "/")


class UnreadableFolder(UserError, PermissionError):
    """Going on without it would lose a class or a part of one."""


def visible(folder: str) -> list[os.DirEntry]:
    """A folder's entries without hidden ones and clutter, in an order that makes whole paths come out sorted."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    except PermissionError:
        raise UnreadableFolder(
            f"no permission to read the folder {folder}. Allow it (chmod +rx), or move the folder out of the data."
        ) from None
    return sorted(kept, key=lambda entry: sort_key(entry.name + os.sep * is_folder(entry)))


def is_folder(entry: os.DirEntry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # is_dir raises on a link to itself


def is_file_or_broken_link(entry: os.DirEntry) -> bool:
    return (os.path.isfile(entry) or not os.path.exists(entry)) if entry.is_symlink() else entry.is_file()


def identity(folder: str | Path | os.DirEntry) -> str:
    """Not by inode number, which some network drives give as the same for all."""
    return os.path.normcase(os.path.realpath(folder))


def walk(folder: str, passed_over: Counter[str], seen: set[str] | None = None, strict: bool = True) -> Iterator[str]:
    """Image paths in sorted order, following links. Other files are counted by extension in `passed_over`.

    Unless it is `strict`, it passes over the folders that it may not read."""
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
                with suppress(*[] if strict else [UnreadableFolder]):
                    yield from walk(entry.path, passed_over, seen, strict)
        # A broken link is listed, so that it is named as unreadable. A pipe or device would hang the reader.
        elif is_file_or_broken_link(entry) and is_image(entry.path):
            yield entry.path
        else:
            passed_over[kind_of(entry)] += 1


def is_table(path: str) -> bool:
    """By its extension."""
    return path.lower().endswith(TABLE_EXTENSIONS) and not os.path.isdir(path)


def kind_of(entry: os.DirEntry) -> str:
    return os.path.splitext(entry.name)[1].lower() or "without extension"


def passed_over_note(passed_over: Counter[str]) -> str:
    kinds = abbreviate(f"{count} {extension}" for extension, count in passed_over.most_common())
    return f"Passed over {passed_over.total()} files that are not images: {kinds}"


def path_below(places: Iterable[str | None]) -> Callable[[str], str]:
    """Gives the part of a path below the first place that holds it, with forward slashes. A file stands for its
    folder. Patterns see only this part, so that they mean the same wherever the data lies."""
    roots = [os.path.abspath(place if os.path.isdir(place) else os.path.dirname(place)) for place in places if place]
    prefixes = [os.path.join(root, "") for root in roots]

    def below(path: str) -> str:
        path = os.path.abspath(path)
        prefix = next((prefix for prefix in prefixes if path.startswith(prefix)), "")
        return path[len(prefix) :].replace(os.sep, "/")

    return below


def label_match(path: str, pattern: str) -> re.Match | None:
    """In the file's name. A pattern with a slash may also match its path."""
    found = re.search(pattern, os.path.basename(path))
    return found or (re.search(pattern, path.replace(os.sep, "/")) if "/" in pattern else None)


def label_in_name(path: str, pattern: str) -> str:
    found = label_match(path, pattern)
    if not found or not found[1]:
        raise UserError(
            f"--label-pattern '{pattern}' finds no label in the name of {path}. Mend it, or --exclude such files."
        )
    return found[1]
