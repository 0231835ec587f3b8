"""The text of a table, however it was saved, to rows of cells; and cells to text that a spreadsheet will not run."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from urllib.parse import quote

from plainfit.errors import UserError, abbreviate, read_text, suggestion
from plainfit.imaging.images import EXTENSIONS
from plainfit.names import FORMULA, JOINER, LISTING_HEADER, MISSING, folded, loosely

PATH_COLUMNS = ["path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img", "imageid", "id"]
PATH_COLUMNS += ["filepaths", "filenames", "imgpath", "imgname", "imagefile", "fname"]
LABEL_COLUMNS = ["label", "class", "classname", "category", "target", "labels", "species", "breed"]
LABEL_COLUMNS += ["classes", "labelname", "classid", "tags", "choice"]
JSON_LINES = (".jsonl", ".ndjson")
SEPARATORS = ",;\t|"
SPACES = " "
HEADER_LINES = 100
FENCE = re.compile(r"^ *(```+|~~~+)\w* *$", re.MULTILINE)  # around a table that was copied from Markdown
IMAGE_ENDING = re.compile(rf"\.(?:{'|'.join(sorted(ending[1:] for ending in EXTENSIONS))})(?=\s|$)", re.IGNORECASE)


@dataclass
class Table:
    file: str
    header: list[str]  # "1", "2" and so on, if the file has none
    has_header: bool
    image_at: int
    rows: list[tuple[str, ...]]  # a row may be shorter than the header
    lines: list[int]  # where each row begins in the file
    separator: str = ","

    def column(self, at: int) -> list[str]:
        return [row[at].strip() if at < len(row) else "" for row in self.rows]

    def named_column(self, name: str | None) -> list[str]:
        """Empty cells, if there is no such column."""
        at = column_named(self.header, [name]) if name else None
        return self.column(len(self.header) if at is None else at)

    def take(self, wanted: list[bool]) -> "Table":
        """Moves those rows out of this table, into a new one."""
        taken = replace(self, rows=list(compress(self.rows, wanted)), lines=list(compress(self.lines, wanted)))
        others = [not is_wanted for is_wanted in wanted]
        self.rows, self.lines = list(compress(self.rows, others)), list(compress(self.lines, others))
        return taken

    def where(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"

    def title(self, at: int) -> str:
        return f"column '{self.header[at]}'" if self.has_header else f"column {at + 1}"

    def chosen(self, name: str, flag: str) -> int:
        """The column that an option gives, by name or number."""
        at = column_chosen(self.header, name)
        if at is None:
            columns = f"Its columns are {abbreviate(self.header, 30)}.{suggestion(name, self.header)}"
            raise UserError(f"{self.file} has no column '{name}' ({flag}). {columns}")
        return at


def simple(name: str) -> str:
    return re.sub(r"[\W_]", "", folded(name))


def column_named(cells: list[str], names: list[str]) -> int | None:
    found = [simple(cell) for cell in cells]
    return next((found.index(name) for name in map(simple, names) if name in found), None)


def column_chosen(header: list[str], name: str) -> int | None:
    at = column_named(header, [name])
    return int(name) - 1 if at is None and name.isdecimal() and 0 < int(name) <= len(header) else at


def names_image(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in EXTENSIONS


def split_line(line: str, separator: str) -> list[str]:
    line = line[:100_000].strip() if separator == SPACES else line[:100_000]
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def read_table(file: str, path_column: str | None = None, label_column: str | None = None) -> Table:
    """The first of these decides the separator: a first line that is a file's whole path; a header with the name of an
    image column; the first line that names an image; a header parted by spaces."""
    text = read_text(file)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an unused column may hold a mask or a whole image
    lines = FENCE.sub("", text).split("\n")
    if file.lower().endswith(JSON_LINES):
        return from_json_lines(file, lines, path_column)
    head = lines[:HEADER_LINES]
    image_names = [path_column] if path_column and not path_column.isdecimal() else PATH_COLUMNS
    label_names = [label_column] if label_column else LABEL_COLUMNS
    separator, first, header = (
        plain_list(file, head)
        or named_header(head, SEPARATORS, image_names, label_names)
        or around_first_image(head, image_names)
        or named_header(head, SPACES, image_names, label_names)
        or unmarked(head, image_names, numbered=bool(path_column))
    )
    if separator == SPACES:
        leading = column_named(header, image_names) if header else cells_before_path(file, lines[first])
        records = spaced_records(lines, first, leading or 0)
    else:
        records = csv_records(file, lines, first, separator)
    table = Table(file, header, bool(header), 0, [], [], separator)
    for line, row in records:
        repeats_header = (
            header and row and row[0].strip() == header[0] and split_line(lines[line - 1], separator) == header
        )
        if "".join(row).strip() and not repeats_header:
            table.rows.append(tuple(row))
            table.lines.append(line)
    width = max(map(len, table.rows), default=1)
    table.header = header or [str(at + 1) for at in range(width)]
    table.image_at = image_column(table, path_column)
    refuse_swallowed_rows(table, lines)
    for number, cells in enumerate(table.rows if width > len(table.header) else []):
        if "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{table.where(number)}: more cells than the header has. Quote a name that holds '{separator}'."
            )
    return table


Start = tuple[str, int, list[str]]  # the separator, the index of the first row's line, and the header if there is one


def plain_list(file: str, head: list[str]) -> Start | None:
    """If the first line is a file's path, its commas and spaces part nothing."""
    path = next((line.strip() for line in head if line.strip()), "")
    is_there = os.path.isfile(path) or os.path.isfile(os.path.join(os.path.dirname(file), path))
    return ("\t", 0, []) if is_there and names_image(path) else None


