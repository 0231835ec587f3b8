"""The tables that the scripts write, with cells that a spreadsheet will not run."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from plainfit.names import FORMULA, JOINER, LISTING_HEADER, MISSING, loosely

NEEDS_ESCAPE = re.compile(r"^\s|\s$|[\x00-\x1f\ud800-\udfff]")


def safe_text(cell: str) -> str:
    """The leading apostrophe makes a spreadsheet keep it as text. `label_tables` takes it off again."""
    return "'" + cell if FORMULA.match(cell) else cell


def safe_path(path: str) -> str:
    return os.path.join(".", path) if FORMULA.match(path) else path


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def needs_escape(path: str) -> bool:
    """Whether reading a table would change it."""
    return bool(NEEDS_ESCAPE.search(path)) or (os.sep == "/" and "\\" in path)


def listing_bytes(rows: Iterable[Sequence[str]], header: Sequence[str] = LISTING_HEADER[:2]) -> bytes:
    """(path, label, ...) rows that read back exactly. A row that reading would tidy or refuse is percent-encoded,
    as in a URL, and marked in a further column."""
    rows = list(rows)
    labels = {label for _, label, *_ in rows}
    names = {name for label in labels for name in label.split(JOINER)}
    spellings = Counter(map(loosely, names))
    odd_names = {name for name in names if NEEDS_ESCAPE.search(name) or spellings[loosely(name)] > 1}
    odd_names |= {name for name in names if name and MISSING.fullmatch(name)}
    odd_labels = {label for label in labels if odd_names.intersection(label.split(JOINER))}
    written: list[Sequence[str]] = []
    for path, *cells in rows:
        is_escaped = cells[0] in odd_labels or needs_escape(path) or any(map(NEEDS_ESCAPE.search, filter(None, cells)))
        if is_escaped:
            path, *cells = (quote(cell, errors="surrogateescape") for cell in (path, *cells))
        written.append((safe_path(path), *map(safe_text, cells), *["yes"] * is_escaped))
    return csv_bytes([[*header, LISTING_HEADER[2]][: max(map(len, written), default=len(header))], *written])
