"""audit.html: one offline page that shows each finding, and on which the user decides what to do about it."""

import hashlib
import json
import os
from collections import Counter
from html import escape
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

import images
import report
from duplicates import Place
from extras.audit_report import SPLITS, Findings, summary
from label_kinds import LEAVE_OUT
from tables import needs_escape

MOST_SHOWN, MOST_OF_GROUP = 120, 5  # findings of one kind, and images of one finding
MOST_TO_DECIDE, MOST_TO_DECIDE_OF_GROUP = 1000, 20  # likewise, where there is a choice to make
PICTURE_SIDE = 144
OWN_PAGE = rb"(?s)<!doctype html>.*<title>Audit of "
CSS = """
.summary li { margin: 3px 0; overflow-wrap: anywhere; }
.findings { display: flex; flex-wrap: wrap; gap: 10px; }
.findings .gallery { display: flex; flex-wrap: wrap; gap: 6px; padding: 6px; border: 1px solid var(--rule);
  border-radius: 8px; }
.findings figure { width: 144px; scroll-margin: 110px; }
.findings figure:focus { outline: 2px solid var(--blue); outline-offset: 3px; }
.findings .out img { opacity: .3; }
.findings .decided .wrong { color: var(--soft); }
.findings button, .findings input { width: 100%; margin-top: 3px; font: inherit; overflow-wrap: anywhere; }
button { padding: 2px 8px; border: 1px solid var(--rule); border-radius: 5px; background: var(--page); color: inherit;
  cursor: pointer; }
button[aria-pressed=true], .choices button { background: var(--blue); color: var(--card); }
.choices { position: sticky; top: 0; z-index: 1; display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: baseline;
  padding: 10px 16px; }
.choices button { font: inherit; }
"""
HOW_TO = (
    "Click, or Tab to an image and press K (keep), S (the suggestion), X (leave out) or C (type a class); "
    "the arrows move on. Then train with --amend corrections.csv"
)


class Gallery(NamedTuple):
    title: str
    note: str
    groups: list[list[Place]]
    has_choices: bool = False


def galleries_of(found: Findings) -> list[Gallery]:
    shown_above = {group[0] for group in found.leaking + found.conflicts}
    other_copies = [group for group in found.copies if group[0] not in shown_above]
    by_reason = [[place for place in found.odd if found.odd[place] == why] for why in sorted(set(found.odd.values()))]
    return [
        Gallery("Suspect labels", "The most suspect first.", [[suspect.place] for suspect in found.suspects], True),
        Gallery("Conflicts", "Copies under different labels.", found.conflicts, True),
        Gallery("Odd ones", "Blanks, masks and images of something else.", [[at] for at in in_turn(by_reason)], True),
        Gallery("Leaks", "Copies in training and in another split.", found.leaking),
        Gallery("Groups in two splits", "By --group-column or --group-pattern.", found.straddling),
        Gallery("Other copies", "Under one label, and no leak.", other_copies),
    ]


def in_turn(kinds: list[list[Place]]) -> list[Place]:
    """One of each kind first, so that the few that are shown make the point."""
    return [place for turn in zip_longest(*kinds) for place in turn if place]


def shown_of(found: Findings, gallery: Gallery) -> list[list[Place]]:
    most, most_of_group = (
        (MOST_TO_DECIDE, MOST_TO_DECIDE_OF_GROUP) if gallery.has_choices else (MOST_SHOWN, MOST_OF_GROUP)
    )
    shown = []
    for group in gallery.groups[:most]:
        kinds: dict[tuple, list[Place]] = {}
        for place in group:
            kinds.setdefault((found.split(place), found.label(place)), []).append(place)
        shown.append(in_turn(list(kinds.values()))[:most_of_group])
    return shown


