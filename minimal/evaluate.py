"""Score a run on class folders: python evaluate.py runs/photos photos/val [--json]"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

import config
import loaders
from config import RANK, fail


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file makes torch raise many kinds
        fail(f"cannot open the checkpoint {path} ({type(error).__name__})")


def load_model(run: Path, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """The model of a run folder or a checkpoint, and all that is saved with it."""
    saved = read_checkpoint(run / "best.pth" if run.is_dir() else run)
    if not timm.is_model(saved.get("model_name", "")) or saved.get("thresholds"):
        fail(f"{run} is not a run of a plain timm model with one label an image. Use plainfit's full scripts.")
    model = timm.create_model(saved["model_name"], num_classes=len(saved["classes"]), **saved["model_kwargs"])
    model.load_state_dict(saved["model"])
    return model.to(device).eval(), saved


@torch.no_grad()
def run_model(model: nn.Module, loader: Iterator[loaders.Batch]) -> tuple[Tensor, Tensor]:
    """The outputs and labels of all readable images. Each rank does its share, and gets the whole."""
    model.eval()
    share = [(model(batch["image"]).cpu(), batch["label"].cpu()) for batch in loader if "image" in batch]
    batches = [batch for of_rank in config.gather(share) for batch in of_rank]
    if not batches:
        fail("none of the images to score could be read")
    outputs, labels = zip(*batches, strict=True)
    return torch.cat(outputs), torch.cat(labels)


def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
    top1 = 100 * (logits.argmax(1) == labels).sum().item() / len(labels)
    return {"top1": top1, "loss": functional.cross_entropy(logits, labels).item()}


def score_class(is_right: Tensor) -> dict[str, float | None]:
    support = len(is_right)
    return {"recall": 100 * is_right.sum().item() / support if support else None, "support": support}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    parser.add_argument("data", type=Path, help="class folders; beside train/, val/ or else test/ is taken")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps or cuda")
    args = parser.parse_args()

    device = config.start(args.device)
    model, saved = load_model(args.run, device)
    folder = loaders.find_part(args.data, loaders.VAL_NAMES + loaders.TEST_NAMES) or args.data
    samples = loaders.labelled(loaders.images_by_class(folder), saved["classes"])
    logits, labels = run_model(model, loaders.in_order(samples, saved["preprocess"], device, config.WORKERS))
    config.finish()
    if RANK > 0:
        return

    scores, is_right = score(logits, labels), logits.argmax(1) == labels
    per_class = {name: score_class(is_right[labels == label]) for label, name in enumerate(saved["classes"])}
    if args.json:
        return print(json.dumps({"count": len(labels), **scores, "per_class": per_class}))
    for name, row in per_class.items():
        if row["support"]:
            print(f"{name:30} recall {row['recall']:6.2f}% of {row['support']} images")
    print(f"top-1 {scores['top1']:.2f}% of {len(labels)} images, loss {scores['loss']:.4f}")


if __name__ == "__main__":
    main()
