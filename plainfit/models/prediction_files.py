"""What predict.py can write beside its rows: features, heat maps, and folders of images by label."""

import filecmp
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plainfit.errors import UserError
from plainfit.files import (
    checksum,
    record_output,
    save_picture,
    shortened,
    sorting_mark,
    write_atomically,
    writing_output,
)
from plainfit.imaging.folders import is_folder, visible, walk
from plainfit.imaging.images import is_readable
from plainfit.logs import log
from plainfit.names import NO_LABEL, digest, folder_names

Row = dict[str, Any]

HEAT_MAP = ".heat.jpg"
UNFINISHED = ".unfinished"  # lies in the folder while it is filled, so that the same command may go on after a stop
APART = {"unfamiliar": "_unfamiliar", "unsure": "_unsure"}  # a column, and the folder of the rows where it is true


def saving(
    rows: Iterator[Row],
    labels: Sequence[str],
    inputs: Sequence[str],
    features_file: str | None,
    heat_map_folder: str | None,
    sorted_folder: str | None,
) -> Iterator[Row]:
    """Passes the rows on, and writes what is asked for as they go by."""
    if features_file:
        rows = saving_features(rows, Path(features_file))
    if heat_map_folder:
        rows = saving_heat_maps(rows, Path(heat_map_folder), inputs)
    if sorted_folder:
        rows = sorting_into(rows, Path(sorted_folder), labels, inputs)
    return rows


def saving_features(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Takes `features` out of each row. They wait on disk, and become `paths` and `features` of an .npz file."""
    names = []
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for row in rows:
            if (vector := row.pop("features")) is not None:
                names.append(row["path"])
                spool.write(vector.tobytes())
            yield row
        spool.flush()
        features = np.memmap(spool, np.float32, "r").reshape(len(names), -1) if names else np.empty((0, 0), np.float32)
        with writing_output(path) as file:
            np.savez(file, paths=np.array(names, str), features=features)


def saving_heat_maps(rows: Iterator[Row], folder: Path, inputs: Sequence[str]) -> Iterator[Row]:
    """Takes `heat_map` out of each row, and saves it under the image's path below its input folder."""
    tops = [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)) for path in inputs]
    top = Path(os.path.commonpath([path for path in tops if Path(path).anchor == Path(tops[0]).anchor]))
    for row in rows:
        if (pixels := row.pop("heat_map")) is not None:
            image = Path(os.path.abspath(row["path"]))
            elsewhere = Path(re.sub(r"\W", "", image.drive), *image.parts[1:])
            target = folder / (image.relative_to(top) if image.is_relative_to(top) else elsewhere)
            target = target.with_name(shortened(target.name, room=len(HEAT_MAP)) + HEAT_MAP)
            target.parent.mkdir(parents=True, exist_ok=True)
            save_picture(Image.fromarray(pixels), target, folder)
        yield row


def batch_name(inputs: Sequence[str]) -> str:
    return digest(ascii([Path(path).resolve().name for path in inputs]))


def refuse_mixing(paths: Iterable[str], folder: Path, inputs: Sequence[str]) -> None:
    """Someone may have checked the images in the folder, and new guesses among those would pass for checked."""
    earlier = sorted_earlier(folder, inputs)
    is_unfinished = (folder / UNFINISHED).is_file() and (folder / UNFINISHED).read_text() == batch_name(inputs)
    if not earlier or is_unfinished:
        return
    for path in filter(os.path.isfile, paths):
        if not is_among(path, earlier) and is_readable(path):
            raise UserError(
                f"the images in {folder} may have been checked, and new guesses such as {path} would mix with them. "
                "Give each batch its own --sort-into folder."
            )


def sorting_into(rows: Iterator[Row], folder: Path, labels: Sequence[str], inputs: Sequence[str]) -> Iterator[Row]:
    """Someone may have checked what is in the folder already, so those images stay where they are."""
    names, earlier = folder_names(labels), sorted_earlier(folder, inputs)
    placed = left_alone = 0
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / UNFINISHED, batch_name(inputs).encode())
    for row in rows:
        if row["error"] is None and is_among(row["path"], earlier):
            left_alone += 1
        elif row["error"] is None:
            apart = [name for column, name in APART.items() if row.get(column)][:1]
            own = [names[label] for label in (row["labels"] if "labels" in row else [row["label"]])]
            targets = apart or own or [NO_LABEL]
            for name in targets:
                if (folder / name).resolve().parent != folder.resolve():
                    raise UserError(f"{folder / name} is a link to another place. Choose another --sort-into.")
                (folder / name).mkdir(exist_ok=True)
                record_output(sorting_mark(checksum(Path(row["path"])), targets), folder / name)
                copy_into(Path(row["path"]), folder / name)
            placed += 1
        yield row
    (folder / UNFINISHED).unlink(missing_ok=True)
    log(f"Copied {placed} images into {folder}. The originals are where they were.")
    if left_alone:
        log(f"{left_alone} images were in {folder} already, and stay in the folders where they are")


# For each size of file: those that are still unread, and the checksums of the others.
Sizes = dict[int, tuple[list[str], set[str]]]


def sorted_earlier(folder: Path, inputs: Sequence[str]) -> Sizes:
    """The images in the folder's own folders, but for those that this command is given to label."""
    given, earlier = [Path(path).resolve() for path in inputs], Sizes()
    for own in (entry for entry in (visible(str(folder)) if folder.is_dir() else []) if is_folder(entry)):
        if not (own.is_symlink() or any(path.is_relative_to(Path(own).resolve()) for path in given)):
            for path in filter(os.path.isfile, walk(own.path, Counter())):
                earlier.setdefault(os.path.getsize(path), ([], set()))[0].append(path)
    return earlier


def is_among(path: str, earlier: Sizes) -> bool:
    unread, checksums = earlier.get(os.path.getsize(path), ([], set()))
    while unread:
        checksums.add(checksum(Path(unread.pop())))
    return bool(checksums) and checksum(Path(path)) in checksums


def copy_into(image: Path, folder: Path) -> None:
    """Under its own name, unless another file has that. Through a link, an edit would reach the original."""
    other_names = (f"{shortened(image.stem, room=20)}_{digest(f'{image}{number}')}{image.suffix}" for number in count())
    for target in (folder / name for name in chain([image.name], other_names)):
        if not os.path.lexists(target):
            aside = folder / ".copy.part"  # so that a full disk leaves no half of an image
            try:
                shutil.copyfile(image, aside)
                with suppress(OSError):  # a memory card has no permissions
                    aside.chmod(image.stat().st_mode & 0o666 | 0o600)  # a private photo stays private
                aside.rename(target)
            finally:
                aside.unlink(missing_ok=True)
            return
        if target.is_file() and filecmp.cmp(image, target, shallow=False):
            return