def named_header(head: list[str], separators: str, image_names: list[str], label_names: list[str]) -> Start | None:
    """The first line that names an image and a label column, or else the widest that names an image column."""
    found = []
    for above, line in enumerate(head):
        for separator in separators:
            cells = split_line(line, separator)
            image_at = column_named(cells, image_names)
            if image_at is None or len(cells) < 2 or any(map(names_image, cells)):
                continue
            if column_named(cells, label_names) not in (None, image_at):
                return separator, above + 1, cells
            found.append((separator, above + 1, cells))
    return max(found, key=lambda start: len(start[2]), default=None)


def separator_after_image(line: str, lines: list[str]) -> str | None:
    """Of a `line` that names an image, and otherwise None. A separator qualifies if most `lines` have it and it leaves
    a cell that ends in an image's extension. The one that follows that extension wins, and then the one that leaves the
    shortest such cell. If none qualifies, spaces part the cells."""
    qualified = [
        (not re.search(rf"\.\w+\"? *{re.escape(separator)}", line), len(cell), rank)
        for rank, separator in enumerate(SEPARATORS)
        if separator in line and 2 * sum(separator in other for other in lines) > len(lines)
        for cell in filter(names_image, split_line(line, separator))
    ]
    if qualified:
        return SEPARATORS[min(qualified)[2]]
    return SPACES if IMAGE_ENDING.search(line.replace('"', " ")) else None


def around_first_image(head: list[str], image_names: list[str]) -> Start | None:
    """The first file name shows where the rows begin and what parts their cells. The line above may be a header."""
    for first, line in enumerate(head):
        separator = separator_after_image(line, [other for other in head[first:] if other.strip()])
        if separator is None:
            continue
        above = split_line(
            next((other for other in head[:first][::-1] if other.strip(SEPARATORS + " ")), ""), separator
        )
        cells = split_line(line, separator)
        if separator == SPACES:  # any title is a row of words, so this header must be recognised
            is_header = column_named(above, image_names) is not None and (len(above) > 1) == (len(cells) > 1)
            is_header = is_header and len(above) <= len(cells)
        else:
            is_header = len(above) >= len(cells) and sum(map(bool, above)) > 1
        return separator, first, above if is_header else []
    return None


