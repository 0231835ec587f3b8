"""The findings of audit.py: in words, as JSON and as CSV files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit.data.image_table import TRAIN, USED, ImageTable
from plainfit.errors import abbreviate
from plainfit.files import write_output
from plainfit.names import JOINER, NO_LABEL
from plainfit.scores.metrics import interval
from plainfit.tables.writing import csv_bytes, safe_path, safe_text

SPLITS = {"train": "training", "val": "validation", "test": "test"}


class Suspect(NamedTuple):
    row: int
    suggested: str
    score: float


@dataclass
class Findings:
    """Images are given by their rows in the table. If a group has training images, they come first."""

    table: ImageTable
    readable: list[int]
    sizes: np.ndarray  # (width, height) of each readable image
    skipped: dict[int, str]
    copies: list[list[int]]
    conflicts: list[list[int]]
    straddling: list[list[int]]  # groups of the user's, such as patients, that are in two splits
    odd: dict[int, str]
    suspects: list[Suspect] = field(default_factory=list)
    estimate: dict[str, Any] | None = None
    features_from: str | None = None
    not_checked: str | None = None
    notes: list[str] = field(default_factory=list)  # on how far the findings can be trusted

    @property
    def has_labels(self) -> bool:
        return self.table.classes != [NO_LABEL]

    @property
    def leaking(self) -> list[list[int]]:
        """Groups of copies, also of edited ones."""
        return [group for group in self.copies if self.split(group[0]) == TRAIN != self.split(group[-1])]

    @property
    def leaks(self) -> list[int]:
        return np.flatnonzero(self.table.leak != "").tolist()

    @property
    def lookalikes(self) -> list[int]:
        return np.flatnonzero(self.table.lookalike != "").tolist()

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """For each part, its images of each class."""
        sizes = {split: self.table.class_sizes(rows) for split in USED if len(rows := self.table.rows(split))}
        return {split: np.array([own[name] for name in self.table.classes], int) for split, own in sizes.items()}

    def split(self, row: int) -> str:
        return self.table.split[row]

    def path(self, row: int) -> str:
        return self.table.path[row]

    def label(self, row: int) -> str:
        return JOINER.join(name for name in self.table.classes if name in self.table.label[row])


def to_leave_out(found: Findings) -> dict[int, str]:
    """Of a leak the training side goes, so that scores stay comparable. A suspect label may well be right."""
    reasons = {row: "has a copy outside training" for row in chain(*found.leaking) if found.split(row) == TRAIN}
    reasons |= dict.fromkeys(chain(*found.conflicts), "has a copy under another label")
    reasons |= found.odd | {row: f"unreadable: {reason}" for row, reason in found.skipped.items()}
    return dict(sorted(reasons.items()))


def as_json(found: Findings) -> dict[str, Any]:
    def paths(rows: Sequence[int]) -> list[str]:
        return [found.path(row) for row in rows]

    return {
        "counts": {
            split: dict(zip(found.table.classes, own.tolist(), strict=True)) for split, own in found.counts.items()
        },
        "sizes": spread_of_sizes(found.sizes),
        "copies": list(map(paths, found.copies)),
        "leaks": paths(found.leaks),
        "lookalikes": paths(found.lookalikes),
        "conflicts": list(map(paths, found.conflicts)),
        "straddling_groups": list(map(paths, found.straddling)),
        "suspect_labels": [
            {"path": found.path(row), "label": found.label(row), "suggested": suggested, "score": score}
            for row, suggested, score in found.suspects
        ],
        "odd_ones": paths(sorted(found.odd)),
        "skipped": paths(sorted(found.skipped)),
        "estimate": found.estimate,
        "features": found.features_from,
        "not_checked": found.not_checked,
        "notes": found.notes,
    }


def spread_of_sizes(sizes: np.ndarray) -> dict[str, list[float]]:
    """The least, the median and the greatest."""
    columns = {"width": sizes[:, 0], "height": sizes[:, 1], "aspect": (sizes[:, 0] / sizes[:, 1]).round(2)}
    return {name: np.quantile(values, [0, 0.5, 1], method="lower").tolist() for name, values in columns.items()}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_set(found: Findings) -> list[str]:
    classes, totals = found.table.classes, np.sum(list(found.counts.values()), axis=0)
    sizes = {name: f"{len(found.table.rows(name)):,}" for name in found.counts}
    splits = ", ".join(f"{size} {SPLITS[name]}" for name, size in sizes.items())
    lines = [f"Images: {splits if len(sizes) > 1 else f'{sizes[TRAIN]}, not yet split'}."]
    if len(totals) and found.has_labels:
        largest, smallest = (f"{classes[at]} ({totals[at]:,})" for at in (totals.argmax(), totals.argmin()))
        balance = f"from {largest} down to {smallest}" if np.ptp(totals) else f"with {totals[0]:,} images each"
        lines.append(f"Classes: {len(totals):,}, {balance}.")
    for name, counts in found.counts.items():
        if absent := [label for label, count in zip(classes, counts, strict=True) if not count]:
            lines.append(f"No {SPLITS[name]} images of: {abbreviate(absent)}.")
    spans = {
        name: f"{least:g}" if least == most else f"{least:g} to {most:g} (median {median:g})"
        for name, (least, median, most) in spread_of_sizes(found.sizes).items()
    }
    return [*lines, f"Sizes: width {spans['width']}, height {spans['height']}, width over height {spans['aspect']}."]


def summary(found: Findings) -> list[str]:
    lines = describe_set(found)

    def add(title: str, any_found: object, text: str) -> None:
        lines.append(f"{title}: {text if any_found else 'none found'}.")

    def shares(rows: list[int]) -> str:
        counts = Counter(map(found.split, rows)).items()
        return " and ".join(f"{count:,} of {len(found.table.rows(name)):,} {SPLITS[name]}" for name, count in counts)

    add("Copies", found.copies, f"{sum(map(len, found.copies)):,} images in {counted(len(found.copies), 'group')}")
    if len(found.counts) > 1:
        add("Leaks", found.leaks, f"{shares(found.leaks)} images are proven to belong with training images")
        add(
            "Look-alikes", found.lookalikes, f"{shares(found.lookalikes)} images may belong with images of another part"
        )
    if len(found.counts) > 1 and any(found.table.subject):
        add("Groups in two splits", found.straddling, f"{len(found.straddling):,}")
    if found.has_labels:
        add("Conflicts", found.conflicts, f"{counted(len(found.conflicts), 'group')} of copies with different labels")
    kinds = "; ".join(f"{count:,} {kind}" for kind, count in Counter(found.odd.values()).most_common())
    add("Odd ones", found.odd, kinds)
    add("Unreadable", found.skipped, f"{len(found.skipped):,} ({abbreviate(map(found.path, found.skipped), 3)})")
    if estimate := found.estimate:
        add(
            "Suspect labels",
            found.suspects,
            f"{len(found.suspects):,}, ranked. Further down, most are only hard images",
        )
        low, high = interval(estimate["top1"], estimate["count"])
        lines.append(
            f"Accuracy to expect: {estimate['top1']:.1f}% (95% interval {low:.1f} to {high:.1f}), balanced "
            f"{estimate['balanced_accuracy']:.1f}%; always guessing the commonest class gives "
            f"{estimate['baseline_top1']:.1f}%. This is cross-validated on frozen features of {found.features_from}, "
            "with copies counted once; fine-tuning usually does better."
        )
        if len(by_split := estimate["top1_by_split"]) > 1:
            scores = ", ".join(f"{SPLITS[name]} {top1:.1f}%" for name, top1 in by_split.items())
            lines.append(f"By split, without leaks: {scores}. A wide gap means that the splits differ in kind.")
    lines += [f"Note: {note}" for note in found.notes]
    return lines + ([f"Not checked: {found.not_checked}"] if found.not_checked else [])


def write_tables(folder: Path, found: Findings) -> None:
    def cells(row: int) -> list[str]:
        return [safe_path(found.table.whole_path(row)), found.split(row), safe_text(found.label(row))]

    leaks, conflicts = set(found.leaks), set(chain(*found.conflicts))
    tables: dict[str, list[list]] = {
        "exclude.csv": [["path", "in_split", "label", "reason"]],
        "copies.csv": [["path", "in_split", "label", "group", "leak", "conflict"]],
        "suspect_labels.csv": [["path", "in_split", "label", "suggested", "score"]],
        "straddling_groups.csv": [["path", "in_split", "label", "group"]],
    }
    tables["exclude.csv"] += [[*cells(row), safe_text(reason)] for row, reason in to_leave_out(found).items()]
    for number, group in enumerate(found.copies, 1):
        tables["copies.csv"] += [[*cells(at), number, int(at in leaks), int(at in conflicts)] for at in group]
    for row, suggested, score in found.suspects:
        tables["suspect_labels.csv"].append([*cells(row), safe_text(suggested), f"{score:.6f}"])
    for number, group in enumerate(found.straddling, 1):
        tables["straddling_groups.csv"] += [[*cells(row), number] for row in group]
    for name, rows in tables.items():
        write_output(folder / name, csv_bytes(rows))
