"""Wrote format_2.zip, when run in an empty folder with a checkout of commit ff8a741 and its tests on PYTHONPATH."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import train as train_script
from helpers import TINY, draw_set, on_call, options

FLAGS = f"{TINY} --model-kwargs widths=[4,8] --batch-size 6 --ema --mixup 0.4 --eval-metric steady_loss --epochs 3"

draw_set(Path("data"), 10)
train_script.main(options(f"{FLAGS} --output-dir whole", "data"))

on_call(sys.modules["builtins"], train_script, "compute_loss", 6, lambda: os.kill(os.getpid(), signal.SIGTERM))
with suppress(SystemExit):
    train_script.main(options(f"{FLAGS} --output-dir stopped", "data"))

Path("about.json").write_text(json.dumps({"flags": FLAGS}))
for bulky in [*Path().glob("*/*.prev.pth"), *Path().glob("*/report.html"), Path("whole/checkpoint.pth")]:
    bulky.unlink()
shutil.make_archive(sys.argv[1], "zip")