def unmarked(head: list[str], image_names: list[str], numbered: bool) -> Start:
    """No cell shows what it is: a list of ids, or columns that the user gives by number."""
    first = next((i for i, line in enumerate(head) if line.strip()), 0)
    if column_named([head[first]], image_names) is not None:
        return "\t", first + 1, [head[first].strip(' "')]
    return next((mark for mark in SEPARATORS + SPACES if numbered and mark in head[first]), "\t"), first, []


def csv_records(file: str, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((line + "\n" for line in lines[first:]), delimiter=separator, skipinitialspace=True)
    begins = first + 1
    try:
        for row in reader:
            yield begins, row
            begins = first + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {begins}: not valid CSV ({error}). Look for a quote that is never closed."
        ) from None


def cells_before_path(file: str, line: str) -> int:
    """'0 a.jpg' is two cells and 'my a.jpg' is one. Only the disk can tell."""
    ending = IMAGE_ENDING.search(line)
    words = line[: ending.end()].split() if ending else []
    paths = (os.path.join(os.path.dirname(file), " ".join(words[i:])) for i in range(len(words)))
    return next((i for i, path in enumerate(paths) if os.path.isfile(path)), 0)


def spaced_records(lines: list[str], first: int, leading: int) -> Iterator[tuple[int, list[str]]]:
    """A path may hold spaces: it runs from the end of the `leading` cells to its extension."""
    for number, line in enumerate(lines[first:], first + 1):
        cells = line.split()
        if '"' in line:
            cells = split_line(line, SPACES)
        elif len(cells) > leading + 1 and not IMAGE_ENDING.search(cells[leading]):
            rest = line.split(maxsplit=leading)[-1]
            if ending := IMAGE_ENDING.search(rest):
                cells = [*cells[:leading], rest[: ending.end()], *rest[ending.end() :].split()]
        yield number, cells


def as_cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def from_json_lines(file: str, lines: list[str], path_column: str | None) -> Table:
    table = Table(file, [], True, 0, [], [])
    keys: dict[str, None] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{file}, line {number}: each line must be one JSON object, but this is {line[:100]!r}")
        keys.update(dict.fromkeys(record))
        table.rows.append(tuple(as_cell(record.get(key)) for key in keys))
        table.lines.append(number)
    table.header = list(keys) or ["path"]
    table.image_at = image_column(table, path_column)
    return table


def image_column(table: Table, path_column: str | None) -> int:
    if path_column:
        return table.chosen(path_column, "--path-column")
    named = column_named(table.header, PATH_COLUMNS)
    if named is not None or len(table.header) == 1:
        return named or 0
    with_images = [at for at, cell in enumerate(table.rows[0]) if names_image(cell)]
    if len(with_images) != 1:
        problem = "several columns hold images" if with_images else f"no image column ({abbreviate(PATH_COLUMNS, 5)})"
        raise UserError(f"{table.file}: {problem}. Choose among {abbreviate(table.header, 30)} with --path-column.")
    return with_images[0]


def refuse_swallowed_rows(table: Table, lines: Sequence[str]) -> None:
    """A quoted note may run over several lines, but a stray quote makes one cell of the rows below it."""
    for row, (begins, following) in enumerate(zip(table.lines, [*table.lines[1:], len(lines) + 1], strict=False)):
        if following == begins + 1 or not any("\n" in cell for cell in table.rows[row]):
            continue
        by_extension = any(names_image(cell) for cells in table.rows[:2] for cell in cells)
        for line in lines[begins : following - 1]:
            cells = line.split(table.separator)
            image = cells[table.image_at].strip(' "') if len(cells) > max(1, table.image_at) else ""
            if names_image(image) if by_extension else len(cells) >= len(table.header) and len(image.split()) == 1:
                raise UserError(
                    f"{table.where(row)}: a quote opens here and takes in the rows below. Each row needs one image "
                    "and one label: close the quote, or remove it."
                )


# The tables that the scripts write, with cells that a spreadsheet will not run.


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
