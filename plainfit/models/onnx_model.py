"""An exported ONNX file, behind the same interface as a PyTorch model."""

import base64
import json

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from plainfit.data.trained_on import TrainedOn
from plainfit.errors import UserError, optional_import
from plainfit.imaging.preprocess import Preprocess
from plainfit.models.models import Classifier

PACKAGES = "onnx onnxruntime onnxscript"


class OnnxModel(nn.Module):
    takes_pixels = True  # the graph normalises them itself

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        onnxruntime = optional_import("onnxruntime", PACKAGES)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # inference runs one stream on each core
        options.log_severity_level = 4
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise UserError(f"{path} is damaged or is not an ONNX file: {error}") from None

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.session.run(["logits"], {"pixels": pixels.cpu().numpy()})[0])


def metadata(classifier: Classifier) -> dict[str, str]:
    values = {key: getattr(classifier, key) for key in ("name", "classes", "descriptions", "temperature", "thresholds")}
    arrays = {key: np.array(value) for key, value in classifier.trained_on._asdict().items()}
    values["trained_on"] = base64.b64encode(safetensors.numpy.save(arrays)).decode()
    return {key: json.dumps(value) for key, value in (values | {"preprocess": vars(classifier.preprocess)}).items()}


def trained_on_in(stored: dict[str, str]) -> TrainedOn:
    """A file of an earlier release cannot tell."""
    if "trained_on" not in stored:
        return TrainedOn()
    arrays: dict = safetensors.numpy.load(base64.b64decode(json.loads(stored["trained_on"])))
    is_complete = bool(arrays.pop("is_complete"))
    return TrainedOn(**arrays, is_complete=is_complete)


def load(path: str) -> Classifier:
    model = OnnxModel(path)
    stored = model.session.get_modelmeta().custom_metadata_map
    if not {"classes", "preprocess"} <= stored.keys():
        raise UserError(f"{path} has no class names or resize settings. Write it with export.py.")
    name, classes, descriptions, temperature, preprocess = (
        json.loads(stored[key]) for key in ("name", "classes", "descriptions", "temperature", "preprocess")
    )
    thresholds = json.loads(stored.get("thresholds", "null"))
    classifier = Classifier(model, name, {}, classes, Preprocess(**preprocess), temperature, descriptions)
    classifier.thresholds, classifier.trained_on = thresholds, trained_on_in(stored)
    return classifier
