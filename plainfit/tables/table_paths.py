"""Find the files that a table's cells stand for: whole paths, the ends of paths, or ids without an extension."""

import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from urllib.parse import unquote

from plainfit.errors import UserError, abbreviate
from plainfit.imaging.folders import walk
from plainfit.names import composed, folded

NO_FILE = (0, 0)
SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)", re.IGNORECASE)
PLAIN_ENDING = re.compile(r"(ing|id|idation)?[\W_]*(images?|imgs?|photos|data|set|jpe?g|png|tiff?|\d*)", re.IGNORECASE)


def file_stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return NO_FILE
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else NO_FILE


def find_images(
    table: str,
    cells: list[str],
    image_dir: str | None,
    excluded: Callable[[str], bool] | None = None,
) -> tuple[list[str], list[tuple[int, int]], str]:
    """(each row's path, its size and time, the folder that holds them all)."""
    folder = os.path.normpath(image_dir or os.path.dirname(table))
    prefix = os.path.join(folder, "")
    paths = [os.path.normpath(cell if os.path.isabs(cell) else prefix + cell) for cell in cells]
    stamps = [file_stamp(path) for path in paths]

    def lost_rows() -> list[int]:
        return [row for row, stamp in enumerate(stamps) if stamp is NO_FILE]

    def look_up(rows: list[int], spelling: Callable[[str], str], taken: set[str]) -> None:
        endings = [os.path.normpath(cells[row]) for row in rows]
        if all(re.fullmatch(r"\d+\.0", ending) for ending in endings):  # ids that pandas took for floats
            endings = [ending.removesuffix(".0") for ending in endings]
        for row, ending, matches in zip(rows, endings, files_ending_in(endings, folder, table, spelling), strict=True):
            if stamps[row] is not NO_FILE:
                continue
            matches = [path for path in matches if os.path.normpath(path) not in taken] if taken else matches
            if len(matches) > 1:
                matches = narrowed(matches, ending, excluded)
            if len(matches) > 1:
                raise UserError(
                    f"{table}: '{cells[row]}' fits {len(matches)} files, and could be {abbreviate(matches, 3)}. "
                    "Name the right folder with --image-dir, --exclude the others, or give whole paths."
                )
            if matches:
                paths[row], stamps[row] = os.path.normpath(matches[0]), file_stamp(matches[0])

    def try_from(place: str, skipped_parts: int = 0) -> None:
        for row in lost_rows():
            path = as_on_disk(os.path.normpath(os.path.join(place, cells[row].split("/", skipped_parts)[-1])), names_in)
            if (stamp := file_stamp(path)) is not NO_FILE:
                paths[row], stamps[row] = path, stamp

    names_in = cache(spellings_in)
    try_from(folder)
    if len(lost_rows()) >= len(paths) / 2:
        if image_dir:
            try_from(image_dir, parts_above(image_dir, [cells[row] for row in lost_rows()]))
            try_from(os.path.dirname(table))
        try_from(os.curdir)  # as predict.py writes them, or `find photos > elsewhere/list.txt`
        for place in (folder, os.curdir):  # whole paths of a project that has been moved since
            if len(lost_rows()) == len(paths) and (skipped := parts_above(place, cells)):
                try_from(place, skipped)

    # A table that gives whole paths means them: another file of the same name is no stand-in for a missing one.
    lost = lost_rows()
    if lost and len(lost) >= len(paths) / 2 and os.path.isdir(folder):
        look_up(lost, folded, taken=set())
        if lost_rows():
            look_up(lost, without_additions, taken=set(paths))
        if uploads := [row for row in lost_rows() if "/data/upload/" in cells[row]]:
            look_up(uploads, as_uploaded, taken=set(paths))
    missing = [paths[row] for row in lost_rows()]
    if len(missing) > len(paths) / 2:
        example = next(walk(folder, Counter(), strict=False), None) if os.path.isdir(folder) else None
        raise UserError(
            f"{table}: {len(missing)} of {len(paths)} images are not there ({abbreviate(missing, 2)}). "
            + (f"The files are named like {example}. " if example else "")
            + "Name their folder with --image-dir, or their column with --path-column."
        )
    found = [path for path, stamp in zip(paths, stamps, strict=True) if stamp is not NO_FILE]
    common = os.path.commonprefix(found)  # noqa: RUF071 (commonpath is ten times as slow)
    return paths, stamps, os.path.dirname(common) or folder


