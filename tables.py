"""CSV files: label tables as people save them, and cells that a spreadsheet will not run."""

import csv
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from config import Config
from errors import UserError, read_text, some
from folders import walk

PATH_COLUMNS = ["path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img", "imageid", "id"]
LABEL_COLUMNS = ["label", "class", "classname", "category", "target", "labels", "species", "breed"]
FORMULA = re.compile(r"(?!-?\d+(\.\d+)?$)'*[\s=+\-@]")  # a plain number is harmless


def safe_text(cell: str) -> str:
    """The leading apostrophe makes a spreadsheet keep it as text. `read_labels` takes it off again."""
    return "'" + cell if FORMULA.match(cell) else cell


def safe_path(path: str) -> str:
    return os.path.join(".", path) if FORMULA.match(path) else path


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def column_named(cells: list[str], names: list[str]) -> int | None:
    simple = [re.sub(r"[\W_]", "", name).casefold() for name in (*cells, *names)]
    found, wanted = simple[: len(cells)], simple[len(cells) :]
    return next((found.index(name) for name in wanted if name in found), None)


def labelled_rows(file: str, cfg: Config) -> Iterator[tuple[str, str]]:
    """(image, label) for each row. The header is the first line with both columns, and it shows the separator."""
    lines = io.StringIO(read_text(file)).readlines()
    wanted = [
        [cfg.path_column] if cfg.path_column else PATH_COLUMNS,
        [cfg.label_column] if cfg.label_column else LABEL_COLUMNS,
    ]
    for above, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            image_at, label_at = (column_named(header, names) for names in wanted)
            if image_at is None or label_at is None or image_at == label_at:
                continue
            reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * len(header)
                where = f"{file}, line {above + 1 + reader.line_num}"
                if not any(cells) or cells[: len(header)] == [name.strip() for name in header]:
                    continue
                if any(cells[len(header) :]):
                    raise UserError(f"{where}: more cells than the header has. Quote a name that holds '{separator}'.")
                if not cells[image_at] or not cells[label_at] or "\n" in cells[image_at] + cells[label_at]:
                    raise UserError(f"{where}: needs one image and one label, but has {some(map(repr, row), 4)}")
                label = cells[label_at]
                yield cells[image_at], label[1:] if label[0] == "'" and FORMULA.match(label[1:]) else label
            return
    first = next((line.strip() for line in lines if line.strip()), "")
    raise UserError(
        f"{file}: no header with an image column ({some(wanted[0], 5)}) and a label column ({some(wanted[1], 3)}). "
        f"The file begins {first[:100]!r}. Add a header, or name the columns with --path-column and --label-column."
    )


def read_labels(file: str, cfg: Config) -> list[tuple[str, str]]:
    """(path, label) for each row. A file that is not there keeps its place, and is later named as unreadable."""
    folder = cfg.image_dir or os.path.dirname(file) or "."
    try:
        rows = [(os.path.join(folder, image.replace("\\", "/")), label) for image, label in labelled_rows(file, cfg)]
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV ({error}). Look for a quote that is never closed.") from None
    if not rows:
        raise UserError(f"{file} has no rows below its header")
    lost = [i for i, (path, _) in enumerate(rows) if not os.path.isfile(path)]
    # Kaggle's tables give a bare name or id, and keep the images in some folder beside the table.
    by_ending = defaultdict(list)
    # A table that gives whole paths means them: another file of the same name is no stand-in for a missing one.
    for path in walk(folder, Counter()) if len(lost) >= len(rows) / 2 else []:
        for name in {os.path.basename(path), os.path.splitext(os.path.basename(path))[0]}:
            by_ending[name].append(path)
    # train.csv means train/7.jpg or train_images/7.jpg, and never test/7.jpg, not even when the first is missing.
    own = os.path.join(folder, os.path.splitext(os.path.basename(file))[0])
    has_own = any(path.startswith(own) for i in lost for path in by_ending[os.path.basename(rows[i][0])])
    for i in lost:
        parent, name = os.path.split(os.path.relpath(rows[i][0], folder))
        matches = [path for path in by_ending[name] if not parent or os.path.dirname(path).endswith(os.sep + parent)]
        matches = [path for path in matches if path.startswith(own) or not has_own]
        if len(matches) > 1:
            raise UserError(f"{file}: '{name}' could be {some(matches, 3)}. Give whole paths, or --image-dir.")
        rows[i] = (matches[0] if matches else rows[i][0], rows[i][1])
    missing = [rows[i][0] for i in lost if not os.path.isfile(rows[i][0])]
    if len(missing) > len(rows) / 2:
        raise UserError(
            f"{file}: {len(missing)} of {len(rows)} images are not there ({some(missing, 2)}). "
            "Name their folder with --image-dir, or their column with --path-column."
        )
    return [(os.path.normpath(path), label) for path, label in rows]
