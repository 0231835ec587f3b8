"""Models in the user's own files. Only a flag or a config file imports one, and never a checkpoint."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import timm

from plainfit.errors import UserError
from plainfit.names import digest

IMPORTED: dict[str, str] = {}  # each module's name, and its file


def import_files(files: Iterable[str | os.PathLike]) -> None:
    """Each once. A file can import those that lie beside it."""
    for file in (Path(name).absolute() for name in files):
        if file.suffix != ".py" or not file.is_file():
            raise UserError(f"ExtraImport and --extra-import take Python files, and {file} is none")
        if str(file) in IMPORTED.values():
            continue
        sys.path.append(str(file.parent))
        importlib.invalidate_caches()
        by_name = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
        is_free = by_name and by_name.origin and Path(by_name.origin).resolve() == file.resolve()
        name = file.stem if is_free else f"extra_{digest(str(file))}"  # the user's config.py is not ours
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)  # timm looks it up there
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        IMPORTED[name] = str(file)


def file_of(model_name: str) -> str | None:
    """The user's file that has registered this model, if one has."""
    if not timm.is_model(model_name):
        return None
    module = timm.models.model_entrypoint(model_name).__module__
    is_users = module.partition(".")[0] not in ("timm", "plainfit")
    return IMPORTED.get(module, next(reversed(IMPORTED.values()), None)) if is_users else None
