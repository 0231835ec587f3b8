"""Runs of checkpoint formats 1 to 3 kept no record of the files that they wrote. This makes one."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import yaml

from plainfit.files import record_output


def record(folder: Path, val_listing: bytes) -> None:
    """A file that shows an edit stays the user's."""
    for name in ("log.txt", "report.html", "test.json", "folds.json", "config.yaml", "val_split.csv"):
        with suppress(OSError, yaml.YAMLError):
            content = (folder / name).read_bytes()
            if name == "config.yaml" and not is_unedited_config(content):
                continue
            if name == "val_split.csv" and without_folders(content) != without_folders(val_listing):
                continue
            record_output(content, folder)


def without_folders(listing: bytes) -> bytes:
    """The data may have moved, which is no edit."""
    return re.sub(rb"(?m)^.*[/\\]", b"", listing)


def is_unedited_config(content: bytes) -> bool:
    first_line, _, rest = content.partition(b"\n")
    is_signed = hashlib.sha1(rest).hexdigest()[:8].encode() in first_line
    return is_signed or content == yaml.safe_dump(yaml.safe_load(content), sort_keys=False, allow_unicode=True).encode()
