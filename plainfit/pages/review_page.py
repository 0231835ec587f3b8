"""predict.py --review: the page of decisions, filled with a model's guesses."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit.files import write_output
from plainfit.job import CORES
from plainfit.logs import log
from plainfit.names import JOINER, LISTING_HEADER, MISSING
from plainfit.pages import decisions
from plainfit.pages.elements import document, macros
from plainfit.tables.writing import needs_escape
from plainfit.threads import in_chunks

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


def saving(rows: Iterator[dict], file: Path, names: Sequence[str], thresholds: list[float] | None) -> Iterator[dict]:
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
    write_output(file, page(sorted(least_sure, reverse=True), total, names, thresholds is not None, file))
    shown = f"the {len(least_sure):,} least sure of {total:,}" if total > len(least_sure) else total
    log(f"Wrote {file}. Open it to check {shown} guesses, and to save labels.csv.")


def page(guesses: list[Guess], total: int, names: Sequence[str], multi_label: bool, file: Path) -> bytes:
    html = macros()
    thumbnails = in_chunks(lambda guess: decisions.thumbnail(guess.path, file.parent), guesses, CORES)
    figures = defaultdict(list)
    for guess, thumbnail in zip(guesses, thumbnails, strict=True):
        content = html.captioned(thumbnail, os.path.basename(guess.path), guess.label or "No label", guess.remark)
        figures[guess.label].append(decisions.figure(guess.path, content, guess.label, guess.second))

    # A third column makes the reader take every cell as it stands.
    has_odd_cells = any(needs_escape(guess.path) for guess in guesses) or any(map(MISSING.fullmatch, names))
    columns = LISTING_HEADER if multi_label or has_odd_cells else LISTING_HEADER[:2]
    about = f"{total:,} images, by the model's guess. In each class, the least sure come first."
    only = f"Only the {len(guesses):,} least sure are shown." if total > len(guesses) else ""
    sections = [html.paragraph(about, only), decisions.bar("labels.csv", columns, names, multi_label, file, NEXT_STEP)]
    for label in sorted(figures):
        name = label or "No label"
        sections.append(html.section(f"{name} ({len(figures[label]):,})", html.guessed_class(name, figures[label])))
    return document("Review of the guesses", sections, has_choices=True)
