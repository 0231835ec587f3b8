"""Score a run on class folders: python evaluate.py runs/photos photos/val [--json]"""

import argparse
import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

import checkpoint
import config
import loaders
from config import RANK, Config, fail, log
from train import build_model, run_model, score


def load_model(run: Path, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """The model of a run folder or a checkpoint, as train.py builds it, and all that is saved with it."""
    saved = checkpoint.read(run / "best.pth" if run.is_dir() else run)
    if not timm.is_model(saved.get("model_name", "")) or saved.get("thresholds"):
        fail(f"{run} is not a run of a plain timm model with one label an image. Use plainfit's full scripts.")
    own = {"model": saved["model_name"], "img_size": saved["preprocess"]["img_size"], "pretrained": False}
    cfg = Config(**config.DEFAULTS | saved.get("options", {}) | own)
    model = build_model(cfg, saved["classes"], saved["model_kwargs"])[0].eval()
    checkpoint.load_state(model, saved["model"])
    if "probe" in saved and (checkpoint.probe(model, saved) - saved["probe"]).norm() > 0.02 * saved["probe"].norm():
        fail(f"{run} was trained with another model than build_model in train.py gives. Make every change to it there.")
    return model.to(device), saved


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
    known = set(saved.get("trained_on", {}).get("contents", torch.empty(0)).tolist())
    new = [(path, label) for path, label in samples if loaders.content_hash(path) not in known]
    if not known:
        log("This model cannot tell which images it has trained on. If any are here, the score is too high.")
    elif len(new) < len(samples):
        outcome = "They are left out." if new else "So this is a training score, which says nothing of new images."
        log(f"The model has trained on {len(samples) - len(new)} of these {len(samples)} images. {outcome}")
    logits, labels = run_model(model, loaders.in_order(new or samples, saved["preprocess"], device, config.WORKERS))
    config.finish()
    if RANK > 0:
        return

    scores, per_class = score(logits, labels), {}
    for label, name in enumerate(saved["classes"]):
        answers = logits[labels == label].argmax(1).tolist()
        recall = 100 * answers.count(label) / len(answers) if answers else None
        per_class[name] = {"recall": recall, "support": len(answers)}
        if answers and not args.json:
            print(f"{name:30} recall {recall:6.2f}% of {len(answers)} images")
    if args.json:
        return print(json.dumps({"count": len(labels), **scores, "per_class": per_class}))
    print(f"top-1 {scores['top1']:.2f}% of {len(labels)} images, loss {scores['loss']:.4f}")


if __name__ == "__main__":
    main()
