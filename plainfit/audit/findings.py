"""The findings of audit.py: in words, as JSON, as CSV files, and as the page on which the user decides about them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit.data.image_table import TRAIN, USED, ImageTable
from plainfit.errors import abbreviate
from plainfit.files import write_output
from plainfit.names import JOINER, NO_LABEL
from plainfit.pages import decisions
from plainfit.pages.elements import chart, document, macros
from plainfit.scores.metrics import interval
from plainfit.tables.table_cells import csv_bytes, safe_path, safe_text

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


def more_photos(estimate: dict[str, Any]) -> str:
    quarter, half, whole = (point["top1"] for point in estimate["learning_curve"])
    gaining = abbreviate(estimate["still_gaining"])
    advice = "would probably help" if whole - half >= 1 else "would help little"
    advice += f", {'above all' if whole - half >= 1 else 'except'} of {gaining}" if gaining else ""
    return (
        f"A quarter of the images gives {quarter:.1f}%, half {half:.1f}% and all {whole:.1f}%, so more photos {advice}."
    )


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
        lines.append(more_photos(estimate))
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


# audit.html: one offline page that shows each finding, and on which the user decides what to do about it.


MOST_SHOWN, MOST_OF_GROUP = 120, 5  # findings of one kind, and images of one finding
MOST_TO_DECIDE, MOST_TO_DECIDE_OF_GROUP = 1000, 20  # likewise, where there is a choice to make
NEXT_STEP = "Then train with --amend corrections.csv"


class Gallery(NamedTuple):
    title: str
    note: str
    groups: list[list[int]]
    has_choices: bool = False


def galleries_of(found: Findings) -> list[Gallery]:
    shown_above = {group[0] for group in found.leaking + found.conflicts}
    other_copies = [group for group in found.copies if group[0] not in shown_above]
    by_reason = [[row for row in found.odd if found.odd[row] == why] for why in sorted(set(found.odd.values()))]
    return [
        Gallery("Suspect labels", "The most suspect first.", [[suspect.row] for suspect in found.suspects], True),
        Gallery("Conflicts", "Copies under different labels.", found.conflicts, True),
        Gallery(
            "Odd ones",
            "Blanks, masks and images of something else.",
            [[at] for at in in_turn(by_reason)],
            found.has_labels,
        ),
        Gallery("Leaks", "Copies in training and in another split.", found.leaking),
        Gallery("Groups in two splits", "By --group-column or --group-pattern.", found.straddling),
        Gallery("Other copies", "Under one label, and no leak.", other_copies),
    ]


def in_turn(kinds: list[list[int]]) -> list[int]:
    """One of each kind first, so that the few that are shown make the point."""
    return [row for turn in zip_longest(*kinds) for row in turn if row is not None]


def shown_of(found: Findings, gallery: Gallery) -> list[list[int]]:
    most, most_of_group = (
        (MOST_TO_DECIDE, MOST_TO_DECIDE_OF_GROUP) if gallery.has_choices else (MOST_SHOWN, MOST_OF_GROUP)
    )
    shown = []
    for group in gallery.groups[:most]:
        kinds: dict[tuple, list[int]] = {}
        for row in group:
            kinds.setdefault((found.split(row), found.label(row)), []).append(row)
        shown.append(in_turn(list(kinds.values()))[:most_of_group])
    return shown


def audit_page(found: Findings, title: str, folder: Path) -> bytes:
    galleries = galleries_of(found)
    shown = [shown_of(found, gallery) for gallery in galleries]
    rows = sorted({row for groups in shown for group in groups for row in group})  # as shards are read
    pictures = {row: decisions.thumbnail(found.table.read(row), folder) for row in rows}
    suggestions = {suspect.row: suspect.suggested for suspect in found.suspects}

    html = macros()
    sections = [html.section("Summary", html.summary(summary(found)))]
    if found.estimate:
        images, top1 = ([point[key] for point in found.estimate["learning_curve"]] for key in ("images", "top1"))
        plot = chart("Accuracy, %", "images to learn from", images, {"top-1": top1})
        sections.append(html.section("Would more photos help?", plot, more_photos(found.estimate)))
    has_choices = any(gallery.has_choices and gallery.groups for gallery in galleries)
    if has_choices:
        columns = ["path", "label", "in_split", "escaped"]
        classes, multi_label = found.table.classes, found.table.multi_label
        sections.append(
            decisions.bar("corrections.csv", columns, classes, multi_label, folder / "audit.html", NEXT_STEP)
        )
    for gallery, groups in zip(galleries, shown, strict=True):
        boxes, note = [], gallery.note
        for group, whole in zip(groups, gallery.groups, strict=False):
            figures = (figure(found, at, pictures[at], suggestions.get(at), gallery.has_choices) for at in group)
            more = f"and {len(whole) - len(group):,} more" if len(whole) > len(group) else ""
            boxes.append(html.box("gallery", figures, more))
        if len(gallery.groups) > len(groups):
            note += f" The first {len(groups):,} of {len(gallery.groups):,}; the CSV files have all."
        if boxes:
            sections.append(html.section(gallery.title, html.box("findings", boxes), note))
    if unreadable := [(found.path(row), reason) for row, reason in found.skipped.items()]:
        sections.append(html.section("Unreadable files", html.table(["File", "Problem"], unreadable, "text")))
    return document(title, [*sections, balance_and_sizes(found)], has_choices)


def figure(found: Findings, row: int, thumbnail: str, suggested: str | None, has_choices: bool) -> str:
    path, label = found.table.whole_path(row), found.label(row)
    split = f"{SPLITS[found.split(row)]}: " if len(found.counts) > 1 else ""
    remark = found.odd.get(row) or (f"looks like {suggested}" if suggested else "")
    content = macros().captioned(thumbnail, os.path.basename(path), label if found.has_labels else "", remark, split)
    if not has_choices:
        return macros().figure(path, content)
    return decisions.figure(path, content, label, suggested, found.split(row))


def balance_and_sizes(found: Findings) -> str:
    counts = np.array(list(found.counts.values())).T
    total = len(found.table)
    rows = zip(found.table.classes, counts.tolist(), strict=True)
    classes = sorted(((name, *row, 100 * sum(row) / total) for name, row in rows), key=itemgetter(-1), reverse=True)
    header = [
        "Class",
        *(SPLITS[name].capitalize() if len(found.counts) > 1 else "Images" for name in found.counts),
        "%",
    ]
    commonest = Counter(map(tuple, found.sizes.tolist())).most_common(10)
    sizes = [(f"{width} x {height}", count, 100 * count / len(found.sizes)) for (width, height), count in commonest]
    html = macros()
    balance = html.section("Classes", html.table(header, classes)) if found.has_labels else ""
    shapes = html.section("Commonest sizes", html.table(["Width x height", "Images", "%"], sizes))
    return html.box("columns", [balance, shapes])
