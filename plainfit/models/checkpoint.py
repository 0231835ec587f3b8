"""Model files: written whole or not at all, checked when read, and never able to run code. ONNX files open here too."""

import base64
import copy
import io
import json
import math
import pickle
import re
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import timm
import torch
from torch import nn

from plainfit.downloads import refuse_lfs_pointer
from plainfit.errors import OUT_OF_MEMORY, UserError, abbreviate, quoted
from plainfit.files import write_atomically
from plainfit.imaging.preprocess import Preprocess
from plainfit.migration import old_checkpoints
from plainfit.migration.old_checkpoints import upgraded_memory
from plainfit.models import exported, foreign_weights, inference, models, own_models
from plainfit.models.backbones import traits_of
from plainfit.models.exported import ExportedModel
from plainfit.models.models import Classifier
from plainfit.models.patch_maps import threshold_level
from plainfit.names import GOOD, OTHER
from plainfit.options.options import Config, without_secrets
from plainfit.privacy import each_text, with_home, without_home
from plainfit.similarity.trained_on import TrainedOn

FORMAT_VERSION = 6
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
MAKERS = {
    r"(^|\.)(embeddings|embedder|encoder\.(layers?|stages)\.\d+)\.": "Transformers'",
    r"(^|\.)(features\.\d+\.|encoder_layer_|heads\.head\.|trunk_output\.|conv_proj\.)": "torchvision's",
}
# Arguments that make timm fetch or open a file. They are never stored, and never accepted from a checkpoint.
FETCHING = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"}


class DamagedCheckpoint(UserError):
    pass


WITH_PATHS = ("config", "model_name", "model_kwargs")  # the keys that may name the home folder


def describe(classifier: Classifier) -> dict[str, Any]:
    """The part of a checkpoint that evaluation needs."""
    own_file = own_models.file_of(classifier.name)
    return ({"model_file": without_home(own_file), "probe": probe(classifier)} if own_file else {}) | {
        "format_version": FORMAT_VERSION,
        "model": {name: tensor.to("cpu", copy=True) for name, tensor in classifier.model.state_dict().items()},
        "model_name": classifier.name,
        "model_kwargs": classifier.kwargs,
        "classes": classifier.classes,
        "preprocess": asdict(classifier.preprocess),
        "temperature": classifier.temperature,
        "thresholds": classifier.thresholds,
        "trained_on": classifier.trained_on.as_stored(),
    }


def trained_on_in(content: dict[str, Any]) -> TrainedOn:
    """Other people's weights are taken not to have seen the user's images."""
    if not is_ours(content):
        return TrainedOn(is_complete=True)
    return TrainedOn.from_stored(old_checkpoints.upgraded_memory(content.get("trained_on", {})))


def save(content: dict[str, Any], path: Path, keep_old_as: Path | None = None) -> None:
    if "config" in content:
        options = without_secrets(content["config"])
        is_to_pass_on = "training" not in content  # a run's state keeps whole paths, so that any user can resume it
        content = content | {"config": options}
        content |= {
            key: each_text(without_home, content[key]) for key in WITH_PATHS if is_to_pass_on and key in content
        }
    buffer = io.BytesIO()  # straight to a file, torch reports a full disk as "unexpected pos"
    torch.save(content, buffer)
    write_atomically(path, buffer.getbuffer(), keep_old_as)


def is_hub_folder(path: str | Path) -> bool:
    return Path(path, "config.json").is_file() and not Path(path, "best.pth").exists()


def file_of_model(path: Path) -> Path:
    if is_hub_folder(path):
        for name in HUB_FILES:
            if (path / name).exists():
                return path / name
    return path / "best.pth" if path.is_dir() else path


def unpickled(file: io.BytesIO) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise
    return foreign_weights.unpickled_with_stand_ins(file)


def read(path: str | Path) -> dict[str, Any]:
    """One of our checkpoints, or someone else's file of weights. A run folder means its best.pth."""
    path = file_of_model(Path(path))
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    refuse_lfs_pointer(path)
    file = io.BytesIO(path.read_bytes())  # first, so that a failing disk is not taken for a damaged file
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(file.getvalue())
        if zipfile.is_zipfile(file):  # torch.load itself does not look at the checksums
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() or any(entry.external_attr for entry in archive.infolist()):
                    raise zipfile.BadZipFile("a checksum is wrong")
        content = unpickled(file)
    except Exception as error:
        if isinstance(error, MemoryError | ImportError) or OUT_OF_MEMORY.search(str(error)):
            raise
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} is refused: opening it would run code ({named[1]}). Ask for a plain state dict or safetensors."
            ) from None
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({type(error).__name__})") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds neither a checkpoint nor a state dict")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {content['format_version']}, and this plainfit reads up to {FORMAT_VERSION}. "
            "Update plainfit."
        )
    if not is_ours(content):
        return content
    content = old_checkpoints.upgraded(content)
    return content | {key: each_text(with_home, content[key]) for key in WITH_PATHS if key in content}


def is_ours(content: dict[str, Any]) -> bool:
    return "format_version" in content and "model_name" in content


def maker_hint(names: list[str]) -> str:
    """A hint, from the names that the model does not have."""
    for pattern, maker in MAKERS.items():
        if sum(bool(re.search(pattern, name)) for name in names) > len(names) / 2:
            return (
                f" The names look like {maker}, and only timm's models load here: look for timm's copy of the weights."
            )
    return ""


def load_weights(classifier: Classifier, weights: dict[str, torch.Tensor], origin: str | Path) -> None:
    own = classifier.model.state_dict()
    if unfit := models.unfit_weights(weights, classifier.model):
        hint = maker_hint([name for name in weights if name not in own])
        raise UserError(
            f"the weights in {origin} do not fit {classifier.name}: {abbreviate(unfit, 3)}. Check --model.{hint}"
        )
    classifier.model.load_state_dict(own | {name: tensor for name, tensor in weights.items() if name in own})


