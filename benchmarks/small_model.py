"""The manual's route to a small model: a teacher from class names labels 200 photos, and a student learns from it.

    python benchmarks/small_model.py WORK SET ...

A SET has train/ and test/, with folders that are named for their classes in English. No training label is used.
"""

import csv
import random
import re
import sys
from pathlib import Path

from timing import absolute, timed

PILE, TEST = 200, 150
STUDENT = "--model auto --freeze-backbone false --img-size 168 --val-fraction 0"
TEST_SCORE = r"(?:Test set +)?top-1:? ([\d.]+)%"


def accuracy(model: Path, test: Path) -> float:
    """By predict.py, since a student lacks any class that its teacher never guessed."""
    table = model.with_suffix(".csv")
    timed(f"predict.py {model} {test} -o {table}")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    return 100 * sum(Path(row["path"]).parent.name == row["label"] for row in rows) / len(rows)


def compare(data: Path, work: Path) -> None:
    for part, count in (("train", PILE), ("test", TEST)):
        photos = sorted(data.glob(f"{part}/*/*.jpg"))
        for number, photo in enumerate(random.Random(0).sample(photos, min(count, len(photos)))):
            folder = work / "pile" if part == "train" else work / "test" / photo.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").symlink_to(photo)
    (work / "classes.txt").write_text("\n".join(sorted(folder.name for folder in data.glob("train/*"))))

    names = f"--data {work}/pile --class-map {work}/classes.txt --model auto --test-path {work}/test"
    training = timed(f"train.py {names} --output-dir {work}/teacher --cache-dir {work}/cache")
    labelling = timed(f"predict.py {work}/teacher {work}/pile -o {work}/guesses.csv")
    timed(f"train.py --data {work}/guesses.csv {STUDENT} --output-dir {work}/student --cache-dir {work}/cache")
    table = timed(f"export.py {work}/student {work}/small.onnx --int8").text
    rows = "; ".join(" ".join(row.split()) for row in re.findall(r"(?m)^(?:float32|int8) +[\d.]+ +\d+.*", table))
    student = accuracy(work / "small.onnx", work / "test")
    print(f"{data.name}: teacher {training.last(TEST_SCORE):.1f}%, student in int8 {student:.1f}%", flush=True)
    print(f"  MB, img/s and agreement: {rows}. Labelling the pile took {labelling.duration}.", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        compare(absolute(name), absolute(sys.argv[1]) / Path(name).name)
