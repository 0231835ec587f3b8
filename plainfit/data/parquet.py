"""Parquet files of images, as Hugging Face's hub stores them."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from plainfit.data import remote
from plainfit.errors import UserError, abbreviate, optional_import
from plainfit.names import loosely
from plainfit.privacy import public_name

IMAGE_COLUMNS = ("image", "img", "jpg", "png")
LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "cls", "category", "target")
ROWS_AT_A_TIME, BUFFER_BYTES = 64, 2**22


def is_parquet(url: str) -> bool:
    return url.split("?")[0].lower().endswith(".parquet")


def chosen(url: str, kind: str, candidates: list[str], given: str | None, usual: tuple[str, ...]) -> str:
    names = [loosely(given)] if given else usual
    found = [column for name in names for column in candidates if loosely(column) == name]
    if not found and (given or len(candidates) != 1):
        flag = "--label-column" if kind == "label" else "--path-column"
        raise UserError(
            f"{url} has no clear {kind} column. Choose among {abbreviate(candidates) or 'none'} with {flag}."
        )
    return (found or candidates)[0]


def columns_of(url: str, schema: Any, given: tuple[str | None, str | None]) -> tuple[str, str, list[str] | None]:
    """(the image column, the label column, the names of its numbers)"""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {column: feature.get("names") for column, feature in about.items() if isinstance(feature, dict)}
    images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    plain = [field.name for field in schema if field.name not in images and not field.type.num_fields]
    with_names = [column for column in plain if names.get(column)]
    label = chosen(url, "label", with_names if with_names and not given[1] else plain, given[1], LABEL_COLUMNS)
    return chosen(url, "image", images, given[0], IMAGE_COLUMNS), label, names.get(label)


def samples(url: str, columns: tuple[str | None, str | None]) -> Iterator[tuple[str, bytes, str]]:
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
        image_column, label_column, classes = columns_of(name, table.schema_arrow, columns)
        batches = table.iter_batches(ROWS_AT_A_TIME, columns=[image_column, label_column], use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image, label = row[image_column], row[label_column]
            content, file_name = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
            if classes and isinstance(label, int):
                if label >= len(classes):
                    raise UserError(f"row {number} of {name} has the label {label}, and there are {len(classes)} names")
                label = classes[label] if label >= 0 else None
            ending = f"/{os.path.basename(file_name)}" if file_name else ""  # it may name a patient
            yield f"{name}/{number}{ending}", content or b"", "" if label in (None, -1) else str(label).strip()
