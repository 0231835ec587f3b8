"""Images to logits: the one path behind validation, the head fit, evaluate.py, predict.py and export.py.

Threads decode, which releases the GIL. On a CPU each also runs the model, on one core of its own: that is
quicker than sharing each convolution, and makes the numbers independent of the core count.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from plainfit.errors import OUT_OF_MEMORY, UnreadableImage, UserError
from plainfit.imaging.images import Encoded
from plainfit.imaging.preprocess import Preprocess
from plainfit.job import devices, runtime
from plainfit.job.process import CORES, RANK, WORLD_SIZE, batched, in_passing_thread
from plainfit.job.spans import Spans
from plainfit.scores import answers

ONE_POOL = threading.Lock()  # a pool takes every core, so an application's threads take turns


def forget_other_threads() -> None:
    """A forked process has none of them, and would wait for ever for a lock that one of them held."""
    global ONE_POOL
    ONE_POOL = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=forget_other_threads)


class Runnable(Protocol):
    """What is needed here of a `models.Classifier`."""

    model: nn.Module
    classes: list[str]
    preprocess: Preprocess

    def logits(self, pixels: torch.Tensor) -> torch.Tensor: ...


@dataclass
class Settings:
    device: torch.device
    batch_size: int
    threads: int
    flip: bool = False  # average with the mirror image
    dtype: torch.dtype | None = None  # of mixed precision
    profile: str | None = None  # the op name under which to write spans
    most_that_fit: int | None = None  # images at once, known after running out of memory
    purpose: str = "Running the model on the images"  # for a progress bar


class Result(NamedTuple):
    keys: list  # the batch as it was asked for
    errors: dict[Any, str]  # those that could not be read; `pixels` and `logits` have a row for each of the others
    pixels: list[np.ndarray]
    logits: torch.Tensor

    @property
    def readable(self) -> list:
        return [key for key in self.keys if key not in self.errors]


class Decoded(NamedTuple):
    result: Result  # still without logits
    stacked: torch.Tensor | None  # None if no image could be read
    spans: Spans


def default_settings(classifier: Runnable, device: torch.device, batch_size: int | None = None) -> Settings:
    if device.type != "cpu":
        return Settings(device, batch_size or 64, min(16, CORES))
    height, width = classifier.preprocess.img_size  # small batches stay in the processor's cache
    return Settings(device, batch_size or min(64, max(1, 8 * 224 * 224 // (height * width))), CORES)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@torch.no_grad()
def logits_of(classifier: Runnable, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
    """On a GPU this only queues the work, so the caller checks the result. A batch that does not fit the memory is
    done in halves, as are all later ones."""
    while True:
        at_once = min(len(pixels), settings.most_that_fit or len(pixels))
        try:
            logits = torch.cat([mean_of_views(classifier, part, settings) for part in pixels.split(at_once)])
        except RuntimeError as error:
            if at_once == 1 or not OUT_OF_MEMORY.search(str(error)):
                raise
            settings.most_that_fit = at_once // 2
        else:
            return checked(logits) if logits.is_cpu else logits


def mean_of_views(classifier: Runnable, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
    with devices.autocast(settings.device, settings.dtype):
        logits = classifier.logits(pixels).float()
        return (logits + classifier.logits(pixels.flip(2)).float()) / 2 if settings.flip else logits


def checked(logits: torch.Tensor) -> torch.Tensor:
    if not logits.isfinite().all():
        raise UserError("the model's output is not finite: its weights have diverged. Train with a lower lr.")
    return logits


def own_batches(length: int, batch_size: int) -> Iterator[list[int]]:
    """This rank's run of whole batches, perhaps none. Nothing is padded, and an image's batch is the same for any
    number of ranks."""
    starts = np.array_split(np.arange(0, length, batch_size), WORLD_SIZE)[RANK]
    return (list(range(start, min(start + batch_size, length))) for start in starts)


def run(
    classifier: Runnable,
    batches: Iterable[list],
    load: Callable[[Any], np.ndarray],
    settings: Settings,
    fetch: Callable[[Any], Any] = lambda key: key,
) -> Generator[Result, None, None]:
    """Results in the order of `batches`, with only a few in memory, and their logits on the CPU.
    `load(fetch(key))` gives a key's evaluation view: `fetch` is called in order, and `load` in several threads."""
    device = settings.device
    local, numbers = threading.local(), count()

    def begin_thread() -> None:
        devices.compute_on_one_core()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        local.spans = Spans(bool(settings.profile), settings.profile or "", next(numbers), device)

    def work(keys: list, fetched: list) -> Decoded | Result:
        pixels, errors = [], {}
        with local.spans("decode"):
            for key, item in zip(keys, fetched, strict=True):
                try:
                    pixels.append(load(item))
                except UnreadableImage as reason:
                    errors[key] = str(reason)
            stacked = torch.from_numpy(np.stack(pixels)) if pixels else None
            if stacked is not None and device.type == "cuda":
                stacked = stacked.pin_memory()
        decoded = Decoded(Result(keys, errors, pixels, torch.empty(0, len(classifier.classes))), stacked, local.spans)
        # Only the calling thread drives a GPU: MPS is not thread-safe, and cuDNN tunes anew in each thread.
        return forward(classifier, decoded, settings) if device.type == "cpu" else decoded

    def in_order() -> Iterator[Any]:
        pending: deque[Future] = deque()
        for keys in batches:
            with runtime.waiting_for_input():
                pending.append(pool.submit(work, keys, [fetch(key) for key in keys]))
            if len(pending) > settings.threads + 1:
                yield waited_for(pending.popleft())
        yield from map(waited_for, pending)

    threads_before = devices.compute_on_one_core()
    pool = ThreadPoolExecutor(settings.threads, initializer=begin_thread)
    try:
        if device.type == "cuda":
            yield from overlapped(classifier, in_order(), settings)
        else:
            for done in in_order():
                yield done if isinstance(done, Result) else forward(classifier, done, settings)
    finally:
        with runtime.waiting_for_input():
            pool.shutdown(cancel_futures=True)
        if threads_before > 1:
            torch.set_num_threads(threads_before)


