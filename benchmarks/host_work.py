"""What the host does while a GPU would wait, and the memory of a large validation, beside another checkout. Linux only.

python benchmarks/host_work.py OTHER
"""

import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from plainfit.imaging.tensors import normalized
from timing import ROOT, absolute, noise_set, timed


def epoch_ends(data: str) -> None:
    """ResNet-18's pause between two epochs, less the validation itself. Each epoch has a new best model."""
    import config
    import train
    from plainfit.runs import best_model
    from plainfit.training import loop

    seconds: dict[str, list[tuple[float, float]]] = {"train_one_epoch": [], "evaluate": []}

    def noting(name: str, function: Callable) -> Callable:
        def noted(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            seconds[name].append((began, time.perf_counter()))
            return result

        return noted

    for name, module in zip(seconds, (train, loop), strict=True):
        setattr(module, name, noting(name, getattr(module, name)))
    best_model.ranking_key = lambda cfg, scores: (scores.get("epoch", 0), 0)
    with tempfile.TemporaryDirectory() as out:
        train.main(
            config.parse(f"--data {data} --output-dir {out} --pretrained false --img-size 64 --epochs 7".split())
        )
    epochs, validations = seconds.values()
    pauses = [
        after[0] - before[1] - (end - began)
        for before, after, (began, end) in zip(epochs, epochs[1:], validations, strict=False)
    ]
    print(f"figure: {1000 * median(pauses)}")


def erasing(data: str) -> None:
    """The main thread's milliseconds to prepare 512 images, more than without erasing."""
    import torch

    import config
    from plainfit.data.layouts import read_for_evaluation
    from plainfit.models.hub import resolve_preprocess
    from plainfit.training import loaders

    times = []
    for probability in (0, 0.25):
        cfg = config.parse(
            f"--data {data}/train --batch-size 512 --epoch-repeats 8 --reprob {probability} --workers 0".split()
        )
        table = read_for_evaluation(cfg.data, cfg)
        loader = loaders.TrainLoader(
            cfg, table.source(table.rows("test")), resolve_preprocess(vars(cfg), {}), torch.device("cpu")
        )
        batch = next(loader.batches(1))
        inputs = normalized(batch.pixels, loader.preprocess.mean, loader.preprocess.std)
        object.__setattr__(loader.preprocess, "normalize", lambda _, inputs=inputs: inputs)  # a GPU would do that
        times.append(min(timeit.repeat(partial(loader.model_input, batch, 0), number=1, repeat=10)))
    print(f"figure: {1000 * (times[1] - times[0])}")


def validation(count: str) -> None:
    import numpy as np
    import torch

    from plainfit.job import devices, runtime
    from plainfit.scores import metrics

    images, classes = int(count), 1000
    device, labels, tally = runtime.start("cpu"), np.arange(images) % classes, metrics.Tally(metrics.TEMPERATURES)
    for start in range(0, images, 64):
        rows = list(range(start, min(start + 64, images)))
        tally.add(
            rows, labels[rows], torch.randn(len(rows), classes), [np.zeros((224, 224, 3), np.uint8) for _ in rows]
        )
    metrics.combine([tally], range(images), labels, list(map(str, range(classes))))
    print(f"figure: {devices.peak_memory_mib(device)}")


def figure(name: str, argument: object, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return timed(f"{__file__} --measure {name} {argument}", checkout, XDG_CACHE_HOME=cache).last(r"figure: (\S+)")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        {"pause": epoch_ends, "erasing": erasing, "memory": validation}[sys.argv[2]](sys.argv[3])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            data = noise_set(Path(scratch, "data"), 128, 64)
            for title, name, ours, theirs in (
                ("Pause between epochs, ms", "pause", data, data),
                ("Random erasing on the main thread, ms", "erasing", data, data),
                ("Peak MiB of scoring 1,000 classes: 50,000 images here, 5,000 there", "memory", 50_000, 5_000),
            ):
                here, there = figure(name, ours, ROOT), figure(name, theirs, absolute(sys.argv[1]))
                print(f"{title}: {here:.0f} against {there:.0f}, a ratio of {here / there:.2f}", flush=True)