def architecture_in(content: dict[str, Any], origin: str | Path) -> tuple[str, dict[str, Any]]:
    """Only a model that is registered already, and no argument that would make timm fetch or open a file."""
    name, kwargs = content["model_name"], content["model_kwargs"]
    if ":" in name or not timm.is_model(name) or (content.get("model_file") and not own_models.file_of(name)):
        file = quoted(with_home(str(content.get("model_file") or "FILE")))
        raise UserError(
            f"{origin} needs the model '{name}', which is not this timm's. A checkpoint imports nothing by itself. "
            f"If you trust the file that registers it, add --extra-import {file}"
        )
    if fetching := FETCHING & kwargs.keys():
        raise UserError(f"{origin} is refused: its model arguments name other files ({abbreviate(fetching)})")
    return name, kwargs


def restore(content: dict[str, Any], origin: str | Path) -> Classifier:
    name, kwargs = architecture_in(content, origin)
    model = models.build(name, kwargs, len(content["classes"])).eval()
    preprocess = Preprocess(**content["preprocess"])
    classifier = Classifier(model, name, kwargs, content["classes"], preprocess, content["temperature"])
    classifier.thresholds, classifier.familiar = content["thresholds"], content.get("familiar")
    classifier.trained_on = trained_on_in(content)
    options = content["config"] or content.get("options", {})  # minimal/ stores the latter
    classifier.trained_with = options | {"split": content.get("split", {}), "epoch": content.get("epoch")}
    load_weights(classifier, content["model"], origin)
    if "probe" in content and (probe(classifier) - content["probe"]).norm() > 0.02 * content["probe"].norm():
        if "model_file" not in content:
            raise UserError(f"{origin} is from a copy of minimal/ that builds its model differently. Use that copy.")
        raise UserError(
            f"{origin} was trained with another '{name}' than the one that is registered now. "
            "Bring back its file as it was, and give each variant a name of its own, or an argument for --model-kwargs."
        )
    return classifier


@torch.no_grad()
def probe(classifier: Classifier) -> torch.Tensor:
    """The output for a fixed input. It is stored for a model that people edit, since its weights may still fit."""
    shape = (1, len(classifier.preprocess.mean), *classifier.preprocess.img_size)
    model = copy.deepcopy(models.make_copyable(classifier.model, classifier.preprocess))
    inputs = torch.arange(math.prod(shape)).sin().view(shape)
    return model.eval()(inputs.to(inference.device_of(model))).cpu()


def load(path: str | Path) -> Classifier:
    """A checkpoint, a run folder or an exported ONNX file, ready for `.predict(image)`."""
    if exported.is_onnx(str(path)):
        return load_onnx(str(path))
    content = read(path)
    if not is_ours(content):
        raise UserError(f"{path} holds weights alone. Name their architecture with --model, such as --model resnet50.")
    return restore(content, path)


# An exported ONNX file as a `Classifier`, for scoring it; and what export.py stores in such a file.


ONNX_PACKAGES = "onnx onnxruntime onnxscript"


class OnnxModel(nn.Module):
    takes_pixels = True  # the graph normalises them itself

    def __init__(self, file: ExportedModel, path: str) -> None:
        super().__init__()
        self.file, self.path = file, path

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.file.logits(pixels.cpu().numpy()))


def onnx_description(classifier: Classifier) -> dict[str, Any]:
    """What a caller needs beside the graph."""
    thresholds = classifier.thresholds or classifier.set_thresholds or None
    values = {key: getattr(classifier, key) for key in ("name", "classes", "descriptions", "temperature")}
    values |= {
        "name": without_home(classifier.name),
        "preprocess": vars(classifier.preprocess),
        "thresholds": thresholds,
    }
    if classifier.good_class:
        steepness: Any = classifier.model.steepness
        values |= {
            "good_class": classifier.good_class,
            "patch_scale": [steepness, threshold_level(classifier, steepness)],
        }
    return values


def onnx_metadata(classifier: Classifier) -> dict[str, str]:
    arrays = {key: np.array(value) for key, value in classifier.trained_on._asdict().items()}
    trained_on = base64.b64encode(safetensors.numpy.save(arrays)).decode()
    values = onnx_description(classifier) | {"set_thresholds": classifier.set_thresholds, "trained_on": trained_on}
    return {key: json.dumps(value) for key, value in values.items()}


def trained_on_in_onnx(stored: dict[str, str]) -> TrainedOn:
    """A file of an earlier release cannot tell."""
    if "trained_on" not in stored:
        return TrainedOn()
    arrays: dict = safetensors.numpy.load(base64.b64decode(json.loads(stored["trained_on"])))
    is_complete = bool(arrays.pop("is_complete"))
    return TrainedOn(**upgraded_memory(arrays), is_complete=is_complete)


def load_onnx(path: str, args: Config | None = None) -> Classifier:
    file = exported.load(path, args, getattr(args, "device", "cpu"))
    values = {key: value for key, value in vars(file).items() if key not in ("session", "patch_scale")}
    if traits_of(file.name).knows_one_class and len(file.classes) == 2 and not file.good_class:  # an earlier release's
        values["good_class"] = min(file.classes, key=lambda name: (name == OTHER, not GOOD.fullmatch(name)))
    trained_on = trained_on_in_onnx(file.session.get_modelmeta().custom_metadata_map)
    return Classifier(OnnxModel(file, path), kwargs={}, trained_on=trained_on, **values)
