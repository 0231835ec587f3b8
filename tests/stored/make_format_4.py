"""Wrote format_4.zip, when run in an empty folder with a checkout of commit f17b531 and its tests on PYTHONPATH."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from extras import pile, siglip

import models
import train as train_script
from helpers import COLOURS, TINY, Killed, draw_set, on_call, raising, train
from listings import write

SMALL = f"{TINY} --model-kwargs widths=[4,8] --batch-size 6 --epochs 3 --test-path test"
RUNS = {  # the data, the flags, and the batch in which the run is stopped
    "plain": ("data", f"{SMALL} --ema --mixup 0.4", 7),
    "amended": ("data", f"{SMALL} --amend fixes.csv more", 8),
    "folds": ("data", f"{SMALL} --epochs 2 --folds 2 --fold all --amend more", 13),
    "pile": ("pile", "--model auto --class-map classes.txt --test-path test --amp false --device cpu", None),
}

draw_set(Path("data"), 10), draw_set(Path("more"), 2, seed=2), draw_set(Path("test"), 2, seed=3)
for image in sorted(Path("data/red").iterdir()):  # saved again: some are copies of held-out images, and must not train
    Path("more/red", f"again_{image.name}").write_bytes(image.read_bytes() + b"\0")
write("fixes.csv", "path,label", "data/blue/blue0_1.png,green", "data/green/green0_2.png,_leave_out")
write("classes.txt", *COLOURS)
Path("pile").mkdir()
for number, image in enumerate(sorted(Path("more").glob("*/[!a]*"))):
    shutil.copy(image, f"pile/{number}.png")


def shrink_siglip(patch):
    """Its checkpoint stores these arguments, and so opens without a stand-in."""
    build, shape_arguments = models.build, models.shape_arguments
    patch.setattr(models, "shape_arguments", lambda *args: shape_arguments(*args) | {"embed_dim": 12, "depth": 1})
    patch.setattr(models, "build", lambda name, kwargs, classes, **_: build(name, kwargs, classes))
    patch.setattr(siglip, "embed_texts", lambda texts: torch.eye(len(texts), 12))


for name, (data, flags, stop_at) in RUNS.items():
    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit, Killed):
        if name == "pile":
            shrink_siglip(patch)
        train(data, f"{name}_whole", flags)
        if name == "pile":
            on_call(patch, pile, "write_results", 1, raising(Killed()))
        else:
            on_call(patch, train_script, "compute_loss", stop_at, lambda: os.kill(os.getpid(), signal.SIGTERM))
        train(data, f"{name}_stopped", flags)

Path("about.json").write_text(json.dumps({name: run[:2] for name, run in RUNS.items()}))
for bulky in [*Path().rglob("*.prev.pth"), *Path().rglob("report.html")]:
    bulky.unlink()
shutil.make_archive(sys.argv[1], "zip")
