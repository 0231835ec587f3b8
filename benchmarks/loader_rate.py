"""Images a second of one training loader alone, on one core: loader_rate.py ours|timm DIR SIZE CACHE_DIR|none

Both do a random resized crop (scale 0.08 to 1, bilinear) and a flip, and stop at uint8 batches.
"""

import sys
import time
from collections.abc import Callable, Iterable

import torch


def ours(data: str, size: int, batch_size: int, cache_dir: str) -> tuple[Callable[[int], Iterable], int]:
    import config
    from plainfit.data.layouts import read_for_evaluation
    from plainfit.job import runtime
    from plainfit.models.hub import resolve_preprocess
    from plainfit.training.loaders import TrainLoader

    cache = ["--cache", "false"] if cache_dir == "none" else ["--cache-dir", cache_dir]
    flags = f"--scale 0.08 1 --workers 0 --img-size {size} --batch-size {batch_size}".split()
    cfg = config.parse(["--data", data, *flags, *cache])
    table = read_for_evaluation(data, cfg)
    source = table.source(table.rows("test"))
    return TrainLoader(cfg, source, resolve_preprocess(vars(cfg), {}), runtime.start("cpu")).batches, len(source)


def timms(data: str, size: int, batch_size: int, cache_dir: str) -> tuple[Callable[[int], Iterable], int]:
    from timm.data import create_dataset, create_loader

    dataset = create_dataset("", data)
    options: dict = {"color_jitter": None, "num_workers": 0, "persistent_workers": False, "interpolation": "bilinear"}
    loader = create_loader(dataset, size, batch_size, is_training=True, device=torch.device("cpu"), **options)
    return lambda epoch: loader.loader, len(dataset)  # inside its prefetcher, so without normalising


if __name__ == "__main__":
    side, folder, size, cache_dir = sys.argv[1:]
    batches, count = (ours if side == "ours" else timms)(folder, int(size), 20 if int(size) > 64 else 125, cache_dir)
    torch.set_num_threads(1)
    for epoch in (1, 2, 3):
        began = time.perf_counter()
        for _ in batches(epoch):
            pass
        print(f"epoch {epoch}: {count / (time.perf_counter() - began):.1f} img/s")
