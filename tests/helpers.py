"""Generated images, and ways to run the real scripts: in this process, or as a user would."""

import csv
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from PIL import Image

import config
import evaluate as evaluate_script
import export
import plainfit
import predict as predict_script
import train as train_script
from forking import run_forked
from plainfit.data.image_set import Names, Source
from plainfit.data.sources import Exclusion, open_images
from plainfit.runs import run_table

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}
TINY = "--model plainnet --model-kwargs widths=[8,16] --pretrained false --img-size 16 --batch-size 8 --lr 0.02"
TINY += " --amp false --device cpu --epochs 2"
# Everything that is random or has state.
EVENTFUL = f"{TINY} --grad-accum-steps 2 --batch-size 3 --mixup 0.4 --cutmix 1 --drop 0.2 --ema --reprob 0.3"
EVENTFUL += " --aa rand-m5 --log-interval 2"
# The environment of a test that is marked `hub`. It uses the user's own cache of models, which conftest.py hides.
ONLINE = {"HF_HUB_OFFLINE": "0", "HF_HOME": huggingface_hub.constants.HF_HOME}
ALWAYS_SAVE = "--checkpoint-minutes 1e-9"


class Killed(BaseException):
    pass


def on_call(patch, owner, name, number, action):
    """Do `action` just before the `number`-th call of a function."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, counted)


def raising(error):
    def action():
        raise error

    return action


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("[!.]*.*")}


def picture(colour, rng, size=None):
    height, width = size or rng.integers(20, 44, 2)
    return Image.fromarray(np.clip(rng.normal(colour, 30, (height, width, 3)), 0, 255).astype(np.uint8))


def draw_set(folder, per_class, seed=0, colours=COLOURS):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for i in range(per_class):
            picture(colour, rng).save(folder / name / f"{Path(name).name}{seed}_{i}.png")
    return folder


def options(flags="", data="unused"):
    return config.parse(["--data", str(data), *shlex.split(flags)])


def train(data, out, flags=TINY):
    train_script.main(options(f"{flags} --output-dir '{out}'", data))
    return out


def evaluate(capsys, *words):
    capsys.readouterr()
    evaluate_script.main(evaluate_script.parse_args([*map(str, words), "--json", "--device", "cpu"]))
    return json.loads(capsys.readouterr().out)


def predict(capsys, *words):
    """(exit status, rows)"""
    capsys.readouterr()
    status = predict_script.main(predict_script.parse_args([*map(str, words), "--format", "jsonl"]))
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def command(script, words, processes=0, launcher=""):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    torchrun += shlex.split(launcher or f"--master-addr 127.0.0.1 --master-port {free_port()}")
    return [sys.executable, *(torchrun if processes else []), str(ROOT / script), *shlex.split(words)]


def environment(**own):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT)} | own


def start(script, words, processes=0, launcher="", **env):
    """A real launch, for what depends on torchrun or on a new interpreter."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    launch = command(script, words, processes, launcher)
    return subprocess.Popen(launch, env=environment(**env), start_new_session=True, **pipes)


def finish(process, status=0):
    """(stdout, stderr). A status of None accepts any failure."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, err
    return out, err


def run(script, words, processes=0, status=0, **env):
    """As `finish(start(...))`, but forked where the system can, with the variables that torchrun would set."""
    if sys.platform != "linux":
        return finish(start(script, words, processes, **env), status)
    job = {
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    job = {name: str(value) for name, value in job.items()} | {"OMP_NUM_THREADS": "1"}
    ranks = [environment(**job | env, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(processes)]
    found, out, err = run_forked([str(ROOT / script), *shlex.split(words)], ranks or [environment(**env)])
    assert found != 0 if status is None else found == status, err
    return out, err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def history(folder):
    return [json.loads(line) for line in (folder / "log.txt").read_text().splitlines()]


def saved(folder, name="checkpoint.pth"):
    return torch.load(folder / name, weights_only=True)


def assert_same_run(one, other):
    assert (one / "log.txt").read_text() == (other / "log.txt").read_text()
    for name in ("checkpoint.pth", "best.pth"):
        torch.testing.assert_close(saved(one, name)["model"], saved(other, name)["model"], rtol=0, atol=0)
    live = [saved(folder)["training"]["live_model"] for folder in (one, other)]
    torch.testing.assert_close(*live, rtol=0, atol=0)


BARE = ["--model", "plainnet", "--model-kwargs", "widths=[8,16]", "--img-size", 16, "--crop-mode", "squash"]
ONE_EPOCH = f"{TINY} --epochs 1"
PIXELS = np.zeros((2, 2, 3), np.uint8)


def noisy(rng, images, classes):
    labels = rng.integers(classes, size=images)
    return torch.tensor(rng.normal(size=(images, classes)) + np.eye(classes)[labels]).round(decimals=1).float(), labels


def listed(labels, groups=None):
    classes = list(map(str, range(labels.shape[1] if labels.ndim == 2 else labels.max() + 1)))
    source = Source("set", Names(map(str, range(len(labels)))), labels, classes, np.zeros((len(labels), 2), np.int64))
    source.groups = groups
    return source


def open_source(location, cfg):
    with Exclusion(cfg.exclude) as exclusion:
        table = open_images(location, cfg, exclusion, training=False)
    return table.source(np.flatnonzero(table.split != "none"))


def splits_of(data, flags=""):
    cfg = options(flags, data)
    return run_table.for_new_run(cfg, allows_one_class=cfg.model == "auto")


def rows_of(file):
    with open(file, newline="", encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def scene(seed, size=(160, 120)):
    """Like a photo, it has detail at every scale."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 10, 30)]
    return Image.fromarray(np.mean([layer.resize(size) for layer in layers], axis=0).astype(np.uint8))