def parts_above(image_dir: str, cells: list[str]) -> int:
    """For absolute paths of images that have moved to `image_dir`: how many of their first parts it replaces."""
    sample = [cell for cell in cells[:: len(cells) // 100 + 1] if re.match(r"([A-Za-z]:)?/", cell)]
    found = Counter(
        skipped
        for cell in sample
        for skipped in range(1, cell.count("/") + 1)
        if os.path.isfile(os.path.join(image_dir, cell.split("/", skipped)[-1]))
    )
    return max(sorted(found), key=found.__getitem__, default=0)


def as_on_disk(path: str, names_in: Callable[[str], dict[str, list[str]]]) -> str:
    """With each part of the path in the disk's own letter case and accents, where only one spelling is there."""
    folder, name = os.path.split(path)
    if not name or os.path.lexists(path):
        return path
    folder = as_on_disk(folder, names_in)
    spellings = names_in(folder).get(folded(name), [])
    return os.path.join(folder, spellings[0] if len(spellings) == 1 else name)


def spellings_in(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in os.listdir(folder or os.curdir):
            found[folded(name)].append(name)
    return found


def as_uploaded(path: str) -> str:
    """Label Studio also turns an upload's spaces into underscores, and drops its brackets and the like."""
    folder, name = os.path.split(without_additions(path))
    return os.path.join(folder, re.sub(r"[^-\w.]", "", composed(name).strip().replace(" ", "_")))


def without_additions(path: str) -> str:
    """Without the zeros in front of an id, which a spreadsheet drops, and what Label Studio puts before a name."""
    path = folded(path).replace(os.sep, "/")
    if served := re.search(r"/data/(upload/\d+/|local-files/\?d=)(.+)", path):
        path = unquote(served[2])
    folder, slash, name = path.rpartition("/")
    return (folder + slash + re.sub(r"^([0-9a-f]{8}-)?(0+(?=\d))?", "", name)).replace("/", os.sep)


def files_ending_in(
    endings: list[str], folder: str, table: str, spelling: Callable[[str], str] = folded
) -> Iterator[list[str]]:
    """Kaggle's tables give a bare name or id, and keep the images in some folder beside the table."""
    keys = [spelling(ending) for ending in endings]
    depths = {key.count(os.sep) + 1 for key in keys}
    matches: dict[str, list[str]] = {key: [] for key in keys}
    start = len(os.path.join(folder, ""))

    def top_folder(path: str) -> str:
        return path[start : max(start, path.find(os.sep, start))]

    top_folders = set()
    for path in walk(folder, Counter(), strict=False):
        parts = spelling(path).split(os.sep)
        for depth in depths:
            name = os.sep.join(parts[-depth:])
            for key in (name, name.rpartition(".")[0]) if "." in parts[-1] else (name,):
                if key in matches:
                    matches[key].append(path)
                    top_folders.add(top_folder(path))
    meant = folders_meant(table, top_folders)
    if meant == top_folders:
        return (matches[key] for key in keys)
    return ([path for path in matches[key] if top_folder(path) in meant] for key in keys)


def folders_meant(table: str, folders: set[str]) -> set[str]:
    """train.csv means train/7.jpg or train_images/7.jpg and never test/7.jpg, not even when the first is missing.
    It gives no such right to train_masks/ over images/."""
    name = os.path.splitext(os.path.basename(table))[0].lower()
    if not any(folder.lower().startswith(name) for folder in folders) and (word := SPLIT_WORD.search(name)):
        name = word[0]
    own = {folder for folder in folders if folder.lower().startswith(name)}
    if any(PLAIN_ENDING.fullmatch(folder[len(name) :]) for folder in own):
        return own
    return own | {folder for folder in folders if not own or not SPLIT_WORD.search(folder)}


def narrowed(matches: list[str], ending: str, excluded: Callable[[str], bool] | None) -> list[str]:
    tail = os.sep + ending
    exact = [path for path in matches if path.endswith(tail) or os.path.splitext(path)[0].endswith(tail)]
    kept = [path for path in exact or matches if not (excluded and excluded(path))]
    return kept or matches[:1]  # a row whose files are all excluded is left out with them
