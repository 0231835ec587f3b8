"""What the benchmarks share: timing a whole process, and making image sets."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = "-m torch.distributed.run --master-addr 127.0.0.1 --master-port 29577 --nproc-per-node"


@dataclass
class Timed:
    seconds: float
    peak_mib: float  # of the largest process
    lines: list[tuple[float, str]]  # stdout and stderr, each with the second at which it came
    cpu_seconds: float

    def numbers(self, pattern: str) -> list[tuple[float, float]]:
        """(second, value) for each line that matches."""
        return [(at, float(found[1])) for at, line in self.lines if (found := re.search(pattern, line))]

    def last(self, pattern: str) -> float:
        return self.numbers(pattern)[-1][1]

    @property
    def duration(self) -> str:
        return f"{self.seconds:.0f} s ({self.cpu_seconds:.0f} s of CPU)"

    @property
    def text(self) -> str:
        return "".join(line for _, line in self.lines)


def timed(words: str, cwd: Path = ROOT, limit: float = 1e6, until: str = "", **env: str) -> Timed:
    """Run `python <words>`, and kill it after `limit` seconds. A line that matches `until` ends it well."""
    began = time.perf_counter()
    command = [sys.executable, "-u", *shlex.split(words)]
    env = os.environ | {"PYTHONPATH": str(cwd)} | env
    pipes: dict = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=env, preexec_fn=os.setpgrp, **pipes) as job:
        killer = threading.Timer(limit, os.killpg, (job.pid, signal.SIGKILL))
        killer.start()
        lines, has_arrived = [], False
        try:
            for line in job.stdout or []:
                lines.append((time.perf_counter() - began, line))
                if has_arrived := bool(until and re.search(until, line)):
                    os.killpg(job.pid, signal.SIGKILL)
                    break
        except KeyboardInterrupt:  # it does not reach the job's own process group
            os.killpg(job.pid, signal.SIGKILL)
            raise
        finally:
            killer.cancel()
        _, status, usage = os.wait4(job.pid, 0)
    result = Timed(time.perf_counter() - began, usage.ru_maxrss / 1024, lines, usage.ru_utime + usage.ru_stime)
    if status and not has_arrived:
        sys.exit(f"python {words} {'ran out of time' if result.seconds > limit else 'failed'}:\n{result.text[-3000:]}")
    return result


def absolute(path: str) -> Path:
    return Path(path).resolve()


def linked_subset(source: Path, target: Path, per_class: int | list[int], skip: int = 0) -> Path:
    """Links to the first images of each class folder."""
    for number, folder in enumerate(sorted(path for path in source.iterdir() if path.is_dir())):
        (target / folder.name).mkdir(parents=True)
        count = per_class if isinstance(per_class, int) else per_class[number]
        for file in sorted(folder.iterdir())[skip : skip + count]:
            (target / folder.name / file.name).symlink_to(file)
    return target


def by_wordnet_id(samples: Path, target: Path) -> Path:
    """Class folders for the ImageNet sample photos, which are named like n01440764_tench.JPEG."""
    for file in samples.glob("n*.JPEG"):
        (target / file.name[:9]).mkdir(parents=True, exist_ok=True)
        (target / file.name[:9] / file.name).symlink_to(file)
    return target


def noise_set(root: Path, images: int, size: int) -> Path:
    rng = np.random.default_rng(0)
    for split, count in (("train", images), ("val", 16)):
        for i in range(count):
            (root / split / str(i % 2)).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(100 * (i % 2), 156 + 100 * (i % 2), (size, size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / split / str(i % 2) / f"{i}.jpg")
    return root
