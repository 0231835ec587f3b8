"""When a run has scored badly, name the likely causes."""

from contextlib import suppress

import numpy as np

from plainfit.data.image_set import Source
from plainfit.errors import UnreadableImage
from plainfit.imaging.images import decode
from plainfit.logs import log
from plainfit.options import Config
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import Scores

INSPECTED_IMAGES = 32
NEAR_CHANCE = 0.2  # of the way from guessing to 100%
MIXED_UP_SHARE, FEWEST_MIXED_UP = 0.35, 12  # of two classes' images together; chance would give half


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
    if cfg.crop_mode == "center" or not cfg.no_aug:
        causes.append("a crop may cut off what matters (--crop-mode squash --scale 0.9 1; look with --preview)")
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
