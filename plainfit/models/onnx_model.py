"""An exported ONNX file as a `Classifier`, for scoring it; and what export.py stores in such a file."""

import base64
import json
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from plainfit.migration.old_checkpoints import upgraded_memory
from plainfit.models import exported
from plainfit.models.exported import ExportedModel
from plainfit.models.models import Classifier
from plainfit.options import Config
from plainfit.similarity.trained_on import TrainedOn

PACKAGES = "onnx onnxruntime onnxscript"


class OnnxModel(nn.Module):
    takes_pixels = True  # the graph normalises them itself

    def __init__(self, file: ExportedModel, path: str) -> None:
        super().__init__()
        self.file, self.path = file, path

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.file.logits(pixels.cpu().numpy()))


def description(classifier: Classifier) -> dict[str, Any]:
    """What a caller needs beside the graph."""
    thresholds = classifier.thresholds or classifier.set_thresholds or None
    values = {key: getattr(classifier, key) for key in ("name", "classes", "descriptions", "temperature")}
    return values | {"preprocess": vars(classifier.preprocess), "thresholds": thresholds}


def metadata(classifier: Classifier) -> dict[str, str]:
    arrays = {key: np.array(value) for key, value in classifier.trained_on._asdict().items()}
    trained_on = base64.b64encode(safetensors.numpy.save(arrays)).decode()
    values = description(classifier) | {"set_thresholds": classifier.set_thresholds, "trained_on": trained_on}
    return {key: json.dumps(value) for key, value in values.items()}


def trained_on_in(stored: dict[str, str]) -> TrainedOn:
    """A file of an earlier release cannot tell."""
    if "trained_on" not in stored:
        return TrainedOn()
    arrays: dict = safetensors.numpy.load(base64.b64decode(json.loads(stored["trained_on"])))
    is_complete = bool(arrays.pop("is_complete"))
    return TrainedOn(**upgraded_memory(arrays), is_complete=is_complete)


def load(path: str, args: Config | None = None) -> Classifier:
    file = exported.load(path, args, getattr(args, "device", "cpu"))
    values = {key: value for key, value in vars(file).items() if key != "session"}
    trained_on = trained_on_in(file.session.get_modelmeta().custom_metadata_map)
    return Classifier(OnnxModel(file, path), kwargs={}, trained_on=trained_on, **values)
