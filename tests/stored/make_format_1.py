"""Wrote format_1.zip, when run in an empty folder with a checkout of commit cb6e849 and its tests on PYTHONPATH."""

import ast
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from PIL import Image

import export
import train as train_script
from helpers import ROOT, TINY, draw_set, options

FLAGS = f"{TINY} --model-kwargs widths=[4,8] --batch-size 6 --ema --mixup 0.4 --cutmix 1 --mixup-mode elem --reprob 0.5"

# Today's rules would validate on Testing/, and keep the re-saved copies on one side.
draw_set(Path("data/Training"), 6)
draw_set(Path("data/Testing"), 1, seed=1)
for image in sorted(Path("data/Training").glob("*/*.png")):
    Image.open(image).resize((16, 16)).save(image)
    Image.open(image).save(image.with_suffix(".bmp"))
train_script.main(options(f"{FLAGS} --output-dir whole", "data"))
export.main(export.parse_args(["whole", "model.onnx"]))

compute_loss, calls = train_script.compute_loss, []


def stopping_in_epoch_2(*arguments):
    calls.append(None)
    if len(calls) == 7:
        os.kill(os.getpid(), signal.SIGTERM)
    return compute_loss(*arguments)


train_script.compute_loss = stopping_in_epoch_2
with suppress(SystemExit):
    train_script.main(options(f"{FLAGS} --output-dir stopped", "data"))

names = {}
for script in ROOT.glob("*.py"):
    tree = ast.parse(script.read_text())
    scopes = [("", tree), *((f"{node.name}.", node) for node in tree.body if isinstance(node, ast.ClassDef))]
    for prefix, scope in scopes:
        for node in scope.body:
            if isinstance(node, ast.FunctionDef):
                names[f"{script.stem}:{prefix}{node.name}"] = [argument.arg for argument in node.args.args]
            elif isinstance(node, ast.ClassDef):
                names[f"{script.stem}:{node.name}"] = None
            elif isinstance(node, ast.Assign | ast.AnnAssign) and not prefix:
                for target in ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target):
                    names |= {f"{script.stem}:{target.id}": None} if isinstance(target, ast.Name) else {}
Path("about.json").write_text(json.dumps({"flags": FLAGS, "names": names}))
shutil.copy(ROOT / "train.py", "old_train.py")
for bulky in [*Path().glob("*/*.prev.pth"), *Path().glob("*/report.html"), Path("whole/checkpoint.pth")]:
    bulky.unlink()
shutil.make_archive(sys.argv[1], "zip")
