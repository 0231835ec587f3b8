"""Images to logits or features: the one path behind validation, the head fit, evaluate.py, predict.py and export.py.

Threads decode, which releases the GIL. On a CPU each also runs the model, on one core of its own: that is
quicker than sharing each convolution, and makes the numbers independent of the core count.
"""

import copy
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from errors import OUT_OF_MEMORY, UserError
from images import Encoded, UnreadableImage, without_stream
from label_kinds import AnyScores
from preprocess import Preprocess, memory_format
from spans import Spans, announce

if TYPE_CHECKING:  # prediction needs no cache
    from cache import Pixels
    from sources import Source


FOLDABLE: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()  # found once for a model
ONE_POOL = threading.Lock()  # a pool takes every core, so an application's threads take turns
MOST_REMEMBERED = 50_000  # training images, over a model's whole chain of runs


class TrainedOn(NamedTuple):
    """The images that a model has trained on, in all the runs that led to it."""

    contents: np.ndarray = np.empty(0, np.int64)  # `Source.content_hashes`
    is_complete: bool = False  # otherwise there may be more

    def rows_in(self, source: "Source") -> np.ndarray:
        """Call this on every rank."""
        if not len(self.contents):
            return np.empty(0, np.int64)
        return runtime.on_rank_0(lambda: np.flatnonzero(np.isin(source.content_hashes, self.contents)))

    def and_also(self, source: "Source") -> "TrainedOn":
        """Call this on every rank."""
        if len(source) <= MOST_REMEMBERED:
            contents = np.union1d(self.contents, runtime.on_rank_0(lambda: source.content_hashes))
            if len(contents) <= MOST_REMEMBERED:
                return TrainedOn(contents[contents != 0], self.is_complete)
        return TrainedOn(self.contents)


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
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    usual_temperature: float | None = None  # of models trained like this one; a fit on few images stays near it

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

    @cached_property
    def in_two_parts(self) -> tuple["Classifier", nn.Module]:
        """The backbone, which gives features, and the head on the CPU, which makes logits of them."""
        backbone = backbone_of(self)
        if backbone is None:
            raise UserError(NO_FEATURES.format(self.name))
        return backbone, head_on_cpu(self.model)

    def is_unfamiliar(self, features: torch.Tensor) -> list[bool]:
        assert self.familiar is not None
        nearest = cosines(self.familiar["features"], features).amax(1)
        return (nearest < self.familiar["threshold"]).tolist()

    def probabilities(self, images: Sequence[Encoded]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`. See `predict` for the forms of an image."""
        return self.calibrated(logits_of_images(self, images)).numpy()

    def predict(self, image: Encoded | Sequence[Encoded], unfamiliar: bool = False) -> Any:
        """(label, probability) for a path, a file's bytes, a binary file, a PIL image or an array; for a list, a list
        of those. An array is (height, width, channels) in RGB order: turn OpenCV's BGR with `array[..., ::-1]`.
        If an image can have several labels, it gets (labels, probabilities).
        With `unfamiliar`, a third value says whether the image is unlike any training image."""
        images: Any = image if isinstance(image, list | tuple) else [image]
        if unfamiliar and not self.familiar:
            raise UserError("this model holds no features of its training images. Store them with unfamiliar.py.")
        answers: list[tuple]
        if unfamiliar and images:
            backbone, head = self.in_two_parts
            features = logits_of_images(backbone, images)
            answers = label_kinds.answers(self.calibrated(head(features)), self.label_names, self.thresholds)
            answers = [(*answer, flag) for answer, flag in zip(answers, self.is_unfamiliar(features), strict=True)]
        else:
            probabilities = torch.from_numpy(self.probabilities(images))
            answers = label_kinds.answers(probabilities, self.label_names, self.thresholds)
        return answers if images is image else answers[0]


@dataclass
class Settings:
    device: torch.device
    batch_size: int
    threads: int
    flip: bool = False  # average with the mirror image
    dtype: torch.dtype | None = None  # of mixed precision
    profile: str | None = None  # the op name under which to write spans
    most_that_fit: int | None = None  # images at once, known after running out of memory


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


@torch.enable_grad()
def conv_bn_pairs(model: nn.Module, example: torch.Tensor) -> list[tuple[str, str]]:
    """The names of each convolution, and of the BatchNorm that alone reads its output. This runs the model, which
    must be the caller's own, and looks at autograd's graph: torch.fx would patch every module of the process."""
    calls: dict[nn.Module, list] = defaultdict(list)  # autograd's node for each output of a conv, or input of a norm

    def note(module: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        calls[module].append((output if type(module) is nn.Conv2d else inputs[0]).grad_fn)

    names = {module: name for name, module in model.named_modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d)}
    hooks = [module.register_forward_hook(note) for module in names]
    try:
        readers = readers_of_nodes(model(example.requires_grad_()).grad_fn)
    except Exception:  # a model that autograd cannot follow runs as it is
        return []
    finally:
        for hook in hooks:
            hook.remove()
    node_of = {module: nodes[0] for module, nodes in calls.items() if len(nodes) == 1 and readers[nodes[0]] == 1}
    conv_of = {node: module for module, node in node_of.items() if type(module) is nn.Conv2d}
    norms = [module for module in node_of if type(module) is nn.BatchNorm2d and module.track_running_stats]
    return [(names[conv_of[node_of[norm]]], names[norm]) for norm in norms if node_of[norm] in conv_of]


def readers_of_nodes(last: Any) -> Counter:
    """For each node of an autograd graph, how many others take its output."""
    readers: Counter = Counter()
    unvisited = [last]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                readers[node] += 1
                if readers[node] == 1:
                    unvisited.append(node)
    return readers


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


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
        example = torch.zeros(1, len(classifier.preprocess.mean), *classifier.preprocess.img_size)
        FOLDABLE[original] = conv_bn_pairs(model, example.to(device_of(model))) if has_norms else []
    for conv_name, norm_name in FOLDABLE[original]:
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        model.set_submodule(norm_name, nn.Identity())
    return replace(classifier, model=model.to(device, memory_format=memory_format(device)))


@torch.no_grad()
def logits_of(classifier: Classifier, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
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


def mean_of_views(classifier: Classifier, pixels: torch.Tensor, settings: Settings) -> torch.Tensor:
    with runtime.autocast(settings.device, settings.dtype):
        logits = classifier.logits(pixels).float()
        return (logits + classifier.logits(pixels.flip(2)).float()) / 2 if settings.flip else logits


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
        runtime.compute_on_one_core()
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

    threads_before = runtime.compute_on_one_core()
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
        return result._replace(logits=checked(result.logits.clone()))  # out of pinned memory, which is scarce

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
    scores = label_kinds.combine(runtime.gather(tally), source, classifier.classes, leaks)
    count_trained_on(scores, classifier.trained_on.rows_in(source), classifier.trained_on.is_complete)
    return scores


def count_trained_on(scores: AnyScores, rows: Any, is_complete: bool) -> None:
    others = scores.without_trained_on = scores.without(rows)
    if is_complete:
        scores.trained_on = scores.count - others["count"] if others else 0


def logits_of_images(classifier: Classifier, images: Sequence[Encoded]) -> torch.Tensor:
    """For Python callers, to whom an unreadable image is an exception."""
    is_one_array = isinstance(images, np.ndarray) and images.ndim in (2, 3) and np.atleast_3d(images).shape[2] <= 4
    if isinstance(images, str | bytes) or hasattr(images, "read") or is_one_array or not isinstance(images, Iterable):
        raise TypeError(f"expected a list of images, not one {type(images).__name__}")
    images, view = list(map(without_stream, images)), classifier.preprocess.evaluation_view
    settings = default_settings(classifier, device_of(classifier.model))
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
        return functional.linear(features, self.head.weight.flatten(1), self.head.bias)


def head_on_cpu(model: nn.Module) -> nn.Module:
    """A copy, for features that have left the device."""
    return copy.deepcopy(HeadAlone(model)).cpu().requires_grad_(False)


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
    return pixels.with_features(*features_of(backbone, pixels, settings))


@torch.no_grad()
def from_stored_features(
    classifier: Classifier, pixels: "Pixels", batches: Iterable[list[int]]
) -> Generator[Result, None, None]:
    assert pixels.features is not None
    head = head_on_cpu(classifier.model)
    for batch in batches:
        rows = [row for row in batch if pixels.feature_rows[row] >= 0]
        errors = {row: pixels.why_unreadable(row) for row in batch if pixels.feature_rows[row] < 0}
        logits = head(pixels.features[pixels.feature_rows[rows]]) if rows else torch.empty(0, 0)
        yield Result(batch, errors, [pixels[row] for row in rows], checked(logits))


def cosines(reference: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Of each feature vector to each row of the reference."""
    return functional.normalize(features.float()) @ functional.normalize(reference.float()).T
