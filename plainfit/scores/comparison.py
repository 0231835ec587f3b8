"""evaluate.py --against: compare models image by image, and say whether a difference could be chance."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plainfit.options.options import DEFAULTS, Stage, keys_of
from plainfit.scores.label_kinds import AnyScores

CHANCE = 0.05


@dataclass
class ComparedModel:
    model: str  # as the user named it
    trained_with: dict[str, Any]
    thresholds: dict[str, float]
    scores: AnyScores
    is_right: dict[str, bool]  # for each readable image that it has not trained on


def compared_model(
    model: str, trained_with: dict, thresholds: dict[str, float], scores: AnyScores, names: Any, scored: Any
) -> ComparedModel:
    """Of all the `names`, those that were not `scored` are of a class that the model lacks, and so count as wrong."""
    right = set(scored) - {mistake.path for mistake in scores.mistakes}
    is_right = {
        name: name in right for name in names if name not in scores.exclusions.left_out and name not in scores.skipped
    }
    return ComparedModel(model, trained_with, thresholds, scores, is_right)


def mcnemar(gained: int, lost: int) -> float:
    """The exact test, two-sided: how often tosses of a coin would come out at least so uneven."""
    tosses = gained + lost
    ways = (
        math.lgamma(tosses + 1) - math.lgamma(k + 1) - math.lgamma(tosses - k + 1) for k in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * sum(math.exp(log_ways - tosses * math.log(2)) for log_ways in ways))


def difference(first: ComparedModel, other: ComparedModel) -> dict[str, Any]:
    pairs = [(own, other.is_right[name]) for name, own in first.is_right.items() if name in other.is_right]
    both, gained, lost = (pairs.count(pair) for pair in ((True, True), (True, False), (False, True)))
    return {
        "model": other.model,
        "count": len(pairs),
        "top1": 100 * (both + gained) / len(pairs) if pairs else None,
        "other_top1": 100 * (both + lost) / len(pairs) if pairs else None,
        "gained": gained,
        "lost": lost,
        "p_value": mcnemar(gained, lost),
    }


def verdict(figures: dict[str, Any]) -> str:
    if not figures["count"]:
        return "no image is new to both"
    if figures["p_value"] >= CHANCE:
        return f"could be chance (p = {figures['p_value']:.2f})"
    winner = "the first" if figures["gained"] > figures["lost"] else "this one"
    return f"{winner} is better, beyond chance (p = {figures['p_value']:.2g})"


def is_unfinished(model: str, trained_with: dict[str, Any]) -> bool:
    epoch_log = Path(model, "log.txt")
    done = len(epoch_log.read_bytes().splitlines()) if epoch_log.is_file() else 0
    return Path(model).is_dir() and done < trained_with.get("epochs", 0) and not trained_with.get("patience")


def shipped(model: str, trained_with: dict[str, Any]) -> str:
    if trained_with.get("model") == "auto":
        return "class names"
    epoch = trained_with.get("epoch")
    origin = "-" if epoch is None else f"epoch {epoch}" if epoch else "head fit"
    return origin + " (unfinished)" * is_unfinished(model, trained_with)


def own_options(compared: list[ComparedModel]) -> list[str]:
    """For each, its values of the options in which the runs differ."""
    runs = [DEFAULTS | each.trained_with if "model" in each.trained_with else {} for each in compared]
    unimportant = keys_of(Stage.MACHINE, Stage.LOGGING)
    keys = [key for key in DEFAULTS if key not in unimportant and len({repr(run[key]) for run in runs if run}) > 1]
    differing = ([f"{key}: {run[key]}" for key in keys if run] for run in runs)
    thresholds = ([f"threshold {name}={p:g}" for name, p in each.thresholds.items()] for each in compared)
    return [", ".join(options + own) or "-" for options, own in zip(differing, thresholds, strict=True)]


def table_rows(compared: list[ComparedModel]) -> list[list[str]]:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    score = "all labels right" if hasattr(compared[0].scores, "map") else "top-1"
    rows = [["model", "ships", "images", score, "first model", "it gained", "it lost", "verdict", "options"]]
    for each, options in zip(compared, own_options(compared), strict=True):
        figures = difference(compared[0], each)
        beside = [percent(figures["top1"]), str(figures["gained"]), str(figures["lost"]), verdict(figures)]
        own = [
            each.model,
            shipped(each.model, each.trained_with),
            str(figures["count"]),
            percent(figures["other_top1"]),
        ]
        rows.append([*own, *([""] * len(beside) if each is compared[0] else beside), options])
    return rows


def footnotes(compared: list[ComparedModel]) -> list[str]:
    notes = [
        "A row counts the images that neither it nor the first model has trained on. Of those, the first model gained "
        "the ones that only it gets right, and lost the ones that only the row's model gets right."
    ]
    unsure = (each.model for each in compared if each.scores.exclusions.trained_on is None and each.trained_with)
    return notes + [f"{model} cannot tell which images it has trained on." for model in unsure]
