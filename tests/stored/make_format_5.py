"""Wrote format_5.zip, when run in an empty folder with a checkout of commit c694e57 and its tests on PYTHONPATH."""

import json
import os
import shutil
import signal
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

import train as train_script
from helpers import TINY, Killed, draw_parts, draw_set, on_call, raising, train
from listings import write
from plainfit.models import models
from plainfit.training import ending

SMALL = f"{TINY} --model-kwargs widths=[4,8] --batch-size 6 --epochs 3"
ONE_CLASS = "--model auto --img-size 28 --amp false --device cpu"
RUNS = {  # the data, the flags, and the batch in which the run is stopped
    "plain": ("data", f"{SMALL} --test-path test --ema --mixup 0.4", 7),
    "given": ("given", SMALL, 7),
    "amended": ("data", f"{SMALL} --test-path test --amend fixes.csv more", 8),
    "folds": ("data", f"{SMALL} --test-path test --epochs 2 --folds 2 --fold all --amend more", 13),
    "shards": ("shards", f"{SMALL} --test-path test", 7),
    "one_class": ("parts", f"{ONE_CLASS} --test-path later", None),
}

draw_set(Path("data"), 10), draw_set(Path("more"), 2, seed=2), draw_set(Path("test"), 2, seed=3)
for image in sorted(Path("data/red").iterdir()):  # saved again: some are copies of held-out images, and must not train
    Path("more/red", f"again_{image.name}").write_bytes(image.read_bytes() + b"\0")
write("fixes.csv", "path,label", "data/blue/blue0_1.png,green", "data/green/green0_2.png,_leave_out")

draw_set(Path("given/train"), 8, seed=4), draw_set(Path("given/val"), 3, seed=5), shutil.copytree("test", "given/test")
for number, part in enumerate(["val", "val", "test"]):  # this format leaves their originals out of training
    shutil.copy(f"given/train/red/red4_{number}.png", f"given/{part}/red/copy{number}.png")

Path("shards").mkdir()
for number in range(2):
    with tarfile.open(f"shards/{number}.tar", "w") as archive:
        for image in sorted(Path("data").glob("*/*"), key=lambda path: path.name[-5])[number::2]:
            archive.add(image, image.name)
            archive.add(write("label", image.parent.name), f"{image.stem}.cls")
os.remove("label")

draw_parts(Path("parts/good"), 12), draw_parts(Path("later/good"), 3, seed=1)
draw_parts(Path("later/spotted"), 3, (20, 20, 20))


def shrink_dinov2(patch):
    """Its checkpoint stores these arguments, and so opens without a stand-in."""
    build, shape_arguments = models.build, train_script.classifiers.shape_arguments
    tiny = {"embed_dim": 6, "depth": 1}
    patch.setattr(train_script.classifiers, "shape_arguments", lambda *args: shape_arguments(*args) | tiny)
    patch.setattr(models, "build", lambda name, kwargs, classes, **_: build(name, kwargs, classes))


for name, (data, flags, stop_at) in RUNS.items():
    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit, Killed):
        if name == "one_class":
            shrink_dinov2(patch)
        train(data, f"{name}_whole", flags)
        if name == "one_class":
            on_call(patch, ending, "finish_training", 1, raising(Killed()))
        else:
            on_call(patch, train_script, "compute_loss", stop_at, lambda: os.kill(os.getpid(), signal.SIGTERM))
        train(data, f"{name}_stopped", flags)

Path("about.json").write_text(json.dumps({name: run[:2] for name, run in RUNS.items()}))
for bulky in [*Path().rglob("*.prev.pth"), *Path().rglob("report.html")]:
    bulky.unlink()
shutil.make_archive(sys.argv[1], "zip")
