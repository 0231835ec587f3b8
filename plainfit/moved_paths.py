"""Find a run's inputs again after its project has been moved."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any

from plainfit.privacy import each_text

PATH_OPTIONS = ("data", "train_split", "val_split", "test_path", "class_map", "image_dir", "exclude", "amend")


def relocated(options: dict[str, Any], near: list[str]) -> dict[str, Any]:
    """Each whole path that is gone is looked for by its end, in the folders that hold the paths `near` and above them.

    A wrong find does no harm, since the run's fingerprints must still fit."""
    anchors = list(dict.fromkeys(parent for path in near for parent in Path(path).absolute().parents))

    def found_again(stored: str) -> str:
        old = PureWindowsPath(stored)  # which also takes forward slashes
        if not old.root or os.path.exists(stored):
            return stored
        ends = (Path(*old.parts[first:]) for first in range(1, len(old.parts)))
        return next((str(anchor / end) for end in ends for anchor in anchors if os.path.exists(anchor / end)), stored)

    return options | {key: each_text(found_again, options[key]) for key in PATH_OPTIONS if key in options}
