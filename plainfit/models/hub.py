"""Reach the Hugging Face hub without hanging where it does not answer."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import timm
from huggingface_hub import constants as hub_constants
from huggingface_hub import get_session, try_to_load_from_cache
from timm.models import parse_model_name

from plainfit.errors import abbreviate, root_cause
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
