"""Images to logits or features: the one path behind validation, the head fit, evaluate.py, predict.py and export.py.

Threads decode, which releases the GIL. On a CPU each also runs the model, on one core of its own: that is
quicker than sharing each convolution, and makes the numbers independent of the core count.
"""

import copy
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count, islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

import label_kinds
import runtime
from config import Config
from errors import UserError
from images import Encoded, UnreadableImage
from label_kinds import AnyScores
from preprocess import Preprocess, memory_format
from spans import Spans, announce

if TYPE_CHECKING:  # prediction needs no cache
    from cache import Pixels


FOLDABLE: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()  # tracing is slow, so once a model
ONE_POOL = threading.Lock()  # a pool changes torch's thread count for as long as it runs


@dataclass
class Classifier:
    """A model with all that it needs to label an image."""

    model: nn.Module
    name: str
    kwargs: dict[str, Any]
    classes: list[str]
    preprocess: Preprocess
    temperature: float = 1.0
    descriptions: list[str] | None = None  # for classes that are ids, such as ImageNet's
    trained_with: dict[str, Any] = field(default_factory=dict)  # the options of its run, where known
    thresholds: list[float] | None = None  # one for each class, if an image can have several labels
    familiar: dict[str, Any] | None = None  # what unfamiliar.py stored

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def is_exported(self) -> bool:
        """An ONNX file, which normalises the pixels itself."""
        return getattr(self.model, "takes_pixels", False)

    @property
    def label_names(self) -> list[str]:
        return self.descriptions or self.classes

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 (batch, height, width, channels)."""
        return self.model(pixels if self.is_exported else self.preprocess.normalize(pixels))

    def calibrated(self, logits: torch.Tensor) -> torch.Tensor:
        return label_kinds.probabilities(logits / self.temperature, self.multi_label)

    def is_unfamiliar(self, features: torch.Tensor) -> list[bool]:
        assert self.familiar is not None
        nearest = cosines(self.familiar["features"], features).amax(1)
        return (nearest < self.familiar["threshold"]).tolist()

    def probabilities(self, images: Sequence[Encoded]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        return self.calibrated(logits_of_images(self, images)).numpy()

    def predict(self, image: Encoded | Sequence[Encoded]) -> Any:
        """(label, probability) for a path, a file's bytes, a PIL image or an array; for a list, a list of those.
        If an image can have several labels, it gets (labels, probabilities)."""
        images: Any = image if isinstance(image, list | tuple) else [image]
        answers = label_kinds.answers(torch.from_numpy(self.probabilities(images)), self.label_names, self.thresholds)
        return answers if images is image else answers[0]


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


class Decoded(NamedTuple):
    result: Result  # still without logits
    stacked: torch.Tensor | None  # None if no image could be read
    spans: Spans


def default_settings(classifier: Classifier, device: torch.device, batch_size: int | None = None) -> Settings:
    if device.type != "cpu":
        return Settings(device, batch_size or 64, min(16, runtime.CORES))
    height, width = classifier.preprocess.img_size  # small batches stay in the processor's cache
    return Settings(device, batch_size or min(64, max(1, 8 * 224 * 224 // (height * width))), runtime.CORES)


def prepare(classifier: Classifier, args: Config, script: str) -> tuple[Classifier, Settings]:
    """Start the process for evaluate.py or predict.py, as their flags ask."""
    if classifier.is_exported and (args.amp or args.device not in ("auto", "cpu")):
        raise UserError("an ONNX file runs on the CPU, as it was exported. Drop --device and --amp.")
    device = runtime.start("cpu" if classifier.is_exported else args.device)
    settings = default_settings(classifier, device, args.batch_size)
    settings.flip, settings.dtype = args.flip, runtime.amp_dtype(args.amp, device)
    if args.workers is not None:
        settings.threads = max(1, args.workers)
    if args.profile:
        settings.profile = script
        announce(script, settings.batch_size, settings.threads, device, amp=bool(settings.dtype))
    return optimized(classifier, device), settings


def conv_bn_pairs(model: nn.Module) -> list[tuple[str, str]]:
    """The names of each convolution, and of the BatchNorm that alone reads its output."""
    try:
        calls = [node for node in torch.fx.Tracer().trace(model).nodes if node.op == "call_module"]
    except Exception:  # a model that cannot be traced runs as it is
        return []
    uses = Counter(node.target for node in calls)
    module_of = {node: model.get_submodule(node.target) for node in calls if uses[node.target] == 1}
    norms = [
        node for node, module in module_of.items() if type(module) is nn.BatchNorm2d and module.track_running_stats
    ]
    return [
        (conv.target, norm.target)
        for norm in norms
        for conv in norm.all_input_nodes
        if type(module_of.get(conv)) is nn.Conv2d and len(conv.users) == 1
    ]


def optimized(classifier: Classifier, device: torch.device, share_weights: bool = False) -> Classifier:
    """A copy for inference alone, with BatchNorm folded into the convolutions where that can be done.
    With `share_weights` it is quick to make, and valid only until the model changes."""
    original = classifier.model
    if classifier.is_exported:
        return classifier
    shared = {id(weight): nn.Parameter(weight.detach()) for weight in original.parameters() if share_weights}
    model: Any = copy.deepcopy(original, shared).eval().requires_grad_(False)
    if original not in FOLDABLE:
        has_norms = any(type(module) is nn.BatchNorm2d for module in model.modules())
        FOLDABLE[original] = conv_bn_pairs(model) if has_norms else []
    for conv_name, norm_name in FOLDABLE[original]:
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        model.set_submodule(norm_name, nn.Identity())
    return replace(classifier, model=model.to(device, memory_format=memory_format(device)))


@torch.no_grad()
def logits_of(classifier: Classifier, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
    """On a GPU this only queues the work, so the caller checks the result."""
    with runtime.autocast(settings.device, settings.dtype):
        views = [pixels, pixels.flip(2)] if settings.flip else [pixels]
        logits = sum(classifier.logits(view).float() for view in views) / len(views)
    assert isinstance(logits, torch.Tensor)
    return checked(logits) if logits.is_cpu else logits


def checked(logits: torch.Tensor) -> torch.Tensor:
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
    classifier: Classifier,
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

    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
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
        torch.set_num_threads(threads_before)


def waited_for(future: Future) -> Any:
    with runtime.waiting_for_input():
        return future.result()


def forward(classifier: Classifier, decoded: Decoded, settings: Settings) -> Result:
    if decoded.stacked is None:
        return decoded.result
    with decoded.spans("transfer", on_device=True):
        pixels = decoded.stacked.to(settings.device)
    with decoded.spans("forward", on_device=True):
        logits = logits_of(classifier, pixels, settings)
    return decoded.result._replace(logits=logits if logits.is_cpu else checked(logits.cpu()))


def overlapped(classifier: Classifier, batches: Iterator[Decoded], settings: Settings) -> Iterator[Result]:
    """On CUDA. A batch is copied and queued before the host waits for the one before, so the GPU always has work."""
    copy_stream, compute_stream = torch.cuda.Stream(settings.device), torch.cuda.current_stream(settings.device)
    queued: deque[tuple[Result, torch.cuda.Event, Spans]] = deque()

    def oldest() -> Result:
        result, copied_back, spans = queued.popleft()
        copied_back.synchronize()
        spans.flush(wait=not queued)
        checked(result.logits)
        return result

    for result, stacked, spans in batches:
        if stacked is not None:
            with torch.cuda.stream(copy_stream), spans("transfer", on_device=True):
                pixels = stacked.to(settings.device, non_blocking=True)
            compute_stream.wait_stream(copy_stream)
            pixels.record_stream(compute_stream)  # or the next copy could reuse its memory too early
            with spans("forward", on_device=True):
                result = result._replace(logits=logits_of(classifier, pixels, settings).to("cpu", non_blocking=True))
        queued.append((result, compute_stream.record_event(), spans))
        if len(queued) > 1:
            yield oldest()
    while queued:
        yield oldest()


def over_set(classifier: Classifier, pixels: "Pixels", settings: Settings, title: str) -> Generator[Result, None, None]:
    """This rank's share of a set, with a progress bar. The keys are rows."""
    source, batches = pixels.source, own_batches(len(pixels.source), settings.batch_size)
    if pixels.features is not None:
        results = from_stored_features(classifier, pixels, batches)
    elif pixels.is_streamed:
        results = run(classifier, batches, pixels.view, settings, fetch=source.read)
    else:
        results = run(classifier, batches, pixels.__getitem__, settings)
    with runtime.progress_bar(title, len(source) // runtime.WORLD_SIZE, unit="img") as bar, closing(results):
        for result in results:
            bar.update(len(result.keys))
            yield result


def evaluate(
    classifier: Classifier,
    pixels: "Pixels",
    settings: Settings,
    temperatures: Sequence[float] | None = None,
    signals: Sequence[int] = (),
    leaks: Sequence[int] = (),
    watched: int | None = None,
) -> AnyScores:
    """Every rank scores its share and gets the whole result. Given `temperatures`, the best of them is fitted.
    If `signals` fills meanwhile, all ranks raise InterruptedError. `leaks` are rows that have a copy in training."""
    source, tally = pixels.source, label_kinds.new_tally(classifier, temperatures, watched)
    results = over_set(classifier, pixels, settings, "Evaluating")
    for result in takewhile(lambda _: not signals, results):
        tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
        if rows := result.readable:
            tally.add(rows, source.labels[rows], result.logits, result.pixels)
    results.close()
    if runtime.on_any_rank(bool(signals))[0]:
        raise InterruptedError
    return label_kinds.combine(runtime.gather(tally), source, classifier.classes, leaks)


def logits_of_images(classifier: Classifier, images: Sequence[Encoded]) -> torch.Tensor:
    """For Python callers, to whom an unreadable image is an exception."""
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise TypeError(f"expected a list of images, not one {type(images).__name__}")
    images, view = list(images), classifier.preprocess.evaluation_view
    settings = default_settings(classifier, next(classifier.model.parameters(), torch.empty(0)).device)
    if len(images) == 1:  # quicker with all cores on the one image
        return logits_of(classifier, torch.from_numpy(view(images[0]))[None].to(settings.device), settings).cpu()
    batches, found = batched(range(len(images)), settings.batch_size), []
    with ONE_POOL, closing(run(classifier, batches, view, settings, fetch=images.__getitem__)) as results:
        for result in results:
            for index, reason in result.errors.items():
                name = f" ({images[index]})" if isinstance(images[index], str | os.PathLike) else ""
                raise UnreadableImage(f"item {index} of the list{name}: {reason}")
            found.append(result.logits)
    return torch.cat(found) if found else torch.empty(0, len(classifier.classes))


# Features are what a model's head sees. The head fit, --model auto, the audit, --unfamiliar and --embeddings use them.

NO_FEATURES = "the output of {} is not one linear layer on one feature vector, so it has no features to give"


def linear_head(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer, if it is a linear one or the 1x1 convolution that some models use in its place."""
    head: Any = getattr(model, "get_classifier", lambda: None)()
    is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1) and head.groups == 1
    return head if (isinstance(head, nn.Linear) or is_pointwise) and head.bias is not None else None


class HeadAlone(nn.Module):
    """A model's head, applied to stored features. It shares the model's weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.head: Any = linear_head(model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        weight, bias = (values.to(features.device) for values in (self.head.weight, self.head.bias))
        return functional.linear(features, weight.flatten(1), bias)


@torch.no_grad()
def backbone_of(classifier: Classifier) -> Classifier | None:
    """A copy without the head, whose "logits" are features. None unless the head, given those, reproduces the
    model's output on a trial batch: some models go on computing after it, or have a second head."""
    head = linear_head(classifier.model)
    if head is None:
        return None
    trial = copy.deepcopy(classifier.model).eval()
    name = next(name for name, part in classifier.model.named_modules() if part is head)
    trial_head, generator = HeadAlone(trial), torch.Generator().manual_seed(0)
    trial_head.head.weight.copy_(torch.randn(head.weight.shape, generator=generator))  # a new head may be all zeros
    shape = (2, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(head.weight.device)
    backbone = replace(classifier, model=trial)
    expected = backbone.logits(pixels)
    trial.set_submodule(name, nn.Identity())
    try:
        found = trial_head(backbone.logits(pixels))
    except RuntimeError:  # the features have another shape than the rest of the model expects
        return None
    agrees = found.shape == expected.shape and (found - expected).abs().max() <= 1e-2 * expected.abs().max()
    return backbone if agrees else None


def features_of(
    backbone: Classifier, pixels: "Pixels", settings: Settings, title: str = "Reading features"
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and their features, on the CPU. The ranks share the work, and each gets all of it."""
    extractor = optimized(backbone, settings.device, share_weights=True)
    results = over_set(extractor, pixels, settings, title)
    own_batches = [(result.readable, result.logits) for result in results if result.readable]
    batches = [batch for of_rank in runtime.gather(own_batches) for batch in of_rank]
    if not batches:
        return np.empty(0, np.int64), torch.empty(0, 0)
    rows, features = zip(*batches, strict=True)
    return np.concatenate(rows), torch.cat(features)


def with_features(backbone: Classifier, pixels: "Pixels", settings: Settings) -> "Pixels":
    readable, features = features_of(backbone, pixels, settings)
    feature_rows = np.full(len(pixels.source), -1)
    feature_rows[readable] = np.arange(len(readable))
    return replace(pixels, features=features, feature_rows=feature_rows)


@torch.no_grad()
def from_stored_features(
    classifier: Classifier, pixels: "Pixels", batches: Iterable[list[int]]
) -> Generator[Result, None, None]:
    assert pixels.features is not None
    head = HeadAlone(classifier.model)
    for batch in batches:
        rows = [row for row in batch if pixels.feature_rows[row] >= 0]
        errors = {row: pixels.why_unreadable(row) for row in batch if pixels.feature_rows[row] < 0}
        logits = head(pixels.features[pixels.feature_rows[rows]]) if rows else torch.empty(0, 0)
        yield Result(batch, errors, [pixels[row] for row in rows], checked(logits))


def cosines(reference: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Of each feature vector to each row of the reference."""
    return functional.normalize(features.float()) @ functional.normalize(reference.float()).T
