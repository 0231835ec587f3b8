"""The time to the first step, beside timm's train.py. Every job is held to the cores that its row names.

python benchmarks/start.py TIMM CIFAR
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from timing import TORCHRUN, Timed, absolute, linked_subset, timed

SAME = "--model resnet10t --img-size 32 --batch-size 128 --log-interval 1 --device cpu"


def main(timm: Path, cifar: Path, work: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))

    def ours(flags: str, data: Path = cifar, launcher: str = "", folder: str = "", until: str = "img/s, loss") -> Timed:
        folder = folder or tempfile.mkdtemp(dir=work)
        places = f"--data {data} --output-dir {folder}/run --cache-dir {folder}/cache"
        return timed(f"{launcher} train.py {SAME} --pretrained false --amp false {places} {flags}", until=until)

    def show(title: str, result: Timed) -> None:
        ratio = result.cpu_seconds / peer.cpu_seconds
        print(
            f"{title}: {result.cpu_seconds:.1f} s of CPU, {ratio:.2f} times timm's; {result.peak_mib:.0f} MiB",
            flush=True,
        )

    for file in cifar.glob("*/*/*"):  # so that nobody waits for the disk
        file.read_bytes()
    os.sched_setaffinity(0, cores[:1])
    peer_flags = f"--data-dir {cifar} --val-split test --num-classes 10 --workers 1 --channels-last --output {work}"
    for _ in range(2):  # the first also reads the libraries
        peer = timed(f"train.py {SAME} {peer_flags}", timm, until="Train: 0")
    show("timm", peer)
    show("Without the search and the cache", ours("--find-copies false --cache false"))
    show("The defaults", alone := ours("--checkpoint-minutes 0.001", folder=f"{work}/kept", until=r"\]\[3/"))
    show("A resume", ours("", folder=f"{work}/kept"))
    show("The test images as a given split", ours("--val-split test"))
    linked_subset(cifar / "train", work / "tenth/train", 500)
    linked_subset(cifar / "test", work / "tenth/test", 100)
    show("A tenth of the images", ours("", work / "tenth"))
    os.sched_setaffinity(0, cores[:2])
    shared = ours("", launcher=f"{TORCHRUN} 2")
    first_step = alone.numbers(r"img/s, loss: (\S+),")[0][0]
    print(f"Two ranks on two cores: {shared.seconds:.1f} s, {shared.seconds / first_step:.2f} of one on one")
    time.sleep(5)  # the ranks save and leave


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        main(absolute(sys.argv[1]), absolute(sys.argv[2]), Path(scratch))
