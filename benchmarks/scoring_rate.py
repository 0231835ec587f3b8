"""How many images a second validation can score at 1,000 classes, without a model. It runs on one thread.

python benchmarks/scoring_rate.py
"""

import sys
import time

import numpy as np
import torch

from timing import ROOT

sys.path.insert(0, str(ROOT))

from plainfit.scores import metrics

IMAGES, CLASSES, BATCH = 50_000, 1000, 64


def score(name: str, logits: torch.Tensor, labels: np.ndarray, temperatures: list[float]) -> None:
    began, tally = time.process_time(), metrics.Tally(temperatures)
    for start in range(0, IMAGES, BATCH):
        rows = list(range(start, min(start + BATCH, IMAGES)))
        tally.add(rows, labels[rows], logits[start : start + BATCH], [np.empty(0)] * len(rows))
    scores = metrics.combine([tally], labels, labels, list(map(str, range(CLASSES))))
    print(f"{name}: {IMAGES / (time.process_time() - began):,.0f} img/s, temperature {scores.temperature:.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    calibrated = 6 * torch.randn(IMAGES, CLASSES)
    drawn = calibrated.softmax(1).multinomial(1)[:, 0].numpy()
    score("one temperature", calibrated / 2, drawn, [1.0])
    score("fitting the temperature", calibrated / 2, drawn, metrics.TEMPERATURES)
    metrics.MOST_EXACT_CLASSES = CLASSES
    score("fitting it on exact sums", calibrated / 2, drawn, metrics.TEMPERATURES)
