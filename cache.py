"""Show or empty the cache of decoded images and features.

python cache.py            # where the cache is, and its size
python cache.py --clear    # empty it
"""

import argparse
from collections.abc import Sequence

from plainfit.data.cache_folder import ENTRY, cache_folder
from plainfit.errors import reporting_errors


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clear", action="store_true", help="delete every entry")
    parser.add_argument("--cache-dir", help="as given to train.py")
    args = parser.parse_args(argv)
    folder = cache_folder(args.cache_dir)
    entries = [path for path in folder.glob("*") if ENTRY.fullmatch(path.name)]
    sizes, in_use = {path: path.stat().st_size for path in entries}, []
    for path in entries if args.clear else []:
        try:
            path.unlink()
        except PermissionError:  # Windows deletes no file that a run has open
            in_use.append(sizes.pop(path))
    print(f"{folder}: {sum(sizes.values()) / 2**20:.0f} MiB{' cleared' if args.clear else ''}")
    if in_use:
        print(f"{len(in_use)} files of {sum(in_use) / 2**20:.0f} MiB are in use or protected, and stay")


if __name__ == "__main__":
    with reporting_errors():
        main()
