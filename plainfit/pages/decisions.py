"""The page on which a person decides on labels, image by image. The audit and predict.py --review both fill it."""

import hashlib
import heapq
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from plainfit import errors
from plainfit.files import write_output
from plainfit.imaging import images
from plainfit.job.process import CORES, in_chunks
from plainfit.logs import log
from plainfit.names import JOINER, LEAVE_OUT, LISTING_HEADER, MISSING
from plainfit.pages import elements
from plainfit.pages.elements import document, macros
from plainfit.privacy import without_home
from plainfit.tables.table_cells import needs_escape

PICTURE_SIDE = 144


def bar(file: str, columns: list[str], classes: Sequence[str], multi_label: bool, page: Path, next_step: str) -> str:
    """The browser keeps choices under a key of the path of the `page`, so they outlast making it again."""
    key = f"plainfit-{hashlib.sha1(json.dumps([os.path.abspath(page), multi_label]).encode()).hexdigest()}"
    return macros().choices(key, file, columns, classes, multi_label, next_step)


def figure(path: str, content: str, label: str, suggested: str | None, split: str = "") -> str:
    """`content` is the image's thumbnail and caption, and the choices go below it."""
    offers = [("k", "Keep", label)]
    if suggested is not None:
        offers.append(("s", suggested or "No label", suggested))
    offers.append(("x", "Leave out", LEAVE_OUT))
    cell = quote(without_home(path), errors="surrogateescape") if needs_escape(path) else path
    return macros().decision(path, cell, needs_escape(path), split, content, offers)


def thumbnail(encoded: images.Encoded, page_folder: Path) -> str:
    """That of a file opens it."""
    try:
        image = images.decode(encoded, PICTURE_SIDE)
    except errors.UnreadableImage:  # it has gone since it was checked
        return ""
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture = elements.picture(np.asarray(image))
    link = link_to(encoded, page_folder) if isinstance(encoded, str) else None
    return macros().link(link, picture) if link else picture


def link_to(file: str, page_folder: Path) -> str | None:
    """A page never names the home folder. So a file there gets a relative link, or none from a page outside it."""
    file, folder = os.path.abspath(file), os.path.abspath(page_folder)
    if without_home(file) == file:
        return Path(file).as_uri()
    if without_home(folder) == folder:
        return None
    return "./" + quote(Path(os.path.relpath(file, folder)).as_posix(), errors="surrogateescape")


# predict.py --review: the page of decisions, filled with a model's guesses.


MOST_SHOWN = 2000  # images
NEXT_STEP = "A confirms the rest of a class. Only what you decide or confirm is saved, for train.py --data or --amend."


class Guess(NamedTuple):
    doubt: float
    path: str
    label: str  # with several labels an image, all of them, joined
    second: str | None
    remark: str


def guess_of(row: dict[str, Any], chances: np.ndarray, names: Sequence[str], thresholds: list[float] | None) -> Guess:
    path = os.path.abspath(row["path"])
    if thresholds is None:
        others = (names[label] for label in np.argsort(-chances) if names[label] != row["label"])
        return Guess(1 - row["probability"], path, row["label"], next(others, None), f"{row['probability']:.0%} sure")
    # The second guess turns the closest call the other way.
    is_said = chances >= np.array(thresholds, np.float32)
    margins = np.abs(chances - thresholds) / np.maximum(np.where(is_said, 1 - np.array(thresholds), thresholds), 1e-6)
    closest = int(margins.argmin())
    turned = is_said ^ (np.arange(len(names)) == closest)
    label, second = (JOINER.join(names[label] for label in np.flatnonzero(said).tolist()) for said in (is_said, turned))
    return Guess(1 - float(margins[closest]), path, label, second, f"{names[closest]}: {chances[closest]:.0%}")


def saving_review(
    rows: Iterator[dict], file: Path, names: Sequence[str], thresholds: list[float] | None
) -> Iterator[dict]:
    """Takes `chances` out of each row as it goes by, and writes the page at the end."""
    macros()  # a missing package shows before the work
    least_sure: list[Guess] = []
    total = 0
    for row in rows:
        if (chances := row.pop("chances")) is not None:
            keep = heapq.heappush if len(least_sure) < MOST_SHOWN else heapq.heappushpop
            keep(least_sure, guess_of(row, chances, names, thresholds))
            total += 1
        yield row
    write_output(file, review_page_of(sorted(least_sure, reverse=True), total, names, thresholds is not None, file))
    shown = f"the {len(least_sure):,} least sure of {total:,}" if total > len(least_sure) else total
    log(f"Wrote {file}. Open it to check {shown} guesses, and to save labels.csv.")


def review_page_of(guesses: list[Guess], total: int, names: Sequence[str], multi_label: bool, file: Path) -> bytes:
    html = macros()
    thumbnails = in_chunks(lambda guess: thumbnail(guess.path, file.parent), guesses, CORES)
    figures = defaultdict(list)
    for guess, picture in zip(guesses, thumbnails, strict=True):
        content = html.captioned(picture, os.path.basename(guess.path), guess.label or "No label", guess.remark)
        figures[guess.label].append(figure(guess.path, content, guess.label, guess.second))

    # A third column makes the reader take every cell as it stands.
    has_odd_cells = any(needs_escape(guess.path) for guess in guesses) or any(map(MISSING.fullmatch, names))
    columns = LISTING_HEADER if multi_label or has_odd_cells else LISTING_HEADER[:2]
    about = f"{total:,} images, by the model's guess. In each class, the least sure come first."
    only = f"Only the {len(guesses):,} least sure are shown." if total > len(guesses) else ""
    sections = [html.paragraph(about, only), bar("labels.csv", columns, names, multi_label, file, NEXT_STEP)]
    for label in sorted(figures):
        name = label or "No label"
        sections.append(html.section(f"{name} ({len(figures[label]):,})", html.guessed_class(name, figures[label])))
    return document("Review of the guesses", sections, has_choices=True)
