"""Find a run's inputs again after its project has been moved."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any

from plainfit.privacy import each_text

PATH_OPTIONS = ("data", "train_split", "val_split", "test_path", "class_map", "image_dir", "exclude", "amend")


def relocated(options: dict[str, Any], run_folder: str, data: str | None) -> dict[str, Any]:
    """The run's paths follow its `data`, where they are gone or the whole project has been copied.

    Any other that is gone is looked for by its end, near the run and the data. A wrong find does no harm, since the
    run's fingerprints must still fit. The test set has none, so it is not looked for."""
    near = [Path(path).absolute() for path in (data, run_folder) if path]
    anchors = list(dict.fromkeys(parent for path in near for parent in path.parents))

    def found_again(stored: str) -> str:
        old = PureWindowsPath(stored)  # which also takes forward slashes
        if not old.root or os.path.exists(stored):
            return stored
        ends = (Path(*old.parts[first:]) for first in range(1, len(old.parts)))
        places = (anchor / end for end in ends for anchor in anchors)
        # A run is named like its data, and is not to be taken for it.
        return next((str(place) for place in places if place.exists() and not (place / "best.pth").exists()), stored)

    old_data = options.get("data") or ""
    old_root, new_root = PureWindowsPath(old_data), Path(data or found_again(old_data)).absolute()
    while old_root.name and old_root.name == new_root.name:
        old_root, new_root = old_root.parent, new_root.parent

    def followed(stored: str) -> str:
        if not (old_root.root and PureWindowsPath(stored).is_relative_to(old_root)):
            return stored
        place = new_root.joinpath(*PureWindowsPath(stored).relative_to(old_root).parts)
        is_due = near[-1].is_relative_to(new_root) or not os.path.exists(stored)
        return str(place) if is_due and place.exists() else stored

    moved = {key: each_text(followed, options[key]) for key in PATH_OPTIONS if key in options}
    return options | moved | {key: each_text(found_again, moved[key]) for key in moved if key != "test_path"}
