"""What a model's makers have published: its weights, architecture and preprocessing, fetched without hanging."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants as hub_constants
from huggingface_hub import get_session, try_to_load_from_cache
from timm.data import resolve_data_config
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path

from plainfit.downloads import refuse_lfs_pointer
from plainfit.errors import UserError, abbreviate, root_cause, suggestion
from plainfit.imaging.preprocess import Preprocess
from plainfit.logs import log
from plainfit.models.backbones import traits_of

HUB_SECONDS = 20


@cache
def hub_answers() -> bool:
    """Only silence and a proxy's refusal count. The hub's client deals with a refused or dropped connection."""
    problems: list[str] = []

    def ask() -> None:
        try:
            get_session().head(hub_constants.ENDPOINT, timeout=2 * HUB_SECONDS)
        except Exception as error:  # its kinds depend on the client's version
            problems.append(type(error).__name__)

    for _ in range(2):
        asking = threading.Thread(target=ask, daemon=True)  # looking up the name has no timeout of its own
        asking.start()
        asking.join(HUB_SECONDS / 2)
        if not asking.is_alive() and "ProxyError" not in problems:
            return True
    log(f"Note: {hub_constants.ENDPOINT} does not answer, so only weights that were downloaded before are used")
    return False


@contextmanager
def offline_without_hub(needs_hub: bool) -> Iterator[None]:
    """Behind a firewall that drops traffic, the hub's client would wait and retry for minutes, for each file."""
    gives_up = needs_hub and not hub_constants.HF_HUB_OFFLINE and not hub_answers()
    if gives_up:
        hub_constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        if gives_up:
            hub_constants.HF_HUB_OFFLINE = False


def announce_downloads(names: Iterable[str]) -> None:
    """Of those models that are backbones."""
    sizes = {row.repository: row.megabytes for row in map(traits_of, names) if row.repository}
    missing = {place: size for place, size in sizes.items() if not try_to_load_from_cache(place, "model.safetensors")}
    if missing:
        each = abbreviate(f"{place} ({size} MB)" for place, size in missing.items())
        log(f"{sum(missing.values()):,} MB will be downloaded from huggingface.co, once: {each}")


def is_on_hub(name: str) -> bool:
    if traits_of(name).repository or parse_model_name(name)[0] == "hf-hub":
        return True
    return bool(getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)) if timm.is_model(name) else False


def refuse_full_disk(error: BaseException) -> None:
    """That is no missing model, and another must not be taken in its place."""
    if re.search(r"No space left|Disk quota exceeded|not enough space", f"{error} {root_cause(error)}"):
        raise OSError(f"the disk of {hub_constants.HF_HUB_CACHE} is full. Free some space, or set HF_HOME.") from None


# What a model's makers published about it: its architecture and its preprocessing.


def published_config(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """(registry name, pretrained configuration, model arguments) for what a user may type as a model."""
    traits = traits_of(name)
    if traits.published_as:
        return traits.name, *published_config(traits.published_as)[1:]
    hub, identifier = parse_model_name(traits.name)
    if hub == "local-dir":  # timm takes the first of these
        refuse_lfs_pointer(*[*Path(identifier).glob("*.safetensors"), *Path(identifier).glob("*.bin")][:1])
    try:
        if hub in ("hf-hub", "local-dir"):
            read_config = load_model_config_from_hf if hub == "hf-hub" else load_model_config_from_path
            with offline_without_hub(hub == "hf-hub"):
                published, architecture, kwargs = read_config(identifier)
            kwargs.pop("num_classes", None)  # `build` decides that
            return architecture, published, kwargs
        if hub is None and timm.is_model(identifier):
            found = timm.models.get_pretrained_cfg(identifier)
            return identifier, found.to_dict() if found else {}, dict(traits.model_kwargs)
    except Exception as error:  # an unknown tag, or any of the hub's errors
        raise UserError(f"cannot look up the model '{name}': {root_cause(error)}") from None
    raise UserError(
        f"unknown model '{name}'.{suggestion(identifier, timm.list_models())} timm.list_models() has all. "
        "For one of your own, give the file that registers it with --extra-import."
    )


def resolve_preprocess(given: dict[str, Any], published: dict[str, Any], base: Preprocess | None = None) -> Preprocess:
    """The options that the user gave, over those of `base`, or else over the model's published ones."""
    if base is None:
        own = resolve_data_config({}, pretrained_cfg={"input_size": (3, 224, 224), **published})
        mode = "pad" if own["crop_mode"] == "border" else own["crop_mode"]
        base = Preprocess(own["input_size"][1:], own["mean"], own["std"], own["crop_pct"], mode, own["interpolation"])
    chosen = {key: given.get(key) or value for key, value in vars(base).items()}
    if chosen["crop_mode"] not in ("center", base.crop_mode) and not given.get("crop_pct"):
        chosen["crop_pct"] = 1.0  # whoever asks for squash or pad wants the edges too
    channels = given.get("in_chans") or len(base.mean)
    for key in ("mean", "std"):
        values = [float(value) for value in chosen[key]]
        if given.get(key) and len(values) > channels:
            raise UserError(f"{key} has {len(values)} values, but in_chans is {channels}")
        chosen[key] = values if len(values) == channels else [sum(values) / len(values)] * channels
    chosen["img_size"] = (list(chosen["img_size"]) * 2)[:2]
    return Preprocess(**chosen)


def shape_arguments(preprocess: Preprocess, published: dict[str, Any]) -> dict[str, Any]:
    fixed_size = {"img_size": preprocess.img_size} if published.get("fixed_input_size") else {}
    return {"in_chans": len(preprocess.mean), **fixed_size}
