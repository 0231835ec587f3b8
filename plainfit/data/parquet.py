"""Parquet files of images, as Hugging Face's hub stores them."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from plainfit.data import remote
from plainfit.errors import UserError, abbreviate, optional_import
from plainfit.logs import say_once
from plainfit.names import NAMED_GROUP, SUBJECT, subject_name, without_zero_fraction
from plainfit.privacy import public_name
from plainfit.tables.table_cells import simple

IMAGE_COLUMNS = ("image", "img", "jpg", "png")
LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "cls", "category", "target")
ROWS_AT_A_TIME, BUFFER_BYTES = 64, 2**22


SUBJECT_IN_NAME = re.compile(r"\.parquet/\d+/(\w+)=([^/]*)", re.IGNORECASE)


class Columns(NamedTuple):
    image: str | None = None
    label: str | None = None
    group: str | None = None


def is_parquet(url: str) -> bool:
    return bool(re.search(r"\.parquet($|[?\s'\"])", url, re.IGNORECASE))


def subject_in_name(name: str) -> str:
    found = SUBJECT_IN_NAME.search(name) if "=" in name else None
    return subject_name(found[1], unquote(found[2])) if found else ""


def chosen(url: str, flag: str, columns: list[str], names: Iterable[str], only_choice: list[str]) -> str:
    found = [column for name in names for column in columns if simple(column) == simple(name)]
    if not found and len(only_choice) != 1:
        raise UserError(
            f"{url} has no clear column for {flag}. Choose among {abbreviate(columns) or 'none'} with that."
        )
    return (found or only_choice)[0]


def columns_of(url: str, schema: Any, given: Columns) -> tuple[Columns, list[str] | None]:
    """Also gives the names of the labels' numbers."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {column: feature.get("names") for column, feature in about.items() if isinstance(feature, dict)}
    images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    others = [field.name for field in schema if field.name not in images]
    image = chosen(url, "--path-column", images, *(([given.image], []) if given.image else (IMAGE_COLUMNS, images)))
    fallback = [column for column in others if names.get(column)] or others
    label = chosen(url, "--label-column", others, *(([given.label], []) if given.label else (LABEL_COLUMNS, fallback)))
    if schema.field(label).type.num_fields:
        raise UserError(f"the column '{label}' of {url} holds lists, and a shard gives each image one label")
    is_group = SUBJECT.fullmatch if given.group is None else simple(given.group).__eq__
    group = next((column for column in others if column != label and is_group(simple(column))), None)
    say_once(f"Parquet: images from '{image}', labels from '{label}'" + (f", groups from '{group}'" if group else ""))
    return Columns(image, label, group), names.get(label)


def samples(url: str, given: Columns) -> Iterator[tuple[str, bytes, str]]:
    """(name, image, label) for each row. A row without a label, as in a withheld test set, has an empty one."""
    parquet, name = optional_import("pyarrow.parquet", "pyarrow"), public_name(url)
    with ExitStack() as opened:
        file: Any = url
        if remote.is_in_bucket(url):
            system, path = opened.enter_context(remote.bucket(url))
            file = opened.enter_context(system.open(path, "rb", cache_type="none"))
        elif remote.is_remote(url):  # its description comes last
            file = opened.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(opened.enter_context(remote.open_stream(url)), file)
        table = opened.enter_context(parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False))
        columns, classes = columns_of(name, table.schema_arrow, given)
        word = columns.group and not given.group and SUBJECT.fullmatch(simple(columns.group))
        batches = table.iter_batches(ROWS_AT_A_TIME, columns=list(filter(None, columns)), use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image, label, group = (row.get(column) for column in columns)
            content, file_name = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
            if content is None and file_name:
                raise UserError(f"{name} holds the paths of images, and not the images. Write those as a CSV file.")
            if classes and isinstance(label, int):
                if label >= len(classes):
                    raise UserError(f"row {number} of {name} has the label {label}, and there are {len(classes)} names")
                label = classes[label] if label >= 0 else None
            subject = "" if group is None else f"/{word[1] if word else NAMED_GROUP}={quote(str(group), safe='')}"
            place = f"{name}/{number}{subject}" + (f"/{os.path.basename(file_name)}" if file_name else "")
            has_label = label is not None and label == label  # which NaN is not
            yield place, content or b"", without_zero_fraction(str(label).strip()) if has_label else ""
