"""Let a new run's training images decide how the model sees them, so that no default erases what tells the classes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from plainfit.data.image_set import Source, sample_rows
from plainfit.errors import UnreadableImage, UserError
from plainfit.features import head_fit
from plainfit.features.extraction import features_of
from plainfit.imaging import scientific
from plainfit.imaging.images import TIFF_BITS, Encoded, decode, decode_with, open_file
from plainfit.job import ranks, runtime
from plainfit.logs import log
from plainfit.models import inference, loading, models
from plainfit.models.backbones import traits_of
from plainfit.models.models import Classifier
from plainfit.options.options import Config, updated
from plainfit.scores import label_kinds

MOST_HEADERS, MOST_DECODED = 2000, 200  # files that are looked at for a pixel range
SHAPE_SAMPLE, TRIAL_IMAGES = 32, 200
MOST_STRETCH = 1.2  # up to this, squashing an image to the model's shape does no harm
LEAST_LEAD = 0.1  # of the loss of guessing; features with less cannot tell which view is better


FEWEST_WITH_BANDS, TELLING_LEAD = 12, 0.3


def spread_sample(source: Source, most: int, seed: int) -> list[int]:
    """Shards can only be read from their start."""
    return sample_rows(source, most, seed).tolist() if source.store is None else list(range(min(most, len(source))))


def with_pixel_range(cfg: Config, train: Source) -> Config:
    """One range for all 16-bit and float images, since stretching each would remove their level."""
    if cfg.pixel_range:
        return cfg
    found = ranks.on_rank_0(lambda: range_of_images(train, cfg.seed))
    inherited = loading.inherited_preprocess(cfg).get("pixel_range")
    if not found or (inherited and shows(inherited, found)):
        return cfg
    log(f"16-bit and float images are scaled from {found[0]:g} (black) to {found[1]:g} (white). See --pixel-range.")
    return updated(cfg, pixel_range=found)


def shows(pixel_range: Sequence[float], found: Sequence[float]) -> bool:
    """Whether images with the range `found` keep their picture: they are neither clipped nor left nearly flat."""
    shared = min(pixel_range[1], found[1]) - max(pixel_range[0], found[0])
    return (
        shared >= min(found[1] - found[0], pixel_range[1] - pixel_range[0]) / 2 and shared >= np.ptp(pixel_range) / 16
    )


def refuse_telling_bands(train: Source, seed: int) -> None:
    """A model sees three bands of a TIFF. That will not do if a further one tells the classes apart better."""

    def check() -> None:
        rows = [
            row
            for row in spread_sample(train, MOST_DECODED, seed)
            if train.store is not None or ".tif" in train.names[row].lower()
        ]
        found = {row: values for row in rows if (values := scientific.band_statistics(train.read(row))) is not None}
        if len(found) < FEWEST_WITH_BANDS or len({values.shape for values in found.values()}) > 1:
            return
        values, labels = np.array(list(found.values())), label_kinds.strata(train.labels)[list(found)]
        within = sum(values[labels == label].var(0) * np.sum(labels == label) for label in set(labels))
        unexplained = within / max(1, len(values) - len(set(labels))) / (values.var(0, ddof=1) + 1e-12)
        explained = np.where(values.var(0) > 0, 1 - unexplained, 0).max(0)  # of the variance, by band
        if len(values) >= 2 * len(set(labels)) and explained[3:].max() > max(0, explained[:3].max()) + TELLING_LEAD:
            raise UserError(
                f"band {4 + explained[3:].argmax()} of the TIFFs in {train.location} tells the classes apart better "
                "than the first three, which are all that a model sees. Save the images with the three bands that "
                "matter, such as infrared, red and green. If that band is transparency, save them as PNG."
            )

    ranks.on_rank_0(check)


def range_of_images(train: Source, seed: int) -> list[float] | None:
    deep = [row for row in spread_sample(train, MOST_HEADERS, seed) if may_be_deep(train.read(row))]
    own, guessed = [], []
    examples: dict[str, str] = {}  # a file of whole numbers, and one of floats up to 1

    def noting(values: np.ndarray) -> Sequence[float]:
        if limits := scientific.own_limits(values):
            own.append(limits)
            guessed.append(scientific.guessed_range(values))
            if values.dtype.kind != "f" or guessed[-1] == (0, 1):
                examples.setdefault("shares" if values.dtype.kind == "f" else "counts", train.names[row])
        return 0, 1

    for row in deep[:: len(deep) // MOST_DECODED + 1]:
        with suppress(UnreadableImage, MemoryError):  # it is named when its turn comes
            decode_with(train.read(row), None, noting)
    if len(examples) > 1:
        raise UserError(
            f"{examples['shares']} has values from 0 to 1, and {examples['counts']} has whole numbers, so no one range "
            "suits both. Save the images in one form, or give black and white with --pixel-range LOW HIGH"
        )
    return [float(f"{limit:.6g}") for limit in scientific.range_of_set(own, guessed)] if own else None


def may_be_deep(encoded: Encoded) -> bool:
    """From the header alone."""
    if not isinstance(encoded, str | os.PathLike | bytes):
        return not isinstance(encoded, np.ndarray) or encoded.dtype != np.uint8
    try:
        with open_file(encoded if isinstance(encoded, bytes) else os.fspath(encoded)) as image:
            bits = np.max(getattr(image, "tag_v2", {}).get(TIFF_BITS, 8))
            return bool(bits > 8) or image.mode.startswith(("I", "F")) or ";16" in str(getattr(image, "tile", ""))
    except Exception:
        return True  # perhaps one for tifffile


def sizes_of(source: Source) -> np.ndarray:
    """(width, height) of some of its images."""
    sizes = []
    for row in spread_sample(source, SHAPE_SAMPLE, seed=0):
        with suppress(UnreadableImage):
            sizes.append(decode(source.read(row), shortest_side=512).size)
    return np.array(sizes or [(1, 1)])


def with_crop_mode(cfg: Config, train: Source, device: torch.device) -> Config:
    """The whole image, unless pretrained features show that the centre serves better. Call this on every rank."""
    if cfg.crop_mode or loading.inherited_preprocess(cfg):
        return cfg
    if own := traits_of(cfg.model).crop_mode:
        return updated(cfg, crop_mode=own)
    whole, centre = (updated(cfg, crop_mode=mode) for mode in ("squash", "center"))
    (height, width), sizes = loading.model_options(whole)["img_size"], sizes_of(train)
    stretch = np.exp(np.median(np.abs(np.log(sizes[:, 0] / sizes[:, 1] * height / width))))
    if stretch <= MOST_STRETCH or not (cfg.pretrained or cfg.init_checkpoint):
        return whole

    backbone = models.backbone_of(loading.for_training(whole, train.classes)[0])
    if backbone is None:
        return whole
    sample = train.subset(sample_rows(train, TRIAL_IMAGES, cfg.seed))
    (whole_loss, _), (centre_loss, guessing) = (
        trial_losses(view, backbone, sample, device) for view in (whole, centre)
    )
    chosen = centre if centre_loss < min(whole_loss, (1 - LEAST_LEAD) * guessing) else whole
    log(
        f"On {len(sample)} training images, a head has the loss {whole_loss:.3f} with the whole image and "
        f"{centre_loss:.3f} with its centre: crop_mode {chosen.crop_mode}"
    )
    return chosen


def trial_losses(cfg: Config, backbone: Classifier, sample: Source, device: torch.device) -> tuple[float, float]:
    """Of a leave-one-out head on the view of these options, and of guessing."""
    backbone = replace(backbone, preprocess=loading.starting_point(cfg)[2])
    settings = inference.default_settings(backbone, device, cfg.validation_batch_size)
    settings.dtype = runtime.shared_amp_dtype(cfg.amp, device)
    rows, features = features_of(backbone, sample, settings, cfg).readable()
    readable = sample.subset(rows)

    def losses() -> tuple[float, float]:
        scores = head_fit.held_out_scores(readable, features, features)
        by_scale = head_fit.losses_by_logit_scale(scores, torch.from_numpy(readable.labels))
        return min(by_scale.values()), by_scale[0]

    return ranks.on_rank_0(losses)
