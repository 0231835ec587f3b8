"""Warnings of what may keep a run from learning: before it starts, and after it has scored badly."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from plainfit.data.image_set import Source
from plainfit.errors import UnreadableImage
from plainfit.imaging.images import TIFF_BITS, Encoded, decode, decode_with, guessed_range, open_file
from plainfit.imaging.preprocess import Preprocess
from plainfit.logs import log
from plainfit.options import Config
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import Scores

INSPECTED_IMAGES = 32
LEAST_KEPT_SHARE = 0.6  # of an image, by the crop: 16:9 keeps 0.56, and 3:2 keeps 0.67
NEAR_CHANCE = 0.2  # of the way from guessing to 100%
MIXED_UP_SHARE, FEWEST_MIXED_UP = 0.35, 12  # of two classes' images together; chance would give half


def warn_of_lost_content(source: Source, preprocess: Preprocess) -> None:
    spread = range(0, len(source), len(source) // INSPECTED_IMAGES + 1)
    rows = spread if source.store is None else range(len(spread))  # shards can only be read from their start
    sample, kept_shares = [source.read(row) for row in rows], []
    if preprocess.pixel_range is None and (warning := warn_of_mixed_ranges(sample)):
        log(warning)
    if preprocess.crop_mode != "center":
        return
    for encoded in sample:
        with suppress(UnreadableImage):
            width, height = decode(encoded, shortest_side=32).size
            relative_shape = (height / width) / (preprocess.img_size[0] / preprocess.img_size[1])
            kept_shares.append(min(relative_shape, 1 / relative_shape))
    if kept_shares and np.median(kept_shares) <= LEAST_KEPT_SHARE:
        log(
            f"Warning: the images are wide or tall, and the crop loses {1 - np.median(kept_shares):.0%} of each. "
            "To keep all of it, use --crop-mode squash or pad, or an --img-size of their shape."
        )


def warn_of_mixed_ranges(sample: Iterable[Encoded]) -> str | None:
    """A warning if the guessed ranges give one value different brightness in different files. Of an ordinary file,
    only the header is read."""
    examples: dict[tuple[float, ...], str] = {}

    def noting_range(values: np.ndarray) -> Sequence[float]:
        limits = tuple(guessed_range(values))
        examples.setdefault(limits, f"{limits[0]:g} to {limits[1]:g}{name}")
        return limits

    for encoded in sample:
        name = f" ({os.fspath(encoded)})" if isinstance(encoded, str | os.PathLike) else ""
        with suppress(UnreadableImage, MemoryError):  # it is named when its turn comes
            if may_be_deep(encoded):
                decode_with(encoded, None, noting_range)
    if len(examples) < 2:
        return None
    low, high = min(low for low, _ in examples), max(high for _, high in examples)
    return (
        f"Warning: 16-bit and float images are scaled file by file, here from {' and '.join([*examples.values()][:2])}"
        f", so equal values differ in brightness. Give one range for all, such as --pixel-range {low:g} {high:g}"
    )


def may_be_deep(encoded: Encoded) -> bool:
    if not isinstance(encoded, str | os.PathLike | bytes):
        return not isinstance(encoded, np.ndarray) or encoded.dtype != np.uint8
    try:
        with open_file(encoded if isinstance(encoded, bytes) else os.fspath(encoded)) as image:
            bits = np.max(getattr(image, "tag_v2", {}).get(TIFF_BITS, 8))
            return bool(bits > 8) or image.mode.startswith(("I", "F")) or ";16" in str(getattr(image, "tile", ""))
    except Exception:
        return True  # perhaps one for tifffile


def warn_if_nothing_was_learnt(cfg: Config, train: Source, scores: AnyScores | None) -> None:
    """If the score is near chance, or two classes are hardly told apart, this names the likely causes."""
    if not isinstance(scores, Scores) or scores.baseline_top1 == 100:
        return
    share, pair = most_mixed_up(scores)
    names = " and ".join(f"'{scores.classes[label]}'" for label in pair)
    if scores.top1 - scores.baseline_top1 <= NEAR_CHANCE * (100 - scores.baseline_top1):
        finding = f"{scores.top1:.0f}% is near the {scores.baseline_top1:.0f}% of guessing"
    elif share >= MIXED_UP_SHARE:
        finding = f"the model hardly tells {names} apart"
    else:
        return
    flips = [(option, axis) for option, axis in (("hflip", 1), ("vflip", 0)) if getattr(cfg, option) and not cfg.no_aug]
    for option, axis in flips:
        if pair and are_mirrored(train, pair, axis):
            return log(
                f"Warning: {finding}. {names} are mirror images, and a flip turns each into the other: add --{option} 0"
            )
    causes = [f"a flip may change an image's class (--{option} 0)" for option, _ in flips]
    if cfg.crop_mode == "center":
        causes.append("the crop may cut off what matters (--crop-mode squash --scale 0.9 1; look with --preview)")
    causes.append("the folders or the column may not be the classes (--label-pattern, --label-column; see audit.py)")
    causes.append("training may be too short (--epochs), or the detail too small (--img-size)")
    log(f"Warning: {finding}. Likely causes: {'; '.join(causes)}.")


def most_mixed_up(scores: Scores) -> tuple[float, tuple[int, ...]]:
    """The two classes whose images are most often taken for the other, and how often."""
    supports = [row["support"] for row in scores.per_class.values()]
    shares = [
        ((count + scores.pairs[other, one]) / (supports[one] + supports[other]), (one, other))
        for (one, other), count in scores.pairs.items()
        if one != other and supports[one] + supports[other] >= FEWEST_MIXED_UP
    ]
    return max(shares, default=(0.0, ()))


def are_mirrored(train: Source, pair: tuple[int, ...], axis: int) -> bool:
    """Then a flip turns the difference between the two classes' mean images into its opposite."""
    means = []
    for label in pair:
        thumbnails = [np.zeros((16, 16))]
        for row in np.flatnonzero(train.labels == label)[: 2 * INSPECTED_IMAGES].tolist():
            with suppress(UnreadableImage):
                grey = np.asarray(decode(train.read(row), shortest_side=32).convert("L").resize((16, 16)), float)
                thumbnails.append(grey - grey.mean())
        means.append(np.mean(thumbnails, axis=0))
    difference = means[0] - means[1]
    return bool(np.sum(difference * np.flip(difference, axis)) < -0.6 * np.sum(difference**2))
