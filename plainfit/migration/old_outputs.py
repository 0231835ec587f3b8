"""Runs of checkpoint formats 1 to 3 kept no record of the files that they wrote. This makes one."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml

from plainfit.files import RECORD, record_output


def adopt(folder: Path, saved: dict, val_listing: Callable[[], bytes]) -> None:
    """Without this, they would be kept like a user's files. One that shows an edit stays the user's."""
    if saved["format_version"] > 3 or (folder / RECORD).exists():
        return
    history = saved["training"]["progress"]["history"]
    epoch_log = "".join(json.dumps(line) + "\n" for line in history).encode()
    is_unedited: dict[str, Callable[[bytes], object]] = {
        "log.txt": epoch_log.startswith,  # it is written after the checkpoint, so it may lack the last line
        "report.html": re.compile(rb"</html>\s*(<!-- final: \w+ -->)?\Z").search,
        **dict.fromkeys(["test.json", "folds.json"], lambda text: json.dumps(json.loads(text)).encode() == text),
        "config.yaml": is_unedited_config,
        "val_split.csv": lambda listing: without_folders(listing) == without_folders(val_listing()),
    }
    for name, check in is_unedited.items():
        with suppress(OSError, ValueError, yaml.YAMLError):
            if check(content := (folder / name).read_bytes()):
                record_output(content, folder)


def without_folders(listing: bytes) -> bytes:
    """The data may have moved, which is no edit."""
    return re.sub(rb"(?m)^.*[/\\]", b"", listing)


def is_unedited_config(content: bytes) -> bool:
    first_line, _, rest = content.partition(b"\n")
    is_signed = hashlib.sha1(rest).hexdigest()[:8].encode() in first_line
    return is_signed or content == yaml.safe_dump(yaml.safe_load(content), sort_keys=False, allow_unicode=True).encode()
