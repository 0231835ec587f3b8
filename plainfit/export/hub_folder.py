"""export.py RUN FOLDER: a model in timm's hub format, which plain timm loads as local-dir:FOLDER."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch

from plainfit.errors import UserError
from plainfit.files import remove_output, write_output
from plainfit.imaging.tensors import normalized
from plainfit.models import models
from plainfit.models.models import Classifier
from plainfit.privacy import each_text, without_home

TOLERANCE = 1e-4  # of a probability
WEIGHTS, CONFIG = "model.safetensors", "config.json"


def refusal(reason: str) -> UserError:
    return UserError(f"{reason}, so timm could not give its answers. Export it to a file that ends in .onnx.")


def description(classifier: Classifier) -> dict[str, Any]:
    view, architecture = classifier.preprocess, classifier.name.partition(".")[0]
    if not (timm.is_model(architecture) and timm.models.model_entrypoint(architecture).__module__.startswith("timm.")):
        raise refusal(f"{classifier.name} is not one of timm's models")
    if classifier.multi_label or classifier.set_thresholds or view.pixel_range:
        raise refusal("this model has " + ("a pixel range" if view.pixel_range else "thresholds"))
    published = timm.models.get_pretrained_cfg(architecture)
    seen_as = {
        "input_size": [len(view.mean), *view.img_size],
        "crop_mode": "border" if view.crop_mode == "pad" else view.crop_mode,
        "num_classes": len(classifier.classes),
        **{key: getattr(view, key) for key in ("mean", "std", "crop_pct", "interpolation")},
        **{key: getattr(published, key) for key in ("first_conv", "classifier", "fixed_input_size") if published},
    }
    about = {"architecture": architecture, "num_classes": len(classifier.classes), "label_names": classifier.classes}
    if classifier.descriptions:
        about["label_descriptions"] = dict(zip(classifier.classes, classifier.descriptions, strict=True))
    return about | {"model_args": each_text(without_home, classifier.kwargs), "pretrained_cfg": seen_as}


def calibrated_weights(classifier: Classifier) -> dict[str, torch.Tensor]:
    """The temperature and the choice of classes go into the head."""
    weights = {name: tensor.detach().contiguous().clone() for name, tensor in classifier.model.state_dict().items()}
    kept = slice(None) if classifier.kept_outputs is None else classifier.kept_outputs
    return weights | {
        name: weights[name][kept] / classifier.temperature for name in models.head_parameters(classifier.model)
    }


@torch.no_grad()
def write(classifier: Classifier, pixels: torch.Tensor, folder: Path) -> None:
    """timm must first load the files, and give the model's probabilities for these `pixels`."""
    config = json.dumps(description(classifier), indent=2).encode()
    files = {WEIGHTS: safetensors.torch.save(calibrated_weights(classifier)), CONFIG: config}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        try:
            plain = timm.create_model(f"local-dir:{scratch}", pretrained=True).eval()
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise refusal(f"timm cannot build this model again ({str(error)[:200]})") from None
        theirs = plain(normalized(pixels, classifier.preprocess.mean, classifier.preprocess.std)).softmax(1)
    if not torch.allclose(theirs, classifier.calibrated(classifier.logits(pixels)), atol=TOLERANCE):
        raise refusal("its head cannot hold the temperature")
    folder.mkdir(parents=True, exist_ok=True)
    remove_output(folder / CONFIG)  # so that a stop never leaves another model's beside the weights
    for name, content in files.items():
        write_output(folder / name, content)