def waited_for(future: Future) -> Any:
    with runtime.waiting_for_input():
        return future.result()


def forward(classifier: Runnable, decoded: Decoded, settings: Settings) -> Result:
    if decoded.stacked is None:
        return decoded.result
    with decoded.spans("transfer", on_device=True):
        pixels = decoded.stacked.to(settings.device)
    with decoded.spans("forward", on_device=True):
        logits = logits_of(classifier, pixels, settings)
    return decoded.result._replace(logits=logits if logits.is_cpu else checked(logits.cpu()))


def overlapped(classifier: Runnable, batches: Iterator[Decoded], settings: Settings) -> Iterator[Result]:
    """On CUDA. A batch is copied and queued before the host waits for the one before, so the GPU always has work."""
    queued: deque[tuple[Result, torch.cuda.Event, Spans]] = deque()

    def oldest() -> Result:
        result, copied_back, spans = queued.popleft()
        copied_back.synchronize()
        spans.flush(wait=not queued)
        return result._replace(logits=checked(result.logits.clone()))  # out of pinned memory, which is scarce

    def copied(decoded: Decoded) -> Decoded:
        if decoded.stacked is None:
            return decoded
        with decoded.spans("transfer", on_device=True):
            return decoded._replace(stacked=decoded.stacked.to(settings.device, non_blocking=True))

    for result, pixels, spans in devices.copied_ahead(map(copied, batches), settings.device):
        if pixels is not None:
            with spans("forward", on_device=True):
                result = result._replace(logits=logits_of(classifier, pixels, settings).to("cpu", non_blocking=True))
        queued.append((result, torch.cuda.current_stream(settings.device).record_event(), spans))
        if len(queued) > 1:
            yield oldest()
    while queued:
        yield oldest()


def taking_turns(device: torch.device) -> AbstractContextManager:
    """For an application's threads: MPS crashes when two use it at once."""
    return ONE_POOL if device.type == "mps" else nullcontext()


def logits_of_images(classifier: Runnable, images: Sequence[Encoded]) -> np.ndarray:
    """For Python callers."""
    listed, view = answers.listed_images(images), classifier.preprocess.evaluation_view
    settings = default_settings(classifier, device_of(classifier.model))
    if len(listed) == 1:  # quicker with all cores on the one image
        pixels = torch.from_numpy(view(listed[0]))[None]

        def compute() -> np.ndarray:
            return checked(logits_of(classifier, pixels.to(settings.device), settings).cpu()).numpy()

        with taking_turns(settings.device):
            return in_passing_thread(compute) if settings.device.type == "cpu" else compute()
    batches, found = batched(range(len(listed)), settings.batch_size), []
    with ONE_POOL, closing(run(classifier, batches, view, settings, fetch=listed.__getitem__)) as results:
        for result in results:
            answers.refuse_unreadable(listed, result.errors)
            found.append(result.logits.numpy())
    return np.concatenate(found) if found else np.empty((0, len(classifier.classes)), np.float32)
