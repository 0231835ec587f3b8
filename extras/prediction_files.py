"""What predict.py can write beside its rows: features, heat maps, and folders of images by label."""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from errors import UserError
from files import protect, save_picture, written_aside
from label_kinds import NO_LABEL
from runtime import log

Row = dict[str, Any]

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
        rows = sorting_into(rows, Path(sorted_folder), labels)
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
        protect(path, own_start=rb"(?s)PK.{28}paths\.npy")
        with written_aside(path) as file:
            np.savez(file, paths=np.array(names, str), features=features)


def saving_heat_maps(rows: Iterator[Row], folder: Path, inputs: Sequence[str]) -> Iterator[Row]:
    """Takes `heat_map` out of each row, and saves it under the image's path below its input folder."""
    tops = [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)) for path in inputs]
    top = Path(os.path.commonpath(tops))
    for row in rows:
        if (pixels := row.pop("heat_map")) is not None:
            image = Path(os.path.abspath(row["path"]))
            target = folder / f"{image.relative_to(top if image.is_relative_to(top) else image.anchor)}.heat.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            save_picture(Image.fromarray(pixels), target)
        yield row


def folder_names(labels: Sequence[str]) -> dict[str, str]:
    """A name of its own for each label, on any file system, that cannot lead to another place."""
    plain = {label: re.sub(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$', "_", label)[:60] or "_" for label in labels}
    taken = Counter(name.casefold() for name in [*plain.values(), *APART.values(), NO_LABEL])
    return {label: name if taken[name.casefold()] == 1 else f"{name}_{digest(label)}" for label, name in plain.items()}


def digest(text: str) -> str:
    return hashlib.sha1(os.fsencode(text)).hexdigest()[:8]


def sorting_into(rows: Iterator[Row], folder: Path, labels: Sequence[str]) -> Iterator[Row]:
    names, placed = folder_names(labels), 0
    for row in rows:
        if row["error"] is None:
            apart = [name for column, name in APART.items() if row.get(column)][:1]
            own = [names[label] for label in (row["labels"] if "labels" in row else [row["label"]])]
            for name in apart or own or [NO_LABEL]:
                if (folder / name).resolve().parent != folder.resolve():
                    raise UserError(f"{folder / name} is a link to another place. Choose another --sort-into.")
                link_or_copy(Path(row["path"]), folder / name)
            placed += 1
        yield row
    log(f"Sorted {placed} images into {folder}. The originals are where they were.")


def link_or_copy(image: Path, folder: Path) -> None:
    """Under its own name, unless another file has that."""
    folder.mkdir(parents=True, exist_ok=True)
    other_names = (f"{image.stem}_{digest(f'{image}{number}')}{image.suffix}" for number in count())
    for target in (folder / name for name in chain([image.name], other_names)):
        if not os.path.lexists(target):
            with suppress(OSError):
                return os.link(image.resolve(), target)
            with image.open("rb") as original, target.open("xb") as copy:  # on another disk, or one without links
                return shutil.copyfileobj(original, copy)
        if target.is_file() and filecmp.cmp(image, target, shallow=False):
            return
