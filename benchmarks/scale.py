"""How time and memory grow with the number of images. Linux only.

python benchmarks/scale.py [CIFAR]    # without it, only the long folder and table
"""

import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

from timing import absolute, linked_subset, timed

LISTED, TABLE_ROWS = 1_300_000, 1_000_000


def tenfold(cifar: Path, work: Path) -> None:
    for per_class in (500, 5000):
        data = work / str(per_class)
        linked_subset(cifar / "train", data / "train", per_class)
        linked_subset(cifar / "test", data / "val", per_class // 10)
        flags = f"--config configs/cifar10.yaml --epochs 1 --log-interval 4 --cache-dir {work}/cache"
        run = timed(f"train.py {flags} --data {data} --output-dir {data}/run")
        rate = median(rate for _, rate in run.numbers(r"(\d+) img/s"))
        print(f"train.py, {10 * per_class} images: {1e6 / rate:.0f} us an image in the loop, {run.peak_mib:.0f} MiB")
        run = timed(f"predict.py {data}/run {data}/train")
        rate = len(run.lines) / (run.lines[-1][0] - run.lines[0][0])
        print(f"predict.py, {10 * per_class} images: {1e6 / rate:.0f} us an image, {run.peak_mib:.0f} MiB", flush=True)


def private_mib() -> float:
    return sum(map(int, re.findall(r"Private_\w+: +(\d+)", Path("/proc/self/smaps_rollup").read_text()))) / 1024


def list_and_read(folder: str) -> None:
    import config
    from plainfit.data.layouts import read_for_evaluation

    began = time.perf_counter()
    table = read_for_evaluation(folder, config.parse(["--data", folder]))
    source = table.source(table.rows("test"))
    print(f"Listed {len(source)} files in {time.perf_counter() - began:.0f} s")
    print(f"A spawned worker is sent {len(pickle.dumps(source)) / 2**20:.0f} MiB", flush=True)

    def worker() -> None:
        for row in range(len(source)):
            source.read(row)
        print(f"A forked worker that has read every name holds {private_mib():.0f} MiB of its own")

    multiprocessing.get_context("fork").Process(target=worker).start()


def long_listing(work: Path) -> None:
    for label in range(1000):
        folder = work / f"imagenet/train/n{label:08d}"
        folder.mkdir(parents=True)
        (folder / "first.JPEG").touch()
        for i in range(1, LISTED // 1000):
            os.link(folder / "first.JPEG", folder / f"{folder.name}_{i:05d}.JPEG")
    print(timed(f"{__file__} --list {work}/imagenet/train").text)
    files = list(islice((work / "imagenet/train").glob("*/n*"), TABLE_ROWS))
    for title, start in (("paths from the table", "train/{}/"), ("bare names, which are looked up", "")):
        rows = [f"{start.format(file.parent.name)}{file.name},{file.parent.name}\n" for file in files]
        (work / "imagenet/labels.csv").write_text("".join(["path,label\n", *rows]))
        seconds = timed(f"{__file__} --list {work}/imagenet/labels.csv").last(r"files in (\d+) s")
        print(f"A table of {len(rows)} {title}: {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--list"]:
        list_and_read(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if sys.argv[1:]:
                tenfold(absolute(sys.argv[1]), Path(scratch))
            long_listing(Path(scratch))
