"""A source to ordered uint8 training batches, and --preview's picture of one. The order follows from (seed, epoch)."""

import math
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset, get_worker_info

from plainfit.data import cache
from plainfit.data.cache import Features
from plainfit.data.image_set import Source
from plainfit.data.shards import Shards
from plainfit.errors import WORKER_KILLED, UnreadableImage, UserError
from plainfit.features.extraction import features_of, training_features_dtype
from plainfit.files import save_picture
from plainfit.imaging.images import configure_process
from plainfit.imaging.preprocess import Preprocess
from plainfit.imaging.tensors import normalized
from plainfit.job import devices, ranks, runtime
from plainfit.job.process import CORES, LOCAL_WORLD_SIZE, RANK, WORLD_SIZE
from plainfit.job.spans import Spans
from plainfit.logs import log
from plainfit.models import inference, loading, models
from plainfit.models.models import Classifier
from plainfit.options.options import Config, updated
from plainfit.runs.run_state import Run
from plainfit.scores import label_kinds
from plainfit.splits.splits import Splits
from plainfit.training import augment
from plainfit.training.augment import MakeTransform, OwnTransform, checked_transform

SHARED_MEMORY = "/dev/shm"
MOST_SPAWNED_WORKERS = 4  # by default; each takes seconds and hundreds of MB to import torch
MOST_STORED_FEATURES = 2**29  # numbers, or 2 GiB


class Request(NamedTuple):
    """One rank's batch, before it is loaded."""

    epoch: int
    position: int  # of its first image in the epoch's order
    rows: np.ndarray
    step_images: int  # in the whole optimizer step, over all ranks and accumulated batches
    ends_step: bool


class Batch(NamedTuple):
    request: Request
    pixels: torch.Tensor  # uint8 (images, height, width, channels)
    labels: torch.Tensor
    seeds: list[int]  # for erasing
    readable: int  # how many of the requested images it holds
    skipped: dict[str, str]  # the others, and why
    error: str | None = None  # raised in a worker, it would come with a traceback
    erased: Sequence[tuple] = ()  # boxes
    fills: torch.Tensor | None = None  # and their values
    rows: np.ndarray | None = None  # the source's row for each of `labels`; `request.rows` has the unreadable ones too


def epoch_length(cfg: Config, source: Source) -> int:
    return len(source) * max(1, cfg.epoch_repeats)


def epoch_order(cfg: Config, source: Source, epoch: int, shard_lanes: list[int] | None) -> np.ndarray:
    generator = np.random.default_rng([cfg.seed, epoch, 0])
    passes = []
    for _ in range(max(1, cfg.epoch_repeats)):
        if shard_lanes and isinstance(source.store, Shards):
            rows = source.store.streaming_order(generator, *shard_lanes[:2])
        elif cfg.balance == "sampling":
            chances = 1 / source.counts()[source.labels]
            rows = generator.choice(len(source), len(source), p=chances / chances.sum())
        else:
            rows = generator.permutation(len(source))
        passes.append(np.repeat(rows, max(1, cfg.aug_repeats))[: len(source)])
    return np.concatenate(passes)


def step_bounds(position: int, length: int, step_images: int) -> list[int]:
    """Where the steps from `position` on begin and end. No image is dropped, and a short last step shares evenly
    with the one before it: a batch of one or two would upset BatchNorm just before validation."""
    bounds = [*range(position, length, step_images), length]
    if len(bounds) > 2 and bounds[-1] - bounds[-2] < step_images / 2:
        bounds[-2] = (bounds[-3] + bounds[-1] + 1) // 2
    return bounds


def plan_batches(cfg: Config, order: np.ndarray, epoch: int, position: int) -> list[Request]:
    """This rank's batches for the rest of an epoch. Every rank gets the same number, if need be empty ones."""
    requests = []
    for start, end in pairwise(step_bounds(position, len(order), cfg.batch_size * cfg.grad_accum_steps * WORLD_SIZE)):
        rounds = math.ceil((end - start) / (cfg.batch_size * WORLD_SIZE))
        cuts = [start + math.ceil((end - start) * i / (rounds * WORLD_SIZE)) for i in range(rounds * WORLD_SIZE + 1)]
        for turn, (first, last) in enumerate(list(pairwise(cuts))[RANK::WORLD_SIZE], 1):
            requests.append(Request(epoch, first, order[first:last], end - start, turn == rounds))
    return requests