def page(found: Findings, title: str) -> bytes:
    galleries = galleries_of(found)
    shown = [shown_of(found, gallery) for gallery in galleries]
    places = sorted({place for groups in shown for group in groups for place in group})  # as shards are read
    pictures = {place: picture(found, place) for place in places}
    suggestions = {suspect.place: suspect.suggested for suspect in found.suspects}

    lines = "".join(f"<li>{escape(line)}</li>" for line in summary(found))
    sections = [report.section("Summary", f'<ul class="summary">{lines}</ul>')]
    has_choices = any(gallery.has_choices and gallery.groups for gallery in galleries)
    if has_choices:
        sections.append(bar_of_choices(found, places))
    for gallery, groups in zip(galleries, shown, strict=True):
        boxes, note = [], gallery.note
        for group, whole in zip(groups, gallery.groups, strict=False):
            figures = (figure(found, at, pictures[at], suggestions.get(at), gallery.has_choices) for at in group)
            more = f"<small>and {len(whole) - len(group):,} more</small>" if len(whole) > len(group) else ""
            boxes.append(f'<div class="gallery">{"".join(figures)}{more}</div>')
        if len(gallery.groups) > len(groups):
            note += f" The first {len(groups):,} of {len(gallery.groups):,}; the CSV files have all."
        if boxes:
            sections.append(report.section(gallery.title, f'<div class="findings">{"".join(boxes)}</div>', note))
    if unreadable := [(found.path(place), reason) for place, reason in found.skipped.items()]:
        sections.append(report.section("Unreadable files", report.table(["File", "Problem"], unreadable, "text")))
    script = Path(__file__).with_suffix(".js").read_text() if has_choices else ""
    return report.document(title, "".join(sections) + balance_and_sizes(found), CSS, script)


def bar_of_choices(found: Findings, places: list[Place]) -> str:
    """The browser keeps choices under a key of these findings, so another audit starts with none."""
    about = json.dumps([(found.whole_path(place), found.label(place)) for place in places])
    key = f"plainfit-{hashlib.sha1(about.encode()).hexdigest()}"
    classes = "".join(f'<option value="{escape(name)}">' for name in found.parts["train"].classes)
    return (
        f'<section class="choices" data-key="{key}"><button>Save corrections.csv</button><output></output>'
        f'<small>{HOW_TO}</small><datalist id="classes">{classes}</datalist></section>'
    )


def figure(found: Findings, place: Place, thumbnail: str, suggested: str | None, has_choices: bool) -> str:
    path, label = found.whole_path(place), found.label(place)
    split = f"{SPLITS[found.split(place)]}: " if len(found.parts) > 1 else ""
    remark = found.odd.get(place) or (f"looks like {suggested}" if suggested else "")
    caption = (
        f'<figcaption><span>{split}<b>{escape(label)}</b></span><span class="wrong">{escape(remark)}</span>'
        f"<small>{escape(os.path.basename(path))}</small></figcaption>"
    )
    if not has_choices:
        return f'<figure title="{escape(path)}">{thumbnail}{caption}</figure>'
    offers = [
        ("k", "Keep", label),
        *([("s", suggested, suggested)] if suggested else []),
        ("x", "Leave out", LEAVE_OUT),
    ]
    buttons = "".join(
        f'<button tabindex="-1" data-key="{key}" value="{escape(value)}">{escape(text)}</button>'
        for key, text, value in offers
    )
    box = '<input tabindex="-1" list="classes" placeholder="Another class" aria-label="Another class">'
    is_escaped = needs_escape(path)
    cell = quote(path, errors="surrogateescape") if is_escaped else path
    mark = "yes" if is_escaped else ""
    data = f'data-path="{escape(cell)}" data-split="{found.split(place)}" data-escaped="{mark}"'
    return f'<figure tabindex="0" title="{escape(path)}" {data}>{thumbnail}{caption}{buttons}{box}</figure>'


def picture(found: Findings, place: Place) -> str:
    """A thumbnail that opens its file."""
    source, (_, row) = found.source(place), place
    try:
        image = images.decode(source.read(row), PICTURE_SIDE)
    except images.UnreadableImage:  # it has gone since it was checked
        return ""
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    thumbnail = report.picture(np.asarray(image))
    if source.store is not None:
        return thumbnail
    return f'<a tabindex="-1" target="_blank" href="{escape(Path(found.whole_path(place)).as_uri())}">{thumbnail}</a>'


def balance_and_sizes(found: Findings) -> str:
    counts = np.array([part.counts() for part in found.parts.values()]).T
    total = sum(map(len, found.parts.values()))
    rows = zip(found.parts["train"].classes, counts.tolist(), strict=True)
    classes = sorted(((name, *row, 100 * sum(row) / total) for name, row in rows), key=itemgetter(-1), reverse=True)
    header = ["Class", *(SPLITS[name].capitalize() if len(found.parts) > 1 else "Images" for name in found.parts), "%"]
    commonest = Counter(map(tuple, found.sizes.tolist())).most_common(10)
    sizes = [(f"{width} x {height}", count, 100 * count / len(found.sizes)) for (width, height), count in commonest]
    balance = report.section("Classes", report.table(header, classes))
    shapes = report.section("Commonest sizes", report.table(["Width x height", "Images", "%"], sizes))
    return f'<div class="columns">{balance}{shapes}</div>'
