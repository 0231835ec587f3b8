"""--model auto and --fold all on small real sets, beside the default, another checkout and fastai. Linux only.

    python benchmarks/transfer.py SUITE WORK [SET:RECIPE[:CHECK] ...] [--other CHECKOUT] [--fastai PACKAGES]

SUITE has a folder with train/ and test/ for each set, and WORK keeps the runs. Recipes are those of RECIPES below,
`other` (the auto of another checkout), `fastai` and `fastai16` (smaller batches). A check, `unfamiliar` or `int8`,
takes the recipe's finished run. PACKAGES is a folder that fastai was installed into with pip's --target.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from timing import ROOT, absolute, linked_subset, timed

FROZEN = "--model grid_small_patch14_dinov2 --img-size 126 --crop-mode squash --freeze-backbone --no-aug"
RECIPES = {
    "default": "",
    "auto": "--model auto",
    "auto1": "--model auto --seed 1",
    "auto_folds": "--model auto --folds 5 --fold all",
    "frozen": FROZEN,
    "frozen_folds": f"{FROZEN} --folds 5 --fold all",
}
FASTAI_BATCH_SIZES = {"fastai": 64, "fastai16": 16}  # its default gives these sets only three steps an epoch
TEST_SCORE = r"Test set +\S+ ([\d.]+)%"


def train(args: argparse.Namespace, name: str, recipe: str) -> None:
    data, out = args.suite / name, args.work / f"{name}_{recipe}"
    if recipe in FASTAI_BATCH_SIZES:
        words = f"{ROOT}/benchmarks/fastai_peer.py 9 {data}/train {data}/test {FASTAI_BATCH_SIZES[recipe]}"
        run = timed(words, PYTHONPATH=str(args.fastai))
        return print(f"{name}, {recipe}: {run.last(TEST_SCORE):.1f}% in {run.duration}", flush=True)
    flags = f"--data {data}/train --test-path {data}/test --device cpu --output-dir {out} --cache-dir {out}_cache"
    if recipe == "other":
        run = timed(f"train.py {flags} {RECIPES['auto']}", cwd=args.other)
    else:
        run = timed(f"train.py {flags} {RECIPES[recipe]}")
    Path(f"{out}.log").write_text(run.text)
    test, model = json.loads((out / "test.json").read_text()), re.findall(r"Model: (.*)", run.text)[0]
    if (out / "folds.json").exists():
        own_score = f"pooled {json.loads((out / 'folds.json').read_text())['top1']:.1f}%"
    else:
        own_score = f"held out {json.loads((out / 'log.txt').read_text().splitlines()[-1])['best_top1']:.1f}%"
    scores = f"test {test['top1']:.1f}%, calibration error {test['ece']:.1f}, {own_score}"
    print(f"{name}, {recipe}: {scores}, in {run.duration} and {run.peak_mib:.0f} MiB; {model}", flush=True)


def int8(args: argparse.Namespace, name: str, recipe: str) -> None:
    out = args.work / f"{name}_{recipe}"
    table = timed(f"export.py {out} {out}.onnx --int8").text
    score = timed(f"evaluate.py {out}.onnx {args.suite}/{name}/test").last(r"top-1:? ([\d.]+)%")
    before = json.loads((out / "test.json").read_text())["top1"]
    rows = "; ".join(" ".join(row.split()) for row in re.findall(r"(?m)^(?:float32|int8) +[\d.]+ +\d+", table))
    print(f"{name}, {recipe}: test {before:.1f}% in float32, {score:.1f}% in int8 (MB and img/s: {rows})", flush=True)


def unfamiliar(args: argparse.Namespace, name: str, recipe: str) -> None:
    """Also gives the speed of prediction."""
    with tempfile.TemporaryDirectory() as scratch:
        for data in args.suite.iterdir():
            linked_subset(data / "test", Path(scratch, data.name), 100 // len(list(data.glob("test/*"))))
        run = timed(f"predict.py {args.work}/{name}_{recipe} {scratch} --unfamiliar --device cpu")
        rows = [(at, line) for at, line in run.lines if line.startswith(scratch)]
        own = [",true," in line for _, line in rows if line.startswith(f"{scratch}/{name}/")]
        foreign = [",true," in line for _, line in rows if not line.startswith(f"{scratch}/{name}/")]
    shares = (
        f"{sum(foreign) / len(foreign):.1%} of {len(foreign)} foreign images and {sum(own) / len(own):.1%} of its own"
    )
    print(
        f"{name}, {recipe}: --unfamiliar flags {shares}; {len(rows) / (rows[-1][0] - rows[0][0]):.0f} img/s", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=absolute)
    parser.add_argument("work", type=absolute)
    parser.add_argument("rows", nargs="*", metavar="SET:RECIPE", help="default: auto and auto1 on every set")
    parser.add_argument("--other", type=absolute, metavar="CHECKOUT")
    parser.add_argument("--fastai", type=absolute, metavar="PACKAGES")
    arguments = parser.parse_intermixed_args()
    every_set = [f"{data.name}:{job}" for data in sorted(arguments.suite.iterdir()) for job in ("auto", "auto1")]
    for row in arguments.rows or every_set:
        set_name, job, check = [*row.split(":"), "train"][:3]
        {"train": train, "unfamiliar": unfamiliar, "int8": int8}[check](arguments, set_name, job)