def load_batch(cfg: Config, pixels: cache.Pixels, transform: augment.Augment, request: Request) -> Batch:
    worker = get_worker_info()
    spans = Spans(cfg.profile, "loader", worker.id if worker else 0)
    images, kept, skipped, error = [], [], {}, None
    with spans("decode"):
        for i, row in enumerate(request.rows.tolist()):
            try:
                images.append(pixels[row])
                kept.append(i)
            except UnreadableImage as reason:
                skipped[pixels.source.names[row]] = str(reason)
            except UserError as problem:
                error = str(problem)
                break
    readable = len(kept)
    draws = augment.draws_at(cfg.seed, request.epoch, request.position, len(request.rows))[kept]
    rows = request.rows[kept]
    if readable == 0:  # the other ranks wait for this one, so it computes on a blank image that has no weight
        images = [np.zeros((*transform.preprocess.img_size, len(transform.preprocess.mean)), np.uint8)]
        draws, rows = np.zeros((1, augment.ROW_LENGTH)), np.zeros(1, np.int64)
    if readable < 2:  # BatchNorm refuses a single image; two of it have the same mean loss
        images, draws, rows = images * 2, draws.repeat(2, axis=0), rows.repeat(2)
    with spans("augment"):
        batch = torch.from_numpy(transform(images, draws))
        seeds = augment.seeds_of(draws)
        erased, fills = augment.draw_erasures(cfg, batch.permute(0, 3, 1, 2).shape, seeds)
    labels = torch.from_numpy(pixels.source.labels[rows])
    return Batch(request, batch, labels, seeds, readable, skipped, error, erased, fills, rows)


