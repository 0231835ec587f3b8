"""Images to logits: the one path behind validation, evaluate.py, predict.py and export.py.

Threads decode, which releases the GIL. On a CPU each also runs the model, on one core of its own: that is
quicker than sharing each convolution, and makes the numbers independent of the core count.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse

import runtime
from cache import Pixels
from config import Config
from errors import UserError
from images import UnreadableImage
from models import Classifier
from onnx_model import OnnxModel
from spans import Spans, announce


@dataclass
class Settings:
    device: torch.device
    batch_size: int
    threads: int
    flip: bool = False  # average with the mirror image
    dtype: torch.dtype | None = None  # of mixed precision
    profile: str | None = None  # the op name under which to write spans


class Result(NamedTuple):
    keys: list  # the batch as it was asked for
    errors: dict[Any, str]  # those that could not be read; `pixels` and `logits` have a row for each of the others
    pixels: list[np.ndarray]
    logits: torch.Tensor

    @property
    def readable(self) -> list:
        return [key for key in self.keys if key not in self.errors]


def default_settings(classifier: Classifier, device: torch.device, batch_size: int | None = None) -> Settings:
    if device.type != "cpu":
        return Settings(device, batch_size or 64, min(16, runtime.CORES))
    height, width = classifier.preprocess.img_size  # small batches stay in the processor's cache
    return Settings(device, batch_size or min(64, max(1, 8 * 224 * 224 // (height * width))), runtime.CORES)


def prepare(classifier: Classifier, args: Config, script: str) -> tuple[Classifier, Settings]:
    """Start the process for evaluate.py or predict.py, as their flags ask."""
    is_onnx = isinstance(classifier.model, OnnxModel)
    if is_onnx and (args.amp or args.device not in ("auto", "cpu")):
        raise UserError("an ONNX file runs on the CPU, as it was exported. Drop --device and --amp.")
    device = runtime.start("cpu" if is_onnx else args.device)
    settings = default_settings(classifier, device, args.batch_size)
    settings.flip, settings.dtype = args.flip, runtime.amp_dtype(args.amp, device)
    if args.workers is not None:
        settings.threads = max(1, args.workers)
    if args.profile:
        settings.profile = script
        announce(script, settings.batch_size, settings.threads, device)
    return optimized(classifier, device), settings


def optimized(classifier: Classifier, device: torch.device) -> Classifier:
    """A copy for inference alone: channels_last, with BatchNorm folded into the convolutions where torch can."""
    if isinstance(classifier.model, OnnxModel):
        return classifier
    model = copy.deepcopy(classifier.model).eval().requires_grad_(False)
    if any(type(module) is nn.BatchNorm2d for module in model.modules()):
        with suppress(Exception):  # a model that cannot be traced runs as it is
            model = fuse(model)
    return replace(classifier, model=model.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]


@torch.no_grad()
def logits_of(classifier: Classifier, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
    with torch.autocast(settings.device.type, settings.dtype) if settings.dtype else nullcontext():
        views = [pixels, pixels.flip(2)] if settings.flip else [pixels]
        logits = sum(classifier.logits(view).float() for view in views) / len(views)
    assert isinstance(logits, torch.Tensor)
    if not logits.isfinite().all():
        raise UserError("the model's output is not finite: its weights have diverged. Train with a lower lr.")
    return logits


def batched(keys: Iterable, size: int) -> Iterator[list]:
    keys = iter(keys)
    while batch := list(islice(keys, size)):
        yield batch


def own_batches(length: int, batch_size: int) -> Iterator[list[int]]:
    """This rank's run of whole batches, perhaps none. Nothing is padded, and an image's batch is the same for any
    number of ranks."""
    starts = np.array_split(np.arange(0, length, batch_size), runtime.WORLD_SIZE)[runtime.RANK]
    return (list(range(start, min(start + batch_size, length))) for start in starts)


def run(
    classifier: Classifier, batches: Iterable[list], load: Callable[[Any], np.ndarray], settings: Settings
) -> Iterator[Result]:
    """Results in the order of `batches`, with only a few in memory. `load` gives one key's evaluation view."""
    device = settings.device
    local, numbers = threading.local(), count()

    def begin_thread() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        local.spans = Spans(bool(settings.profile), settings.profile or "", next(numbers), device)

    def forward(keys: list, errors: dict, pixels: list[np.ndarray], spans: Spans) -> Result:
        if not pixels:
            return Result(keys, errors, [], torch.empty(0, len(classifier.classes)))
        with spans("transfer", on_device=True):
            stacked = torch.from_numpy(np.stack(pixels)).to(device)
        with spans("forward", on_device=True):
            logits = logits_of(classifier, stacked, settings)
        spans.flush()
        return Result(keys, errors, pixels, logits)

    def work(keys: list) -> Result | partial[Result]:
        pixels, errors = [], {}
        with local.spans("decode"):
            for key in keys:
                try:
                    pixels.append(load(key))
                except UnreadableImage as reason:
                    errors[key] = str(reason)
        rest = partial(forward, keys, errors, pixels, local.spans)
        # Only the calling thread drives a GPU: MPS is not thread-safe, and cuDNN tunes anew in each thread.
        return rest() if device.type == "cpu" else rest

    def oldest() -> Result:
        outcome = pending.popleft().result()
        return outcome if isinstance(outcome, Result) else outcome()

    pending: deque[Future] = deque()
    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(settings.threads, initializer=begin_thread)
    try:
        for keys in batches:
            pending.append(pool.submit(work, keys))
            if len(pending) > settings.threads + 1:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads_before)


def over_set(classifier: Classifier, pixels: Pixels, settings: Settings, title: str) -> Iterator[Result]:
    """This rank's share of a set, with a progress bar. The keys are rows."""
    count = len(pixels.source)
    with runtime.progress_bar(title, count // runtime.WORLD_SIZE, unit="img") as bar:
        for result in run(classifier, own_batches(count, settings.batch_size), pixels.__getitem__, settings):
            bar.update(len(result.keys))
            yield result
