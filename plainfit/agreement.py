"""The machines of a job must have the same options, images and model, or they hang or give a false score."""

import hashlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plainfit import ranks
from plainfit.errors import UserError, some
from plainfit.files import checksum
from plainfit.options import Config

# Each machine may have its own of these.
OWN_OPTIONS = {"device", "workers", "pin_memory", "cache", "cache_dir", "data_root", "data_download", "compile"}
OWN_OPTIONS |= {"output_dir", "output", "profile", "use_tsboard", "checkpoint_minutes", "ExtraPath", "ExtraEnv"}
OWN_OPTIONS |= {"ExtraImport", "extra_import"}
# And may keep these in other places. What they hold is compared, as images or as a model.
PLACES = {"data", "train_split", "val_split", "test_path", "class_map", "image_dir", "exclude", "amend", "preview"}
PLACES |= {"init_checkpoint", "weights", "against", "paths", "explain", "embeddings", "sort_into", "review"}


def refuse_differences(facts: dict[str, Any]) -> None:
    """Call this on every rank."""
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            each = (f"{key} ({first.get(key)} and {other.get(key)})" for key in differing)
            raise UserError(f"processes 0 and {rank} of this job differ in {some(each)}. Give every machine the same.")


def refuse_other_options(cfg: Config) -> None:
    shared = {key: value for key, value in vars(cfg).items() if key not in OWN_OPTIONS}
    refuse_differences(shared | {key: "given" if shared[key] else "not given" for key in PLACES & shared.keys()})


def digest_of(items: Iterable[object]) -> str:
    hashed = hashlib.sha1()
    for item in items:
        hashed.update(item if isinstance(item, bytes) else ascii(item).encode())
    return hashed.hexdigest()[:12]


def digest_of_files(paths: Iterable[str]) -> str:
    """Of every name and size, and of the content of a thinning sample."""

    def facts(number: int, path: str) -> tuple:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return (os.path.basename(path),)
        is_sampled = number % (1 + math.isqrt(number)) == 0
        return os.path.basename(path), os.path.getsize(path), is_sampled and checksum(Path(path))

    return digest_of(facts(number, path) for number, path in enumerate(paths))
