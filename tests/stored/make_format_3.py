"""Wrote format_3.zip, when run in an empty folder with a checkout of commit f6d4274 and its tests on PYTHONPATH."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import train as train_script
from helpers import TINY, draw_set, on_call, options
from listings import write

FLAGS = f"{TINY} --model-kwargs widths=[4,8] --batch-size 6 --epochs 3 --amend dropped.csv --amend sorted mail/x.csv"

draw_set(Path("data"), 6), draw_set(Path("sorted"), 4, seed=2), draw_set(Path("new"), 1, seed=3)
write("dropped.csv", "path,label", "data/red/red0_1.png,blue")
rows = ["red0_0.png,green,false", "new/red/red3_0.png,red,true", "new/blue/blue3_0.png,Blue,false"]
write("mail/x.csv", "path,label,unsure", *rows)
train_script.main(options(f"{FLAGS} --output-dir whole", "data"))

on_call(sys.modules["builtins"], train_script, "compute_loss", 7, lambda: os.kill(os.getpid(), signal.SIGTERM))
with suppress(SystemExit):
    train_script.main(options(f"{FLAGS} --output-dir stopped", "data"))

Path("about.json").write_text(json.dumps({"flags": FLAGS}))
for bulky in [*Path().glob("*/*.prev.pth"), *Path().glob("*/report.html"), Path("whole/checkpoint.pth")]:
    bulky.unlink()
shutil.make_archive(sys.argv[1], "zip")
