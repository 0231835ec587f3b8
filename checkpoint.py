"""Checkpoint files: written whole or not at all, checked when read, and never able to run code."""

import argparse
import io
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch

import foreign_weights
import models
import onnx_model
from errors import OUT_OF_MEMORY, UserError, some
from files import write_atomically
from models import Classifier
from preprocess import Preprocess

FORMAT_VERSION = 2
FORMAT_1_SPLIT = {"reading_rules": 1}  # it stored none, and splits.py makes the same one again
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
# Training scripts pickle scores and settings beside the weights. These are read as empty stand-ins, and never imported.
SKIPPED_TYPES = re.compile(
    r"(numpy|pathlib|datetime|typing|collections|types|omegaconf|easydict|lightning\w*|pytorch_lightning|"
    r"torch\.torch_version)\.[\w.]+|(dict|list|tuple|int|float|str|bool|range|slice|frozenset)"
)
# Arguments that make timm fetch or open a file. They are never stored, and never accepted from a checkpoint.
FETCHING = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"}


class DamagedCheckpoint(UserError):
    pass


class StandIn:
    """Takes any arguments and state, and does nothing with them."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


class DictStandIn:
    def __new__(cls, *_arguments: Any) -> Any:
        return OrderedDict()  # torch fills no other kind of mapping


def describe(classifier: Classifier) -> dict[str, Any]:
    """The part of a checkpoint that evaluation needs."""
    return {
        "format_version": FORMAT_VERSION,
        "model": {name: tensor.to("cpu", copy=True) for name, tensor in classifier.model.state_dict().items()},
        "model_name": classifier.name,
        "model_kwargs": classifier.kwargs,
        "classes": classifier.classes,
        "preprocess": asdict(classifier.preprocess),
        "temperature": classifier.temperature,
        "thresholds": classifier.thresholds,
    }


def save(content: dict[str, Any], path: Path, keep_old_as: Path | None = None) -> None:
    buffer = io.BytesIO()  # straight to a file, torch reports a full disk as "unexpected pos"
    torch.save(content, buffer)
    write_atomically(path, buffer.getbuffer(), keep_old_as)


def is_hub_folder(path: str | Path) -> bool:
    return Path(path, "config.json").is_file() and not Path(path, "best.pth").exists()


def unpickled(file: io.BytesIO) -> Any:
    """torch names one type at a time that it does not know."""
    stand_ins: dict[str, type] = {}
    while True:
        file.seek(0)
        allowed: list = [(kind, name if "." in name else f"builtins.{name}") for name, kind in stand_ins.items()]
        try:
            with torch.serialization.safe_globals(
                [argparse.Namespace, *allowed]
            ):  # timm stores its flags in a Namespace
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if not named or named[1] in stand_ins or len(stand_ins) > 50 or not SKIPPED_TYPES.fullmatch(named[1]):
                raise
            stand_ins[named[1]] = DictStandIn if named[1].lower().endswith("dict") else StandIn


def read(path: str | Path) -> dict[str, Any]:
    """One of our checkpoints, or someone else's file of weights. A run folder means its best.pth."""
    if os.path.isdir(path):
        path = Path(
            path, next((name for name in HUB_FILES if is_hub_folder(path) and Path(path, name).exists()), "best.pth")
        )
    path = Path(path)
    if not path.is_file():
        raise UserError(f"{path} does not exist")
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
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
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
    return content


def is_ours(content: dict[str, Any]) -> bool:
    return "format_version" in content and "model_name" in content


def weights_in(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The state dict, out of the wrappers and prefixes that training scripts put around it."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), dict):
            content = content[key]
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor for name, tensor in content.items()}


def load_weights(classifier: Classifier, weights: dict[str, torch.Tensor], origin: str | Path) -> None:
    own = classifier.model.state_dict()
    if unfit := foreign_weights.unfit(weights, classifier.model):
        hint = foreign_weights.whose([name for name in weights if name not in own])
        raise UserError(f"the weights in {origin} do not fit {classifier.name}: {some(unfit, 3)}. Check --model.{hint}")
    classifier.model.load_state_dict(own | {name: tensor for name, tensor in weights.items() if name in own})


def architecture_in(content: dict[str, Any], origin: str | Path) -> tuple[str, dict[str, Any]]:
    """Only a model that is registered already, and no argument that would make timm fetch or open a file."""
    name, kwargs = content["model_name"], content["model_kwargs"]
    if ":" in name or not timm.is_model(name):
        raise UserError(f"{origin} needs the model '{name}', which neither this timm nor models.py has")
    if fetching := FETCHING & kwargs.keys():
        raise UserError(f"{origin} is refused: its model arguments name other files ({some(fetching)})")
    return name, kwargs


def restore(content: dict[str, Any], origin: str | Path) -> Classifier:
    name, kwargs = architecture_in(content, origin)
    model = models.build(name, kwargs, len(content["classes"])).eval()
    preprocess = Preprocess(**content["preprocess"])
    classifier = Classifier(model, name, kwargs, content["classes"], preprocess, content["temperature"])
    classifier.thresholds, classifier.familiar = content.get("thresholds"), content.get("familiar")
    classifier.trained_with = content.get("config", {}) | {"split": content.get("split", FORMAT_1_SPLIT)}
    load_weights(classifier, content["model"], origin)
    return classifier


def load(path: str | Path) -> Classifier:
    """A checkpoint, a run folder or an exported ONNX file, ready for `.predict(image)`."""
    if str(path).lower().endswith(".onnx"):
        return onnx_model.load(str(path))
    content = read(path)
    if not is_ours(content):
        raise UserError(f"{path} holds weights alone. Name their architecture with --model, such as --model resnet50.")
    return restore(content, path)