def workers_that_fit(wanted: int, cfg: Config, preprocess: Preprocess) -> int:
    """Workers hand batches over in shared memory. One that finds it full dies, or leaves the loop waiting for ever."""
    if not wanted or not os.path.isdir(SHARED_MEMORY):
        return wanted
    values = cfg.batch_size * max(1, cfg.aug_splits) * math.prod(preprocess.img_size) * len(preprocess.mean)
    batch_bytes = values * (1 + cfg.reprob)  # an erased image's box of floats is about as large as its bytes
    free = shutil.disk_usage(SHARED_MEMORY).free / LOCAL_WORLD_SIZE
    room = max(0, int(free / batch_bytes - 3) // 2)  # each worker is two batches ahead, and the loop holds up to three
    if room < wanted:
        log(
            f"Warning: {SHARED_MEMORY} has room for {room} loader workers and not {wanted}, which may slow training. "
            "Enlarge it: docker run --shm-size 8g"
        )
    return min(wanted, room)


def start_worker(number: int) -> None:
    runtime.shelter_worker(number)
    configure_process()  # a spawned worker has none of the script's settings


class Requests(Dataset):
    """Both the sampler and the dataset of the DataLoader: an index is a whole request. Only requests travel to the
    workers, so they persist from epoch to epoch."""

    def __init__(self) -> None:
        self.planned: list[Request] = []

    def __iter__(self) -> Iterator[Request]:
        return iter(self.planned)

    def __getitem__(self, request: Request) -> Request:
        return request


def training_view(cfg: Config, preprocess: Preprocess) -> partial:
    """Without what it does not depend on, so that the cache can be filled before that is chosen."""
    channels, mode = [0.0] * len(preprocess.mean), "pad" if preprocess.crop_mode == "pad" else "center"
    bare = replace(preprocess, mean=channels, std=channels, crop_pct=1.0, crop_mode=mode, interpolation="")
    return partial(bare.training_view, scale=cfg.decode_scale)


def training_pixels(cfg: Config, source: Source, preprocess: Preprocess) -> cache.Pixels:
    return cache.cached(source, preprocess.evaluation_view if cfg.no_aug else training_view(cfg, preprocess), cfg)


class TrainLoader:
    def __init__(
        self, cfg: Config, source: Source, preprocess: Preprocess, device: torch.device, own: OwnTransform | None = None
    ) -> None:
        """`preprocess` is the model's. Another img_size in an epoch's `cfg` is cropped from the same cache."""
        size = cfg.img_size or preprocess.img_size
        cached_for, preprocess = preprocess, replace(preprocess, img_size=[size[0], size[-1]])
        transform = augment.Augment(cfg, preprocess, own)
        pixels = training_pixels(cfg, source, preprocess if cfg.no_aug else cached_for)
        self.cfg, self.source, self.preprocess, self.device = cfg, source, preprocess, device
        self.pixels, self.has_started = pixels, False
        self.length = epoch_length(cfg, source)
        self.workers = cfg.workers
        # On a CPU, workers would take their cores from the model, and loading from the cache is 2% of a step.
        if self.workers is None and device.type == "cpu":
            self.workers = 0 if pixels.file and not (transform.colour or own) else min(8, CORES // 4)
        elif self.workers is None:
            self.workers = min(16, max(1, CORES - 1))
        start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        if cfg.workers is None and start_method != "fork":
            self.workers = min(self.workers, MOST_SPAWNED_WORKERS)
        self.workers = workers_that_fit(self.workers, cfg, preprocess)
        self.streams_shards = pixels.is_streamed
        self.requests = Requests()
        self.loader = DataLoader(
            self.requests,
            batch_size=None,
            sampler=self.requests,
            collate_fn=partial(load_batch, cfg, pixels, transform),
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            pin_memory=cfg.pin_memory and device.type == "cuda",
            worker_init_fn=start_worker,
        )
        self.skipped: dict[str, str] = {}

    @cached_property
    def class_weights(self) -> torch.Tensor:
        return label_kinds.class_weights(self.source, balanced=self.cfg.balance == "weights").to(self.device)

    def shard_lanes(self, stored: list[int] | None, resuming: bool, position: int = 0) -> list[int] | None:
        """What shapes the order of streamed shards: the lanes, the batch size and the ranks. A run stores it, so
        that a resume keeps the order. If it no longer suits the ranks or the batch, it ends with its epoch."""
        (streams,) = ranks.on_any_rank(self.streams_shards)
        (workers,) = ranks.largest(max(1, self.workers))
        lanes = [WORLD_SIZE * workers, self.cfg.batch_size, WORLD_SIZE]
        if stored:
            suits = stored[0] % WORLD_SIZE == 0 and stored[1:] == lanes[1 : len(stored)]
            return stored if suits or position else lanes
        if not streams:
            return None
        if resuming:
            raise UserError("this run reads its shards in random order, which needs the cache. Set --cache true.")
        if self.cfg.balance == "sampling" or self.cfg.aug_repeats > 1:
            raise UserError("balance: sampling and aug_repeats need random access. With shards, set --cache true.")
        # How often neighbours share a class: always if the shards are sorted, and only by chance if they are shuffled.
        labels = label_kinds.strata(self.source.labels)
        alike, by_chance = np.mean(labels[1:] == labels[:-1]), np.sum((np.bincount(labels) / len(labels)) ** 2)
        if alike > (1 + by_chance) / 2:
            raise UserError(
                "the shards are sorted by class, so streamed batches would hold one class each. "
                "Write them shuffled, or set --cache true."
            )
        return lanes

    def batches(self, epoch: int, position: int = 0, shard_lanes: list[int] | None = None) -> Iterator[Batch]:
        """The rest of an epoch, on the device."""
        order = epoch_order(self.cfg, self.source, epoch, shard_lanes)
        self.requests.planned = plan_batches(self.cfg, order, epoch, position)
        to_device = prefetched if self.device.type == "cuda" else moved
        for batch in to_device(self.loaded(), self.device):
            if batch.error:
                raise UserError(batch.error)
            for name in batch.skipped.keys() - self.skipped.keys():
                log(f"Skipped {name}: {batch.skipped[name]}", every_rank=True)
            self.skipped |= batch.skipped
            yield batch

    def loaded(self) -> Iterator[Batch]:
        with runtime.starting_workers() if self.workers and not self.has_started else nullcontext():
            batches, self.has_started = iter(self.loader), True
        try:
            yield from batches
        except (ConnectionError, FileNotFoundError, EOFError):  # a worker died while it handed a batch over
            raise UserError(WORKER_KILLED) from None

    def model_input(self, batch: Batch, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Normalise, erase and mix, on the device. Leaves the generators seeded for this batch's dropout."""
        inputs = normalized(batch.pixels, self.preprocess.mean, self.preprocess.std)
        augment.fill_boxes(inputs, batch.erased, batch.fills)
        runtime.seed_all(self.cfg.seed, step, RANK, batch.request.position, device=self.device)
        return augment.mix(self.cfg, inputs, batch.labels, len(self.source.classes))


class FeatureLoader(TrainLoader):
    """For a frozen backbone without augmentation: features are computed once, and batches hold them for the head."""

    def __init__(self, cfg: Config, source: Source, backbone: Classifier, device: torch.device, features: Features):
        super().__init__(updated(cfg, workers=0), source, backbone.preprocess, device)
        self.features = features
        self.pixels = replace(self.pixels, features=self.features)
        self.streams_shards = False
        if not self.features.is_readable.any():
            raise UserError(f"no training image in {source.location} could be read")

    def head_of(self, model: torch.nn.Module) -> tuple[torch.nn.Module, torch.Tensor]:
        """What the loop trains, and an input for it."""
        return models.HeadAlone(model), self.features.vectors[:2].to(self.device)

    def loaded(self) -> Iterator[Batch]:
        is_readable, names = self.features.is_readable, self.source.names
        for request in self.requests.planned:
            rows, unreadable = request.rows[is_readable[request.rows]], request.rows[~is_readable[request.rows]]
            skipped = {names[row]: self.pixels.why_unreadable(row) for row in unreadable.tolist()}
            readable = len(rows)
            if not readable:  # the other ranks wait for this one, so it computes on an image that has no weight
                rows = np.array([is_readable.argmax()])
            labels = torch.from_numpy(self.source.labels[rows])
            yield Batch(request, self.features[rows], labels, [], readable, skipped, rows=rows)

    def model_input(self, batch: Batch, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        return augment.mix(self.cfg, batch.pixels, batch.labels, len(self.source.classes))


def training_batches(run: Run, own: OwnTransform | None) -> TrainLoader:
    """For the options of the epoch that is under way."""
    cfg, train = run.epoch_cfg, run.splits.train
    is_plain = all(getattr(cfg, key) == getattr(run.cfg, key) for key in ("no_aug", "img_size"))
    backbone = unchanging_backbone(run) if is_plain and not own else None
    if backbone is None:
        return TrainLoader(cfg, train, run.classifier.preprocess, run.device, own)
    settings = inference.default_settings(run.classifier, run.device, cfg.validation_batch_size)
    settings.dtype = training_features_dtype(cfg, run.device)
    return FeatureLoader(
        cfg, train, backbone, run.device, (run.shared_features or features_of)(backbone, train, settings, cfg)
    )


def validation_pixels(run: Run) -> cache.Pixels:
    pixels = cache.cached(run.splits.val, run.classifier.preprocess.evaluation_view, run.cfg)
    if backbone := unchanging_backbone(run):
        settings = inference.default_settings(run.classifier, run.device, run.cfg.validation_batch_size)
        pixels.features = (run.shared_features or features_of)(backbone, run.splits.val, settings, run.cfg)
    return pixels


def unchanging_backbone(run: Run) -> Classifier | None:
    """The backbone, if its features of an image are the same at every step, and all of them fit the memory."""
    cfg, classifier, images = run.cfg, run.classifier, len(run.splits.train) + len(run.splits.val)
    head = models.linear_head(classifier.model)
    drops = any(key.endswith("rate") and "drop" in key for key in classifier.kwargs)
    is_fixed = cfg.freeze_backbone and cfg.no_aug and not drops
    fits = head is not None and head.weight.shape[1] * images <= MOST_STORED_FEATURES
    return models.backbone_of(classifier) if is_fixed and fits else None


def moved(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    for batch in batches:
        tensors = {name: value for name, value in batch._asdict().items() if isinstance(value, torch.Tensor)}
        without_waiting = device.type != "mps"  # there, the source could be freed before it is read
        on_device: dict = {name: tensor.to(device, non_blocking=without_waiting) for name, tensor in tensors.items()}
        yield batch._replace(**on_device)


def prefetched(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    return devices.copied_ahead(moved(batches, device), device)


# What the model would see: one augmented batch, as a labelled picture.


MOST_IMAGES, CELL, CAPTION = 64, 160, 18


def save_preview(cfg: Config, splits: Splits, make_transform: MakeTransform) -> None:
    target, classes = Path(cfg.preview), splits.train.classes
    picture_format = Image.registered_extensions().get(target.suffix.lower())
    if picture_format not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"preview must name a .png, .jpg or .webp file, not {target}")
    if target.exists() and target.resolve().is_relative_to(os.path.realpath(cfg.image_dir or cfg.data)):
        raise UserError(f"preview would overwrite {target}, which is among the data. Choose another name.")
    cfg = updated(cfg, pretrained=False, cache=False, workers=0, smoothing=0)  # the weights play no part
    preprocess = loading.for_training(cfg, classes)[0].preprocess
    loader = TrainLoader(
        cfg, splits.train, preprocess, torch.device("cpu"), checked_transform(make_transform, cfg, preprocess)
    )
    batch = next(loader.batches(epoch=1))
    inputs, targets = loader.model_input(batch, step=0)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (preprocess.mean, preprocess.std))
    pixels = ((inputs * std + mean) * 255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1)[:MOST_IMAGES]

    columns, height = math.ceil(math.sqrt(len(pixels))), max(1, round(CELL * pixels.shape[2] / pixels.shape[3]))
    sheet = Image.new("RGB", (columns * (CELL + 4), math.ceil(len(pixels) / columns) * (height + CAPTION)), "white")
    for i, image in enumerate(pixels.permute(0, 2, 3, 1).numpy()):
        left, top = i % columns * (CELL + 4), i // columns * (height + CAPTION)
        sheet.paste(Image.fromarray(image).resize((CELL, height)), (left, top))
        shares = targets[i % len(targets)]
        named = [(classes[label], float(shares[label])) for label in shares.topk(2).indices if shares[label] > 0.005]
        caption = named[0][0] if len(named) == 1 else ", ".join(f"{name[:9]} {share:.0%}" for name, share in named)
        ImageDraw.Draw(sheet).text((left + 2, top + height + 2), caption[:30], fill="black")
    ranks.on_rank_0(lambda: save_picture(sheet, target))
    log(f"Saved {len(pixels)} augmented images in {target}")
