"""Find a run's inputs again after its project has been moved."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from plainfit.options.options import OPTIONS, Stage, keys_of
from plainfit.privacy import each_text

PATH_OPTIONS = [key for key in keys_of(Stage.PARTS, Stage.READING) if OPTIONS[key].is_path and key != "data_root"]


def relocated(options: dict[str, Any], run_folder: str, data: str | None) -> dict[str, Any]:
    """Each path becomes the first of its `candidates` that exists. A wrong find does no harm, since the run's
    fingerprints must still fit. The test set has none, so it is not searched for."""
    near = [Path(path).absolute() for path in (data, run_folder) if path]
    anchors = list(dict.fromkeys(parent for path in near for parent in path.parents))

    def by_its_end(stored: str) -> Iterator[Path]:
        parts = PureWindowsPath(stored).parts  # which also takes forward slashes
        places = (anchor.joinpath(*parts[first:]) for first in range(1, len(parts)) for anchor in anchors)
        return (place for place in places if not (place / "best.pth").exists())  # a run is named like its data

    # The project's folder, then and now: what lies above the part that the two paths of the data have in common.
    old_root = PureWindowsPath(old_data := options.get("data") or "")
    new_root = Path(data or first_existing(old_data, [Path(old_data), *by_its_end(old_data)])).absolute()
    while old_root.name and old_root.name == new_root.name:
        old_root, new_root = old_root.parent, new_root.parent
    has_moved_with_run = near[-1].is_relative_to(new_root)

    def candidates(stored: str, may_search: bool) -> list[Path]:
        old = PureWindowsPath(stored)
        is_in_project = old_root.root and old.is_relative_to(old_root)
        in_project = [new_root.joinpath(*old.relative_to(old_root).parts)] if is_in_project else []
        places = [*in_project, Path(stored)] if has_moved_with_run else [Path(stored), *in_project]
        return [*places, *by_its_end(stored)] if may_search else places

    def found(may_search: bool, stored: str) -> str:
        return first_existing(stored, candidates(stored, may_search))

    return options | {
        key: each_text(partial(found, key != "test_path"), options[key]) for key in PATH_OPTIONS if key in options
    }


def first_existing(stored: str, places: list[Path]) -> str:
    """A relative path, a pattern or a URL stays as it is."""
    is_absolute = bool(PureWindowsPath(stored).root) and "://" not in stored
    return next((str(place) for place in places if is_absolute and place.exists()), stored)
