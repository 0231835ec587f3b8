"""Find the scripts, and start one as a program."""

import os
import site
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the scripts and default.yaml inside the package. In a clone they lie beside it.
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent


def command(script: str, arguments: list[str]) -> list[str]:
    return [sys.executable, str(SCRIPTS / script), *arguments]


def environment() -> dict[str, str]:
    """In which a script imports this very package, even if its caller found it through `sys.path` alone."""
    found_anyway = [str(SCRIPTS), *site.getsitepackages(), site.getusersitepackages()]
    if any(PACKAGE.parent == Path(folder).resolve() for folder in found_anyway):
        return dict(os.environ)
    search_path = [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
