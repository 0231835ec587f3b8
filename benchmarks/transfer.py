"""--model auto beside the default and fastai on small real sets, and what --unfamiliar catches. Linux only.

    python benchmarks/transfer.py SUITE WORK --fastai PACKAGES [SET:RECIPE ...]

SUITE has a folder with train/ and test/ for each set. A recipe is default, fastai, fastai16 (smaller batches), auto
or auto1 (another seed). The last two need a run of the first.
WORK keeps the runs. PACKAGES is a folder that fastai was installed into with pip's --target.
"""

import argparse
import re
import shutil
import tempfile
import threading
from pathlib import Path

from timing import ROOT, absolute, linked_subset, timed

RECIPES = {"default": "", "auto": "--model auto", "auto1": "--model auto --seed 1"}
FASTAI_BATCH_SIZES = {"fastai": 64, "fastai16": 16}  # its default gives these sets only three steps an epoch
TEST_SCORE = r"Test set +\S+ ([\d.]+)%"


def train(args: argparse.Namespace, name: str, recipe: str) -> None:
    data, out = args.suite / name, args.work / f"{name}_{recipe}"
    if recipe in FASTAI_BATCH_SIZES:
        words = f"{ROOT}/benchmarks/fastai_peer.py 9 {data}/train {data}/test {FASTAI_BATCH_SIZES[recipe]}"
        run = timed(words, PYTHONPATH=str(args.fastai))
        return print(f"{name}, {recipe}: {run.last(TEST_SCORE):.1f}% in {run.duration}", flush=True)
    flags = f"--data {data}/train --test-path {data}/test --device cpu --output-dir {out} --cache-dir {out}_cache"
    default_time, early = args.work / f"{name}_default.seconds", Path(f"{out}_early.pth")
    if recipe != "default":
        half = float(default_time.read_text()) / 2
        threading.Timer(half, shutil.copy, (out / "best.pth", early)).start()
    run = timed(f"train.py {flags} {RECIPES[recipe]}")
    Path(f"{out}.log").write_text(run.text)
    model = re.findall(r"Model: (.*)", run.text)[0]
    print(f"{name}, {recipe}: {run.last(TEST_SCORE):.1f}% in {run.duration}; {model}", flush=True)
    if recipe == "default":
        default_time.write_text(str(run.seconds))
    elif early.exists():
        score = timed(f"evaluate.py {early} {data}/test --device cpu").last(r"top-1:? ([\d.]+)%")
        print(f"  on disk after {half:.0f} s, half of the default's time: {score:.1f}%", flush=True)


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
    parser.add_argument("rows", nargs="*", metavar="SET:RECIPE", help="also SET:RECIPE:unfamiliar; default: all")
    parser.add_argument("--fastai", type=absolute, required=True, metavar="PACKAGES")
    arguments = parser.parse_intermixed_args()
    everything = [*RECIPES, *FASTAI_BATCH_SIZES, "default:unfamiliar", "auto:unfamiliar"]
    for row in arguments.rows or [
        f"{data.name}:{job}" for data in sorted(arguments.suite.iterdir()) for job in everything
    ]:
        set_name, job, *check = row.split(":")
        (unfamiliar if check else train)(arguments, set_name, job)
