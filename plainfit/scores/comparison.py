"""evaluate.py --against: compare models image by image, and say whether a difference could be chance."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plainfit.errors import abbreviate
from plainfit.options.options import DEFAULTS, Stage, keys_of
from plainfit.scores.label_kinds import AnyScores

CHANCE, WIDTH, NAME_WIDTH = 0.05, 100, 26
MOST_NAMED = 30  # classes
MOST_EXACT = 20_000  # images in which two models differ


@dataclass
class ComparedModel:
    model: str  # as the user named it
    trained_with: dict[str, Any]
    thresholds: dict[str, float]
    scores: AnyScores


class Outcome(NamedTuple):
    """Of an image that is new to two models, and of a class that both know."""

    path: str
    label: str
    group: int
    wrong_answer: str | None  # of the first model
    other_is_right: bool


def wrong_answers(scores: AnyScores, names: Iterable[str]) -> dict[str, str | None]:
    """For each of the images that count, what the model has said, or None if that is right."""
    said = {mistake.path: mistake.predicted for mistake in scores.mistakes}
    return {
        name: said.get(name) for name in names if name not in scores.exclusions.left_out and name not in scores.skipped
    }


def mcnemar(gained: int, lost: int) -> float:
    """The exact test, two-sided: how often tosses of a coin would come out at least so uneven."""
    tosses = gained + lost
    ways = (
        math.lgamma(tosses + 1) - math.lgamma(k + 1) - math.lgamma(tosses - k + 1) for k in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * sum(math.exp(log_ways - tosses * math.log(2)) for log_ways in ways))


def p_value(leads: Iterable[int]) -> float:
    """`leads` has, for each group, the images that the first model gains less those that it loses. Between equal
    models, each lead is as likely to go the other way. With one image a group, this is McNemar's test."""
    leads = [lead for lead in leads if lead]
    sizes, total = [abs(lead) for lead in leads], abs(sum(leads))
    if set(sizes) <= {1}:
        return mcnemar(leads.count(1), leads.count(-1))
    if sum(sizes) > MOST_EXACT:
        return math.erfc(total / math.sqrt(2 * sum(size**2 for size in sizes)))
    chances = np.ones(1)  # of each sum of the leads that go to the first model
    for size in sizes:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, 2 * float(chances[: (sum(sizes) - total) // 2 + 1].sum()))


def figures_of(outcomes: list[Outcome]) -> dict[str, Any]:
    pairs = Counter((outcome.wrong_answer is None, outcome.other_is_right) for outcome in outcomes)
    leads = Counter[int]()
    for outcome in outcomes:
        leads[outcome.group] += (outcome.wrong_answer is None) - outcome.other_is_right
    both, gained, lost = pairs[True, True], pairs[True, False], pairs[False, True]
    return {
        "count": len(outcomes),
        "top1": 100 * (both + gained) / len(outcomes) if outcomes else None,
        "other_top1": 100 * (both + lost) / len(outcomes) if outcomes else None,
        "gained": gained,
        "lost": lost,
        "p_value": p_value(leads.values()),
    }


def difference(model: str, outcomes: list[Outcome]) -> dict[str, Any]:
    by_class = defaultdict(list)
    for outcome in outcomes:
        by_class[outcome.label].append(outcome)
    classes = {name: figures_of(own) for name, own in by_class.items()}
    worse = [name for name, own in classes.items() if own["lost"] > own["gained"]]
    worse.sort(key=lambda name: classes[name]["top1"] - classes[name]["other_top1"])
    return {"model": model, **figures_of(outcomes), "worse_classes": {name: classes[name] for name in worse}}


def verdict(figures: dict[str, Any]) -> str:
    """Of the first model."""
    if not figures["count"]:
        return "no image is new to both"
    in_use = figures.get("with_new_classes", figures)
    if in_use["lost"] > in_use["gained"] and in_use["p_value"] < CHANCE:
        return "worse, beyond chance"
    if figures["p_value"] >= CHANCE:
        return "could be chance"
    return f"{'better' if figures['gained'] > figures['lost'] else 'worse'}, beyond chance"


def is_unfinished(model: str, trained_with: dict[str, Any]) -> bool:
    epoch_log = Path(model, "log.txt")
    done = len(epoch_log.read_bytes().splitlines()) if epoch_log.is_file() else 0
    return Path(model).is_dir() and done < trained_with.get("epochs", 0) and not trained_with.get("patience")


def shipped(trained_with: dict[str, Any]) -> str:
    if trained_with.get("model") == "auto":
        return "class names"
    epoch = trained_with.get("epoch")
    return "-" if epoch is None else f"epoch {epoch}" if epoch else "head fit"


def own_options(compared: list[ComparedModel]) -> list[str]:
    """For each, its values of the options in which the runs differ."""
    runs = [DEFAULTS | each.trained_with if "model" in each.trained_with else {} for each in compared]
    unimportant = keys_of(Stage.MACHINE, Stage.LOGGING)
    keys = [key for key in DEFAULTS if key not in unimportant and len({repr(run[key]) for run in runs if run}) > 1]
    differing = ([f"{key}: {run[key]}" for key in keys if run] for run in runs)
    thresholds = ([f"threshold {name}={p:g}" for name, p in each.thresholds.items()] for each in compared)
    return [", ".join(options + own) or "-" for options, own in zip(differing, thresholds, strict=True)]


def table_rows(compared: list[ComparedModel], differences: list[dict[str, Any]]) -> list[list[str]]:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    def named(each: ComparedModel) -> list[str]:
        name = each.model if len(each.model) <= NAME_WIDTH else f"...{each.model[3 - NAME_WIDTH :]}"
        return [name, shipped(each.trained_with)]

    first = compared[0].scores
    all_right = 100 * (1 - len(first.mistakes) / first.count)
    rows = [["model", "ships", "images", "right, %", "first model, %", "verdict on the first"]]
    rows.append([*named(compared[0]), str(first.count), percent(all_right), "", ""])
    for each, figures in zip(compared[1:], differences, strict=True):
        scores = percent(figures["other_top1"]), percent(figures["top1"])
        rows.append([*named(each), str(figures["count"]), *scores, verdict(figures)])
    return rows


def describe_worse(classes: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for name, own in list(classes.items())[:MOST_NAMED]:
        chance = "beyond chance" if own["p_value"] < CHANCE else "which could be chance"
        fall = f"from {own['other_top1']:.1f}% to {own['top1']:.1f}% of {own['count']} images"
        lines.append(f"{name} got worse: {fall}, {chance}.")
    if len(classes) > MOST_NAMED:
        lines.append(f"So did {len(classes) - MOST_NAMED} more classes, which --json lists.")
    return lines or ["No class that both know got worse."]


def findings(compared: list[ComparedModel], differences: list[dict[str, Any]]) -> list[str]:
    """For each model, its options, and where the first model is worse than it."""
    lines, first = [], compared[0].model
    for each, options, figures in zip(compared, own_options(compared), [{}, *differences], strict=True):
        found = [f"Options: {options}"] if options != "-" else []
        if is_unfinished(each.model, each.trained_with):
            found.append("It is unfinished.")
        if each.scores.exclusions.trained_on is None and each.trained_with:
            found.append("It cannot tell which images it has trained on.")
        if figures.get("count"):
            found.append(
                f"Beside it, {first} gains {figures['gained']} images and loses {figures['lost']} (p = "
                f"{figures['p_value']:.2g})."
            )
            if in_use := figures.get("with_new_classes"):
                found.append(
                    f"That is among the classes that they share. When {first} may also answer its new ones, it gets "
                    f"{in_use['top1']:.1f}% of the same images right, and then:"
                )
            found += describe_worse(figures["worse_classes"])
        if missing := figures.get("missing_classes"):
            found.append(f"It knows {abbreviate(missing)}, which {first} does not.")
        wrapped = (textwrap.fill(text, WIDTH, initial_indent="  ", subsequent_indent="    ") for text in found)
        lines += ["", textwrap.fill(each.model, WIDTH), *wrapped] if found else []
    return lines
