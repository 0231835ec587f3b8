"""What the defaults and options do to accuracy, on real images.

python benchmarks/accuracy.py --cifar CIFAR --ants HYMENOPTERA [STUDY ...]
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from timing import absolute, linked_subset, timed

SEEDS = (0, 1, 2)


def trained(flags: str, work: Path) -> tuple[Path, list[dict[str, Any]]]:
    out = Path(tempfile.mkdtemp(dir=work))
    timed(f"train.py {flags} --output-dir {out} --cache-dir {work}/cache")
    return out, [json.loads(line) for line in (out / "log.txt").read_text().splitlines()]


def over_seeds(name: str, flags: str, key: str, work: Path) -> None:
    """The last epoch counts, since picking the best would favour the noisier setting."""
    values = [trained(f"{flags} --seed {seed}", work)[1][-1][key] for seed in SEEDS]
    print(f"{name}: {key} {mean(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})", flush=True)


def balance(args: argparse.Namespace, work: Path) -> None:
    linked_subset(args.cifar / "train", work / "data/train", [1000, 50] * 5)
    linked_subset(args.cifar / "test", work / "data/val", 200)
    flags = f"--config configs/cifar10.yaml --data {work}/data --epochs 3"
    for kind in ("none", "weights", "sampling"):
        over_seeds(f"CIFAR-10 skewed 20:1, balance {kind}", f"{flags} --balance {kind}", "test_balanced_accuracy", work)


def cache(args: argparse.Namespace, work: Path) -> None:
    """At 224 pixels these photos would be cached whole, so a smaller size is the harder test."""
    flags = f"--data {args.ants} --img-size 112 --epochs 5"
    over_seeds("Ants and bees from the cache", flags, "test_top1", work)
    over_seeds("Ants and bees at full resolution", f"{flags} --cache false --decode-scale 1000", "test_top1", work)


def second_set(args: argparse.Namespace, work: Path) -> None:
    linked_subset(args.cifar / "train", work / "data/train", 40, skip=1000)
    linked_subset(args.cifar / "test", work / "data/val", 50, skip=100)
    out, lines = trained(f"--data {work}/data --img-size 128", work)
    print(f"400 CIFAR-10 images: head fit {lines[0]['head_fit_top1']:.1f}, last epoch {lines[-1]['test_top1']:.1f}")
    unseen = linked_subset(args.cifar / "test", work / "unseen", 300, skip=700)
    scores = json.loads(timed(f"evaluate.py {out} {unseen} --json").lines[-1][1])
    errors = (
        f"{scores['ece_uncalibrated']:.1f} points, and {scores['ece']:.1f} at temperature {scores['temperature']:.2f}"
    )
    print(f"On {scores['count']} other images: top-1 {scores['top1']:.1f}, calibration error {errors}", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (balance, cache, second_set)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in ("--cifar", "--ants"):
        parser.add_argument(option, type=absolute, required=True, metavar="DIR")
    parser.add_argument("studies", nargs="*", default=list(studies), help=f"any of {', '.join(studies)}; default: all")
    arguments = parser.parse_args()
    for study in arguments.studies:
        with tempfile.TemporaryDirectory() as scratch:
            studies[study](arguments, Path(scratch))
