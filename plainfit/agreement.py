"""The machines of a job must have the same options, images and model, or they hang or give a false score."""

import hashlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plainfit import ranks
from plainfit.errors import UserError, abbreviate
from plainfit.files import checksum
from plainfit.options import OPTIONS, Config, Stage, keys_of

# The scripts' own arguments that each machine may have its own of, and those that it may keep in another place
OWN_ARGUMENTS = {"output", "data_root", "ExtraPath", "ExtraEnv", "ExtraImport", "extra_import"}
PATH_ARGUMENTS = {"weights", "against", "paths", "explain", "embeddings", "sort_into", "review"}


def refuse_differences(facts: dict[str, Any]) -> None:
    """Call this on every rank."""
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            each = (f"{key} ({first.get(key)} and {other.get(key)})" for key in differing)
            raise UserError(
                f"processes 0 and {rank} of this job differ in {abbreviate(each)}. Give every machine the same."
            )


def refuse_other_options(cfg: Config) -> None:
    """Paths may differ, since what they hold is compared, as images or as a model."""
    own, paths = {*keys_of(Stage.MACHINE), *OWN_ARGUMENTS}, {key for key in OPTIONS if OPTIONS[key].is_path}
    shared = {key: value for key, value in vars(cfg).items() if key not in own}
    is_given = {key: "given" if shared[key] else "not given" for key in (paths | PATH_ARGUMENTS) & shared.keys()}
    refuse_differences(shared | is_given)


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
