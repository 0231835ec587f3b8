"""The search and the table on made-up images: python benchmarks/large_table.py IMAGES

The images are smooth noise in 1,000 classes, with a given validation part as large as ImageNet's in proportion. One in
a hundred of those is a mirrored training image. Drawing an image is timed apart, and stands in for decoding it.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from timing import ROOT

sys.path.insert(0, str(ROOT))

import config
from plainfit.data import image_table, sources
from plainfit.data.layouts import joined, numbered
from plainfit.job import runtime
from plainfit.similarity import thumbnails
from plainfit.splits import splits

CLASSES, VAL_SHARE = 1000, 0.04


def drawn(seed: np.ndarray) -> tuple:
    """In place of `thumbnails.thumbnail`. A negative seed gives the mirror image."""
    pixels = np.random.default_rng(abs(int(seed))).integers(0, 256, (16, 16), dtype=np.uint8)
    grey = np.asarray(Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC))
    return grey[:, :: np.sign(seed)], np.zeros((4, 4, 3), np.uint8), (500, 375), 0.1, None, True


def part(name: str, seeds: np.ndarray) -> image_table.ImageTable:
    labels = [f"n{abs(seed) % CLASSES:08}" for seed in seeds.tolist()]
    names = [f"torch/made_up/{name}/{row}" for row in range(len(seeds))]
    return sources.from_store(name, names, labels, np.column_stack([np.ones_like(seeds), seeds]), seeds)


def own_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(images: int, work: str) -> None:
    runtime.start("cpu")
    thumbnails.thumbnail, cfg = drawn, config.parse(["--data", "made_up", "--cache-dir", work])  # type: ignore[assignment]
    val = np.arange(images + 1, images * (1 + VAL_SHARE), dtype=np.int64)
    val[::100] = -np.arange(1, len(val[::100]) + 1)
    began, memory = time.process_time(), own_mib()

    def show(title: str) -> None:
        nonlocal began, memory
        each = 1024 * (own_mib() - memory) / images
        print(
            f"{title}: {time.process_time() - began:.0f} s of CPU; the peak memory grew by {each:.2f} KB an image",
            flush=True,
        )
        began, memory = time.process_time(), own_mib()

    table = numbered(joined({"train": part("train", np.arange(1, images + 1)), "val": part("test", val)}))
    show("The table")
    splits.open_search(table, cfg)
    show("Drawing the images")
    table = splits.decide(table, cfg, splits.EarlierRun()).table
    show(f"The search, which found {sum(map(bool, table.leak))} of {len(val[::100])} copies")
    Path(work, "images.csv").write_bytes(image_table.as_bytes(table))
    table.digest("train", "val")
    show("Writing images.csv")
    image_table.read_file(f"{work}/images.csv", multi_label=False).located_in(table).digest("train", "val")
    show("Reading it, as a resume does")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), scratch)
