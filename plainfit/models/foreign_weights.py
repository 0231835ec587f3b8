"""Weights as other programs save them: find them in a file, and fit them to a timm model."""

import argparse
import io
import pickle
import re
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv

from plainfit.errors import UserError, abbreviate
from plainfit.logs import log
from plainfit.models import backbones
from plainfit.models.models import unfit_weights

Weights = dict[str, torch.Tensor]

ONE_READER = threading.Lock()  # torch has one list of allowed types for the process
AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
USUAL_PLACE = re.compile(r"((state_dict|model_state_dict|model|module)\.)*")
# Training scripts pickle scores and settings beside the weights. These are read as empty stand-ins, and never imported.
SKIPPED_TYPES = re.compile(
    r"(numpy|pathlib|datetime|typing|collections|types|omegaconf|easydict|lightning\w*|pytorch_lightning|"
    r"torch\.torch_version)\.[\w.]+|(dict|list|tuple|int|float|str|bool|range|slice|frozenset)"
)


class StandIn:
    """Takes any arguments and state, and does nothing with them."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


class DictStandIn:
    def __new__(cls, *_arguments: Any) -> Any:
        return OrderedDict()  # torch fills no other kind of mapping


def unpickled_with_stand_ins(file: io.BytesIO) -> Any:
    """torch names one type at a time that it does not know."""
    stand_ins: dict[str, type] = {}
    while True:
        file.seek(0)
        allowed: list = [(kind, name if "." in name else f"builtins.{name}") for name, kind in stand_ins.items()]
        try:
            with ONE_READER, torch.serialization.safe_globals([argparse.Namespace, *allowed]):  # timm stores one
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if not named or named[1] in stand_ins or len(stand_ins) > 50 or not SKIPPED_TYPES.fullmatch(named[1]):
                raise
            stand_ins[named[1]] = DictStandIn if named[1].lower().endswith("dict") else StandIn


def tensors_in(content: dict, place: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor, named by the keys that lead to it."""
    for key, value in content.items():
        if isinstance(value, torch.Tensor):
            yield f"{place}{key}".replace("_orig_mod.", ""), value  # torch.compile puts that in at any level
        elif isinstance(value, dict) and depth < 4:
            yield from tensors_in(value, f"{place}{key}.", depth + 1)


def find(content: dict[str, Any], model: torch.nn.Module, origin: str | Path) -> Weights:
    """The weights under whichever wrappers and prefix hold most of the model's names; a moving average first."""
    tensors, wanted = dict(tensors_in(content)), model.state_dict().keys()
    for backbone in backbones.BACKBONES:
        if renamed := backbone.from_makers_file(tensors):
            return renamed
    matches: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(matches.values(), default=0)
    places = [place for place, count in matches.items() if count == most]
    averages = [place for place in places if AVERAGE.search(place)]
    places = averages or [place for place in places if USUAL_PLACE.fullmatch(place)][:1] or places
    if len(places) > 1 and most > len(wanted) / 2:
        raise UserError(
            f"{origin} holds several models that fit, under {abbreviate(places, 4)} Save the one that you mean alone."
        )
    if averages:
        log(f"Taking the moving average of the weights in {origin}, from '{places[0].rstrip('.')}'")
    place = places[0] if most > len(wanted) / 2 else USUAL_PLACE.match(next(iter(tensors), ""))[0]  # type: ignore[index]
    return {name.removeprefix(place): tensor for name, tensor in tensors.items() if name.startswith(place)}


def adapted(weights: Weights, model: Any, old_size: list[int] | None = None) -> Weights:
    """For another number of channels or another image size. `old_size` is needed if the old one was not square."""
    if not unfit_weights(weights, model):
        return weights
    own, weights = model.state_dict(), dict(weights)
    first = next((name for name, tensor in own.items() if tensor.ndim == 4 and name.endswith("weight")), "")
    if first in weights and {weights[first].shape[1:2], own[first].shape[1:2]} == {(1,), (3,)}:
        is_grey = weights[first].shape[1] == 1  # timm adapts only from colour
        weights[first] = weights[first].repeat(1, 3, 1, 1) / 3 if is_grey else adapt_input_conv(1, weights[first])
        log(f"Adapted the first layer to {own[first].shape[1]} channel(s)")
    if old_size and hasattr(model, "num_prefix_tokens") and "pos_embed" in unfit_weights(weights, model):
        old_grid = [side // patch for side, patch in zip(old_size, model.patch_embed.patch_size, strict=True)]
        prefix = 0 if getattr(model, "no_embed_class", False) else model.num_prefix_tokens
        with suppress(RuntimeError, KeyError):
            weights["pos_embed"] = resample_abs_pos_embed(
                weights["pos_embed"], model.patch_embed.grid_size, old_grid, prefix
            )
    if unfit_weights(weights, model):
        # timm's filter for this family resamples position embeddings, and knows the names of the model's makers.
        with suppress(Exception):
            filtered = sys.modules[type(model).__module__].checkpoint_filter_fn(dict(weights), model)
            return min(weights, filtered, key=lambda candidate: len(unfit_weights(candidate, model)))
    return weights
