"""Store with a model what `predict.py --unfamiliar` needs: features of its training images, and a threshold.

    python unfamiliar.py runs/pets                  # train.py does this itself; older runs need it once
    python unfamiliar.py runs/pets --data photos    # if the images have moved

An image is unfamiliar if even the nearest training image is further away than it is for 95% of the validation images.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import checkpoint
import inference
import models
import run_folder
import runtime
import scoring
from cache import Pixels
from errors import UserError, by_product, explained
from head_fit import feature_reader, sample_rows
from models import Classifier
from run_folder import Run
from sources import Source
from splits import Splits, groups_with_copies, splits_of_run

FLAGGED_SHARE = 0.05
ROUNDING = 1e-5  # of a cosine
MOST_IMAGES, FEWEST_IMAGES = 2500, 100  # training and validation images together
TRAINING_SHARE = 0.03  # of the run's arithmetic; more of its time, since this is float32 and training may be bf16


def measure(
    classifier: Classifier,
    splits: Splits,
    images: int,
    device: torch.device,
    with_features: Callable[..., Pixels] = scoring.with_features,
    training_dtype: torch.dtype | None = None,
) -> dict[str, Any] | None:
    """No image is measured against its own copy, or the threshold would ask every image to be one."""
    backbone = models.backbone_of(classifier)
    if backbone is None:
        return None
    settings = inference.default_settings(classifier, device, classifier.trained_with.get("validation_batch_size"))
    val = splits.val.subset(np.setdiff1d(np.arange(len(splits.val)), splits.val_leaks))
    val_images = min(len(val), max(images // 5, images - len(splits.train)))

    def sample_of(part: Source, count: int, dtype: torch.dtype | None = None) -> tuple[np.ndarray, torch.Tensor]:
        rows = sample_rows(part, count, seed=0)
        sample = Pixels(part.subset(rows), classifier.preprocess.evaluation_view)
        pixels = with_features(backbone, sample, replace(settings, dtype=dtype))
        assert pixels.features is not None
        return rows[pixels.feature_rows >= 0], pixels.features

    rows, train_features = sample_of(splits.train, images - val_images, training_dtype)
    val_features = sample_of(val, val_images)[1] if val_images else torch.empty(0)
    reference = functional.normalize(train_features).half()
    if len(val_features):
        cosines = models.cosines(reference, val_features)
    else:  # each training image is measured against the others
        groups = groups_with_copies(splits.train.groups, len(splits.train), splits.copies)[rows]
        cosines = models.cosines(reference, train_features)
        cosines[torch.from_numpy(groups[:, None] == groups)] = -1
    return {"features": reference, "threshold": threshold_among(cosines.amax(1).numpy())}


def threshold_among(nearest: np.ndarray) -> float:
    """Halfway across a gap between two images, so that no processor's rounding decides either."""
    levels = np.sort(np.append(nearest, nearest.min() - 100 * ROUNDING))  # the added one serves if all are equal
    gaps = np.flatnonzero(np.diff(levels) > ROUNDING)  # each is numbered by the images below it
    gap = gaps[np.abs(gaps - max(1, FLAGGED_SHARE * len(nearest))).argmin()]
    return float(levels[gap : gap + 2].mean())


def add_to_best(run: Run, splits: Splits) -> None:
    """Call this on every rank, once the run is finished. A best.pth of format 1 is left as it is."""
    with by_product("storing what --unfamiliar needs"):
        best = runtime.on_rank_0(lambda: checkpoint.read(run.folder))
        if "familiar" in best or best["format_version"] == 1:
            return
        passes = sum(line["train_images"] for line in run.progress.history) * (1 if run.cfg.freeze_backbone else 3)
        images = min(MOST_IMAGES, max(FEWEST_IMAGES, round(TRAINING_SHARE * passes)))
        classifier, dtype = checkpoint.restore(best, run.folder), scoring.training_features_dtype(run.cfg, run.device)
        best["familiar"] = measure(classifier, splits, images, run.device, feature_reader(run.cfg), dtype)
        runtime.on_rank_0(lambda: checkpoint.save(best, run.folder / "best.pth"))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", metavar="MODEL", help="a run folder, or one of its checkpoints")
    parser.add_argument("--data", help="as given to train.py; default: where the images were then")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    args = parser.parse_args(argv)
    device = runtime.start(args.device)
    classifier, content = checkpoint.load(args.weights), checkpoint.read(args.weights)
    try:
        splits = splits_of_run(
            classifier.trained_with, args.data, run_folder.fingerprints_of_run(args.weights), checks=True
        )
    except UserError as error:
        raise UserError(f"this needs the model's training images: give --data ({error})") from None
    content["familiar"] = measure(classifier, splits, MOST_IMAGES, device)
    if content["familiar"] is None:
        raise UserError(models.NO_FEATURES.format(classifier.name))
    path = Path(args.weights, "best.pth") if os.path.isdir(args.weights) else Path(args.weights)
    runtime.on_rank_0(lambda: checkpoint.save(content, path))
    runtime.log(f"{path} now holds the features of {len(content['familiar']['features'])} training images")


if __name__ == "__main__":
    with explained():
        main()
