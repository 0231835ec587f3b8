"""The `plainfit` command of an installed copy. It runs one of the scripts as if from their folder."""

import runpy
import sys
from pathlib import Path

SCRIPTS = {name: name for name in ("train", "evaluate", "predict", "export", "audit", "unfamiliar", "cache")} | {
    "analyze": "analyze_profile"
}
USAGE = f"usage: plainfit {'|'.join(SCRIPTS)} ...  (each has --help)"


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        return print(USAGE)
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        sys.exit(USAGE)
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))
    runpy.run_path(str(folder / f"{SCRIPTS[sys.argv.pop(1)]}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