def fixed_view(folder, count):
    """One scene, with a small spot in another place each time."""
    for number in range(count):
        pixels, name = np.array(scene(0)), "ab"[number % 2]
        pixels[10 + 3 * number :, 10 + 4 * number :][:6, :6] = 255 * (number % 2)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def copy_of_project(folder):
    for pattern in ("*.py", "*.yaml", "*.toml", "*.txt", "README.md"):
        for file in ROOT.glob(pattern):
            shutil.copy(file, folder)
    for name in ("configs", "plainfit"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def run_export(*words):
    export.main(export.parse_args(list(map(str, words))))


def assert_same_history(one, other, but_for=()):
    for line, expected in zip(history(one), history(other), strict=True):
        assert line.pop("test_top5") is expected.pop("test_top5") is None
        line |= {key: expected[key] for key in but_for}
        assert line == pytest.approx(expected, rel=2e-3, abs=1e-4)  # another processor rounds differently


def held_out_names(folder):
    return [Path(row).name for row in (folder / "val_split.csv").read_text().splitlines()]


def apply_edit(folder, page, heading):
    """The diff below that heading of a page of the manual."""
    edit = re.search(rf"(?s)# {heading}.*?```diff\n(.*?)```", page.read_text())[1]
    for name, *lines in (part.splitlines(keepends=True) for part in re.split(r"(?m)^--- ", edit)[1:]):
        file = folder / name.strip()
        for hunk in filter(None, re.split(r"(?m)^@@.*\n", "".join(lines))):
            old, new = (re.sub(r"(?m)^.", "", re.sub(rf"(?m)^[{sign}].*\n", "", hunk)) for sign in "+-")
            assert file.read_text().count(old) == 1
            file.write_text(file.read_text().replace(old, new))
    (folder / "wandb.py").write_text(WANDB)
    return folder


# A stand-in, which notes each call's run and step beside itself.
WANDB = """
import json, pathlib, types
run = None

def init(id, **options):
    global run
    run = types.SimpleNamespace(id=id)
    json.dumps(options)

def log(figures, step):
    with pathlib.Path(__file__).with_name("tracked").open("a") as file:
        file.write(json.dumps([run.id, step, figures]) + "\\n")
"""


def tracked(folder):
    """For each run that the stand-in has seen, its (step, figures)."""
    runs = {}
    for run_id, *call in map(json.loads, (folder / "tracked").read_text().splitlines()):
        runs.setdefault(run_id, []).append(call)
    return list(runs.values())


def load(weights, device="cpu", **options):
    return plainfit.load(weights, device, **options)


def draw_parts(folder, count, spot=None, seed=0):
    """Speckled plates of 56 px, perhaps with a small spot of that colour anywhere."""
    rng = np.random.default_rng([seed, *(spot or [])])
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.array(picture(rng.normal((150, 170, 90), 6), rng, (56, 56)))
        if spot:
            top, left = 14 * rng.integers(4, size=2)
            pixels[top : top + 14, left : left + 14] = spot
        Image.fromarray(pixels).save(folder / f"{folder.name}{seed}_{number}.png")
    return folder
