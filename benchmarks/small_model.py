"""The manual's route to a small model: a teacher from class names labels 200 photos, and a student learns from it.

    python benchmarks/small_model.py WORK SET ...

A SET has train/ and test/, with folders that are named for their classes in English. No training label is used.
"""

import csv
import random
import sys
from pathlib import Path

from timing import absolute, timed

PILE, TEST = 200, 150
STUDENT = "--model auto --freeze-backbone false --img-size 168 --val-fraction 0"


def describe(model: Path, test: Path) -> str:
    """Scored from predict.py's rows, since a student lacks any class that its teacher never guessed."""
    table = model.with_suffix(".csv")
    start_up = timed(f"predict.py {model} {next(test.glob('*/*'))}")
    labelling = timed(f"predict.py {model} {test} -o {table}")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    rate = (len(rows) - 1) / (labelling.seconds - start_up.seconds)
    return f"{right / len(rows):.1%}, {model.stat().st_size / 1e6:.0f} MB, {rate:.1f} img/s"


def compare(data: Path, work: Path) -> None:
    for part, count in (("train", PILE), ("test", TEST)):
        photos = sorted(data.glob(f"{part}/*/*.jpg"))
        for number, photo in enumerate(random.Random(0).sample(photos, min(count, len(photos)))):
            folder = work / "pile" if part == "train" else work / "test" / photo.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").symlink_to(photo)
    (work / "classes.txt").write_text("\n".join(sorted(folder.name for folder in data.glob("train/*"))))

    cache = f"--cache-dir {work}/cache"
    timed(
        f"train.py --data {work}/pile --class-map {work}/classes.txt --model auto --output-dir {work}/teacher {cache}"
    )
    timed(f"predict.py {work}/teacher {work}/pile -o {work}/guesses.csv")
    timed(f"train.py --data {work}/guesses.csv {STUDENT} --output-dir {work}/student {cache}")
    for name, flags in (("teacher", ""), ("student", "--int8")):
        timed(f"export.py {work}/{name} {work}/{name}.onnx {flags}")
        print(f"{data.name}, {name}: {describe(work / f'{name}.onnx', work / 'test')}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        compare(absolute(name), absolute(sys.argv[1]) / Path(name).name)
