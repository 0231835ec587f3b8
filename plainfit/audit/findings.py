"""The findings of audit.py: in words, as JSON and as CSV files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Place
from plainfit.errors import some
from plainfit.files import write_output
from plainfit.names import NO_LABEL
from plainfit.scores import label_kinds
from plainfit.scores.metrics import interval
from plainfit.tables.writing import csv_bytes, safe_path, safe_text

SPLITS = {"train": "training", "val": "validation", "test": "test"}


class Suspect(NamedTuple):
    place: Place
    suggested: str
    score: float


def is_training(place: Place) -> bool:
    part, _ = place
    return part == 0


@dataclass
class Findings:
    """Groups are in rising order, and part 0 is for training: if a group has training images, they come first."""

    parts: dict[str, Source]
    readable: list[Place]
    sizes: np.ndarray  # (width, height) of each readable image
    skipped: dict[Place, str]
    copies: list[list[Place]]
    conflicts: list[list[Place]]
    straddling: list[list[Place]]  # groups of the user's, such as patients, that are in two splits
    odd: dict[Place, str]
    suspects: list[Suspect] = field(default_factory=list)
    estimate: dict[str, Any] | None = None
    features_from: str | None = None
    not_checked: str | None = None
    notes: list[str] = field(default_factory=list)  # on how far the findings can be trusted

    @property
    def has_labels(self) -> bool:
        return self.parts["train"].classes != [NO_LABEL]

    @property
    def leaking(self) -> list[list[Place]]:
        return [group for group in self.copies if is_training(group[0]) and not is_training(group[-1])]

    @property
    def leaks(self) -> list[Place]:
        return sorted(place for group in self.leaking for place in group if not is_training(place))

    def split(self, place: Place) -> str:
        return list(self.parts)[place[0]]

    def source(self, place: Place) -> Source:
        return self.parts[self.split(place)]

    def path(self, place: Place) -> str:
        return self.source(place).names[place[1]]

    def whole_path(self, place: Place) -> str:
        return self.source(place).whole_path(place[1])

    def label(self, place: Place) -> str:
        return label_kinds.as_text(self.source(place).labels[place[1]], self.source(place).classes)


def to_leave_out(found: Findings) -> dict[Place, str]:
    """Of a leak the training side goes, so that scores stay comparable. A suspect label may well be right."""
    reasons = {place: "has a copy outside training" for group in found.leaking for place in group if is_training(place)}
    reasons |= dict.fromkeys(chain(*found.conflicts), "has a copy under another label")
    reasons |= found.odd | {place: f"unreadable: {reason}" for place, reason in found.skipped.items()}
    return dict(sorted(reasons.items()))


def as_json(found: Findings) -> dict[str, Any]:
    def paths(places: Sequence[Place]) -> list[str]:
        return [found.path(place) for place in places]

    return {
        "counts": {
            name: dict(zip(part.classes, part.counts().tolist(), strict=True)) for name, part in found.parts.items()
        },
        "sizes": spread_of_sizes(found.sizes),
        "copies": list(map(paths, found.copies)),
        "leaks": paths(found.leaks),
        "conflicts": list(map(paths, found.conflicts)),
        "straddling_groups": list(map(paths, found.straddling)),
        "suspect_labels": [
            {"path": found.path(place), "label": found.label(place), "suggested": suggested, "score": score}
            for place, suggested, score in found.suspects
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
    train = found.parts["train"]
    totals = np.sum([part.counts() for part in found.parts.values()], axis=0)
    splits = ", ".join(f"{len(part):,} {SPLITS[name]}" for name, part in found.parts.items())
    lines = [f"Images: {splits if len(found.parts) > 1 else f'{len(train):,}, not yet split'}."]
    if len(totals) and found.has_labels:
        largest, smallest = (f"{train.classes[at]} ({totals[at]:,})" for at in (totals.argmax(), totals.argmin()))
        balance = f"from {largest} down to {smallest}" if np.ptp(totals) else f"with {totals[0]:,} images each"
        lines.append(f"Classes: {len(totals):,}, {balance}.")
    for name, part in found.parts.items():
        if absent := [label for label, count in zip(part.classes, part.counts(), strict=True) if not count]:
            lines.append(f"No {SPLITS[name]} images of: {some(absent)}.")
    spans = {
        name: f"{least:g}" if least == most else f"{least:g} to {most:g} (median {median:g})"
        for name, (least, median, most) in spread_of_sizes(found.sizes).items()
    }
    return [*lines, f"Sizes: width {spans['width']}, height {spans['height']}, width over height {spans['aspect']}."]


def summary(found: Findings) -> list[str]:
    lines = describe_set(found)

    def add(title: str, any_found: object, text: str) -> None:
        lines.append(f"{title}: {text if any_found else 'none found'}.")

    add("Copies", found.copies, f"{sum(map(len, found.copies)):,} images in {counted(len(found.copies), 'group')}")
    if len(found.parts) > 1:
        leaked = Counter(map(found.split, found.leaks))
        shares = " and ".join(
            f"{count:,} of {len(found.parts[name]):,} {SPLITS[name]}" for name, count in leaked.items()
        )
        add("Leaks", leaked, f"{shares} images have a copy in training, so a score on them is too high")
    if len(found.parts) > 1 and found.parts["train"].groups is not None:
        add("Groups in two splits", found.straddling, f"{len(found.straddling):,}")
    if found.has_labels:
        add("Conflicts", found.conflicts, f"{counted(len(found.conflicts), 'group')} of copies with different labels")
    kinds = "; ".join(f"{count:,} {kind}" for kind, count in Counter(found.odd.values()).most_common())
    add("Odd ones", found.odd, kinds)
    add("Unreadable", found.skipped, f"{len(found.skipped):,} ({some(map(found.path, found.skipped), 3)})")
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
            shares = ", ".join(f"{SPLITS[name]} {top1:.1f}%" for name, top1 in by_split.items())
            lines.append(f"By split, without leaks: {shares}. A wide gap means that the splits differ in kind.")
    lines += [f"Note: {note}" for note in found.notes]
    return lines + ([f"Not checked: {found.not_checked}"] if found.not_checked else [])


def write_tables(folder: Path, found: Findings) -> None:
    def cells(place: Place) -> list[str]:
        return [safe_path(found.whole_path(place)), found.split(place), safe_text(found.label(place))]

    leaks, conflicts = set(found.leaks), set(chain(*found.conflicts))
    tables: dict[str, list[list]] = {
        "exclude.csv": [["path", "in_split", "label", "reason"]],
        "copies.csv": [["path", "in_split", "label", "group", "leak", "conflict"]],
        "suspect_labels.csv": [["path", "in_split", "label", "suggested", "score"]],
        "straddling_groups.csv": [["path", "in_split", "label", "group"]],
    }
    tables["exclude.csv"] += [[*cells(place), safe_text(reason)] for place, reason in to_leave_out(found).items()]
    for number, group in enumerate(found.copies, 1):
        tables["copies.csv"] += [[*cells(at), number, int(at in leaks), int(at in conflicts)] for at in group]
    for place, suggested, score in found.suspects:
        tables["suspect_labels.csv"].append([*cells(place), safe_text(suggested), f"{score:.6f}"])
    for number, group in enumerate(found.straddling, 1):
        tables["straddling_groups.csv"] += [[*cells(place), number] for place in group]
    for name, rows in tables.items():
        write_output(folder / name, csv_bytes(rows))
