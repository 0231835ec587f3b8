"""Checkpoints, commands and run folders of earlier formats, in today's terms. Never imports torch."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from plainfit.files import RECORD, record_output
from plainfit.options.options import NO_GROUPS, Config, chosen_by_user, updated


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """With the keys that earlier formats lack, and without those that no longer exist."""
    content = {"config": {}, "thresholds": None} | content
    progress = content.get("training", {}).get("progress", {})
    progress.pop("best_sections", None)
    if (top1 := progress.pop("head_fit_top1", None)) is not None and not progress.get("head_fit"):
        progress["head_fit"] = {"top1": top1}
    if "data" in progress:
        content.setdefault("fingerprints", progress["data"])
    if content["format_version"] < 6 and "old_split" not in content.get("split", {}):
        stored = content.get("split", {"reading_rules": 1})  # format 1 stored none, and the same one is cut again
        facts = {"classes": content["classes"], "one_class": "one_class" in stored, "guesses": stored.get("guesses")}
        has_subjects = any(
            content["config"].get(key) not in (None, NO_GROUPS) for key in ("group_column", "group_pattern")
        )
        content["split"] = facts | {"has_subjects": has_subjects, "old_split": stored}
    return content


def upgraded_memory(stored: dict[str, Any]) -> dict[str, Any]:
    """For `trained_on`, as tensors or arrays. The signatures of format 5 have no labels, and so fit any."""
    stored = {key: value for key, value in stored.items() if key != "frames"}
    if "signatures" in stored and "labels" not in stored:
        stored["labels"] = 0 * stored["signatures"][:, 0]
    return stored


def is_left_as_it_is(best: dict[str, Any]) -> bool:
    """A resume adds nothing to a best.pth of format 1."""
    return bool(best["format_version"] == 1)


def died_in_first_epoch(best: dict[str, Any], folder: Path) -> bool:
    """Format 1 left no mark of a run that had no checkpoint yet."""
    was_written_here = Path(best.get("config", {}).get("output_dir", "")).resolve() == folder.resolve()
    return best.get("format_version") == 1 and was_written_here and best["epoch"] < 2


def begun_under_secret_name(folder: str) -> str | None:
    """Up to format 4, a URL's secret could be in the name of a run's folder."""
    return folder if os.path.exists(os.path.join(folder, "checkpoint.pth")) else None


def as_first_meant(cfg: Config, saved: dict[str, Any]) -> Config:
    """A resume's command is read by the rules that the run began with, which outlast the format of its checkpoint."""
    version, stored = saved["split"].get("old_split", {}).get("reading_rules", 6), saved["config"]
    given = chosen_by_user(cfg)
    if version < 5 and given.get("group_column") == NO_GROUPS and stored.get("group_column") is None:
        cfg = updated(cfg, group_column=None)  # none was a spelling of null
    if version < 4:  # of a flag that was given twice, only the second counted
        cfg = updated(
            cfg, **{key: last_given(given[key], stored.get(key, [])) for key in ("exclude", "amend") if key in given}
        )
    return cfg


def last_given(given: list[str], stored: list[str]) -> list[str]:
    """The end of the list, if that is what the run stored. Its files may have been moved or copied since."""
    last = given[-len(stored) :]
    return last if [Path(path).name for path in last] == [PureWindowsPath(path).name for path in stored] else given


# Runs of checkpoint formats 1 to 3 kept no record of the files that they wrote. This makes one.


def adopt_outputs(folder: Path, saved: dict, val_listing: Callable[[], bytes]) -> None:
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
