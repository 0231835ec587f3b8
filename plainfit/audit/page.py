"""audit.html: one offline page that shows each finding, and on which the user decides what to do about it."""

import os
from collections import Counter
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plainfit.audit.findings import SPLITS, Findings, summary
from plainfit.pages import decisions
from plainfit.pages.elements import document, macros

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


def page(found: Findings, title: str, folder: Path) -> bytes:
    galleries = galleries_of(found)
    shown = [shown_of(found, gallery) for gallery in galleries]
    rows = sorted({row for groups in shown for group in groups for row in group})  # as shards are read
    pictures = {row: decisions.thumbnail(found.table.read(row), folder) for row in rows}
    suggestions = {suspect.row: suspect.suggested for suspect in found.suspects}

    html = macros()
    sections = [html.section("Summary", html.summary(summary(found)))]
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
