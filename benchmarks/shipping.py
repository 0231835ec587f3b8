"""predict.py on an ONNX file: one photo beside a plain script, and 1,000 beside the machine's matrix rate. Linux only.

python benchmarks/shipping.py SAMPLES
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from timing import ROOT, absolute, timed

MODEL, OPERATIONS = "resnet18.a1_in1k", 3.63e9  # multiplications and additions for one image


def matrix_rate() -> float:
    """Operations a second in float32 on all cores, by the quicker of two libraries."""
    square, best = torch.rand(2048, 2048), 0.0
    matrices: list = [square, square.numpy()]
    for matrix in matrices * 8:
        began = time.perf_counter()
        matrix @ matrix
        best = max(best, 2 * len(matrix) ** 3 / (time.perf_counter() - began))
    return best


def main(samples: Path, work: str) -> None:
    photos = sorted(samples.glob("n*.JPEG"))
    timed(f"export.py {MODEL} {work}/model.onnx")
    scripts = ("predict.py", f"{ROOT}/benchmarks/onnx_plain.py")
    in_turn = [[timed(f"{script} {work}/model.onnx {photos[0]}").seconds for script in scripts] for _ in range(9)]
    ours, plain = map(statistics.median, zip(*in_turn, strict=True))
    print(f"One photo: {ours:.2f} s, and {plain:.2f} s with the plain script: {ours / plain:.2f} times")

    rate = matrix_rate()
    least_seconds = OPERATIONS * len(photos) / rate
    print(f"At {rate / 1e9:.0f} GFLOP/s, the arithmetic of {len(photos)} photos takes {least_seconds:.1f} s")
    for name, model in (("The ONNX file", f"{work}/model.onnx"), ("The checkpoint", MODEL)):
        run = timed(f"predict.py {model} {samples} --device cpu -o {work}/rows.csv")
        print(f"{name}: {run.duration}, or {least_seconds / run.seconds:.0%} of that rate, in {run.peak_mib:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(absolute(sys.argv[1]), scratch)
