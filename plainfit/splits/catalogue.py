"""A set's images while --amend changes their labels: found by path or by content, and made into sources again."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from plainfit.data import image_set, shards, sources
from plainfit.data.image_set import Names, Source, from_files, numbered_lists
from plainfit.errors import UserError
from plainfit.names import LEAVE_OUT, composed, loosely, without_leading_zeros

Labels = tuple[str, ...]


@dataclass(eq=False)
class Entry:
    """One image of the set."""

    part: str
    path: str
    labels: Labels
    size: int
    row: int | None = None  # in its part as it came; None for an added image
    group: int | None = None


class Row(NamedTuple):
    """What an amendment says of one image."""

    path: str
    labels: Labels
    group: str | None = None
    may_be_added: bool = True
    is_guess: bool = False  # then it never replaces a label


class Amendment(NamedTuple):
    rows: list[Row]
    renamed: dict[str, Labels]  # by class, for its images that no row names


class Spellings:
    """Gives a label the spelling of the class that it means. A spreadsheet turns 007 into 7, and true into TRUE."""

    def __init__(self, classes: list[str]) -> None:
        self.exact = set(classes)
        keys = Counter(map(self.key, classes))
        self.by_key = {self.key(name): name for name in classes if keys[self.key(name)] == 1}

    @staticmethod
    def key(label: str) -> str:
        return without_leading_zeros(loosely(label))

    def __call__(self, label: str) -> str:
        return label if label in self.exact else self.by_key.setdefault(self.key(label), composed(label))


def content_of(file: str) -> tuple[int, int]:
    with open(file, "rb") as stream:
        return shards.content_stamp(stream.read())


class Catalogue:
    def __init__(self, parts: dict[str, Source]) -> None:
        self.parts = parts
        self.merged: dict[str, str] = {}
        self.is_checked = False  # whether a person has labelled any image, and not only renamed classes
        self.entries: list[Entry] = []
        self.by_path: dict[str, list[Entry]] = defaultdict(list)
        self.unhashed: dict[int, list[Entry]] = defaultdict(list)  # by size
        self.by_content: dict[tuple[int, int], list[Entry]] = defaultdict(list)
        for name, part in parts.items():
            for row, path in enumerate(part.names):
                group = None if part.groups is None else int(part.groups[row])
                self.add(Entry(name, path, part.label_names(row), int(part.stamps[row, 0]), row, group))

    def add(self, entry: Entry) -> Entry:
        self.entries.append(entry)
        self.by_path[os.path.abspath(entry.path)].append(entry)
        self.unhashed[entry.size].append(entry)
        return entry

    def find(self, path: str) -> list[Entry]:
        """A path says more than content. For content, only files of the same size are read."""
        if os.path.abspath(path) in self.by_path or not os.path.isfile(path):
            return self.by_path.get(os.path.abspath(path), [])
        stamp = content_of(path)
        for entry in self.unhashed.pop(stamp[0], []):
            content = content_of(entry.path)[1] if entry.row is None else self.parts[entry.part].content_hash(entry.row)
            self.by_content[entry.size, content or 0].append(entry)
        return self.by_content.get(stamp, [])

    def classes(self) -> list[str]:
        return sorted({label for entry in self.entries for label in entry.labels} - {LEAVE_OUT})

    def source(self, name: str) -> Source:
        """The part of that name, as it now stands."""
        part = self.parts[name]
        entries = [entry for entry in self.entries if entry.part == name and LEAVE_OUT not in entry.labels]
        if not entries:
            raise UserError(f"--amend leaves no image in {part.location}")
        kept = part.subset(np.array([entry.row for entry in entries if entry.row is not None], np.int64))
        added = from_files(part.location, ((entry.path, "") for entry in entries if entry.row is None))
        if len(added) and part.store is not None:
            raise UserError(f"--amend cannot add files, such as {added.names[0]}, to {part.location}")
        lists = [entry.labels for entry in entries]
        numbered = numbered_lists(lists) if part.multi_label else image_set.numbered([one for (one,) in lists])
        if part.groups is not None:
            kept.groups = np.array([entry.group or sources.group_number(entry.path) for entry in entries], np.int64)
        names, stamps = Names(entry.path for entry in entries), np.vstack([kept.stamps, added.stamps])
        kept.merged, kept.is_corrected = self.merged, self.is_checked
        kept.has_only_guesses &= not self.is_checked
        return replace(kept, names=names, labels=numbered[0], classes=numbered[1], stamps=stamps)
