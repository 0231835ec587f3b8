"""Kill a 2-process run at random moments, and check that it ends bit-identical to an unbroken one. Linux only.

    python benchmarks/soak.py [KILLS]

Each kill -9 hits one rank or both, in the first half second of work: in a step, a save, a validation or the start-up.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from timing import ROOT, TORCHRUN, noise_set, timed

FLAGS = "--model plainnet --model-kwargs widths=[16,32] --pretrained false --img-size 32 --batch-size 6 --device cpu"
FLAGS += " --grad-accum-steps 2 --mixup 0.4 --cutmix 1 --drop 0.2 --ema --reprob 0.3 --aa rand-m5"


def kill_once(words: str, rng: random.Random) -> None:
    command = [sys.executable, *words.split(), "--workers", str(rng.randrange(3)), "--checkpoint-minutes", "0.001"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as launch:
        assert launch.stderr and any(line.startswith("Device:") for line in launch.stderr), "the run did not start"
        time.sleep(rng.uniform(0, 0.6))
        ranks = Path(f"/proc/{launch.pid}/task/{launch.pid}/children").read_text().split()
        for rank in rng.sample(ranks, rng.choice([1, 2])):
            os.kill(int(rank), signal.SIGKILL)
        launch.communicate(timeout=60)
    assert launch.returncode != 0


def main(work: Path, kills: int) -> None:
    data = noise_set(work / "data", 130, 40)
    words = f"{TORCHRUN} 2 train.py --data {data} --cache-dir {work}/cache {FLAGS} --epochs {3 * kills} --output-dir"
    timed(f"{words} {work}/whole")
    rng, log = random.Random(0), work / "broken/log.txt"
    for kill in range(1, kills + 1):
        kill_once(f"{words} {work}/broken", rng)
        print(f"kill {kill}: {len(log.read_text().splitlines()) if log.exists() else 0} epochs logged", flush=True)
    timed(f"{words} {work}/broken")
    assert log.read_text() == (work / "whole/log.txt").read_text()
    for name in ("checkpoint.pth", "best.pth"):
        whole, broken = (torch.load(work / run / name) for run in ("whole", "broken"))
        live = [content.get("training", {}).get("live_model") for content in (whole, broken)]
        torch.testing.assert_close((whole["model"], live[0]), (broken["model"], live[1]), rtol=0, atol=0)
    print(f"After {kills} kills, the weights, the moving average, best.pth and log.txt are bit-identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 50)
