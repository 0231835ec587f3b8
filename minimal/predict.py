"""Label the images below a folder: python predict.py runs/photos new_photos > labels.csv"""

import argparse
import csv
import re
import sys
from pathlib import Path

import torch

import config
import loaders
from config import WORLD_SIZE, fail
from evaluate import load_model

FORMULA = re.compile(r"^(?=[\s=+@-])(?!-[\d.]+$)")  # the start of a cell that a spreadsheet would run


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    parser.add_argument("folder", type=Path, help="images, in any layout")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps or cuda")
    args = parser.parse_args()
    if WORLD_SIZE > 1:
        fail("predict.py runs in one process. Start it without torchrun.")
    samples = [(path, 0) for path in loaders.find_images(args.folder)]
    if not samples:
        fail(f"{args.folder} is not a folder with images")

    device = config.start(args.device)
    model, saved = load_model(args.run, device)
    writer, errors = csv.writer(sys.stdout, lineterminator="\n"), 0
    writer.writerow(["path", "label", "probability", "error"])
    for batch in loaders.in_order(samples, saved["preprocess"], device, config.WORKERS):
        rows = {path: ["", "", reason] for path, reason in batch["skipped"].items()}
        errors += len(rows)
        if "image" in batch:
            probabilities, labels = (model(batch["image"]) / saved["temperature"]).softmax(1).max(1)
            for path, label, probability in zip(batch["path"], labels.tolist(), probabilities.tolist(), strict=True):
                rows[path] = [FORMULA.sub("'", saved["classes"][label]), round(probability, 6), ""]
        writer.writerows([FORMULA.sub("./", path), *rows[path]] for path in sorted(rows))
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    if hasattr(sys.stdout, "reconfigure"):  # a notebook's has none
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    main()
