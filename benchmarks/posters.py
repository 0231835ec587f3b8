"""Several labels an image: the movie posters, beside fastai's default recipe. Linux only.

    python benchmarks/posters.py POSTERS --fastai PACKAGES

POSTERS is a clone of laxmimerit/Movies-Poster_Dataset. Both sides get the same fixed subset of its train.csv.
"""

import argparse
import ast
import csv
import hashlib
import tempfile
from pathlib import Path

from timing import ROOT, absolute, timed


def write_subsets(posters: Path, work: Path, train_images: int, test_images: int) -> None:
    with (posters / "train.csv").open() as file:
        rows = [(posters / f"Images/{row['Id']}.jpg", ast.literal_eval(row["Genre"])) for row in csv.DictReader(file)]
    rows.sort(key=lambda row: hashlib.sha1(row[0].name.encode()).digest())
    genres = [genre for _, own in rows[:train_images] for genre in own]
    common = {genre for genre in genres if genres.count(genre) >= 5}  # fastai fails on a label that training lacks
    rows = [(path, "|".join(genre for genre in own if genre in common)) for path, own in rows if common & {*own}]
    for name, part in (("train", rows[:train_images]), ("test", rows[-test_images:])):
        with (work / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "labels"), *part])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("posters", type=absolute)
    parser.add_argument("--fastai", type=absolute, required=True, metavar="PACKAGES")
    parser.add_argument("--images", type=int, nargs=2, default=[400, 400], metavar=("TRAIN", "TEST"))
    parser.add_argument("--epochs", type=int, default=3, help="of fastai's fine_tune, after its one on the head")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        write_subsets(args.posters, Path(work), *args.images)
        flags = (
            f"--data {work}/train.csv --test-path {work}/test.csv --multi-label --device cpu --cache-dir {work}/cache"
        )
        peer = f"{ROOT}/benchmarks/fastai_peer.py {args.epochs} {work}/train.csv {work}/test.csv"
        for name, words, packages in (
            ("fastai", peer, args.fastai),
            ("fastai with batches of 16", f"{peer} 16", args.fastai),
            ("plainfit", f"train.py {flags} --epochs {args.epochs} --output-dir {work}/run", ROOT),
        ):
            run = timed(words, PYTHONPATH=str(packages))
            score = run.last(r"Test set +mAP: ([\d.]+)")
            print(f"{name}: mAP {score:.1f}% in {run.duration}", flush=True)
