"""Scores and history to one self-contained HTML page, with no scripts and no network use."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.errors import UserError, best_effort
from plainfit.models import explain
from plainfit.models.models import Classifier
from plainfit.names import JOINER
from plainfit.options.options import without_secrets
from plainfit.pages.elements import chart, document, macros, picture
from plainfit.scores import thresholds
from plainfit.scores.exclusions import exclusions_in_words
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import THUMBNAILS, Mistake, Scores, interval_of

html = macros()
Card = tuple[str, str, str]  # a title, a figure and a note
HEAT_MAP_CLASSES = 20  # with more, the most confused pairs say more than a grid
RECALLS, SCORE_BINS = (50, 70, 80, 90, 95, 99, 100), 20
WITHOUT_THRESHOLD = "From here on, the page describes the answers without that threshold."
BANK_SCALE = "Red patches are beyond the threshold, and yellow ones near it."
SECTION_ORDER = [
    "threshold",
    "test",
    "headline",
    "oddest",
    "own_threshold",
    "curves",
    "mistakes",
    "classes",
    "confidence",
    "files",
    "options",
]


def score_card(name: str, score: dict[str, Any]) -> Card:
    """`score` has `count`, and `top1` or `map`."""
    if "map" in score:
        return name, f"{score['map']:.1f}%", "mean average precision"
    return (
        name,
        f"{score['top1']:.1f}%",
        "95% interval {:.1f} to {:.1f}".format(*interval_of(score)),
    )


def inspection_cards(result: dict[str, Any]) -> list[Card]:
    """For a model of good parts, from the JSON of its scores. Its accuracy says little, since most parts are good."""
    rows = dict(result["per_class"])
    good, (other,) = rows.pop(result["good_class"]), rows.values()
    cards = [
        ("Good parts rejected", "untested", "the set has none"),
        ("Defects caught", "untested", "the set has none"),
    ]
    if good["support"]:
        low, high = (100 - recall for recall in reversed(good["recall_interval"]))
        cards[0] = (cards[0][0], f"{100 - good['recall']:.1f}%", f"false alarms; 95% interval {low:.1f} to {high:.1f}")
    if other["support"]:
        cards[1] = (
            cards[1][0],
            f"{other['recall']:.1f}%",
            "95% interval {:.1f} to {:.1f}".format(*other["recall_interval"]),
        )
    return cards + ([] if result["auc"] is None else [("AUC", f"{result['auc']:.1f}%", "over all thresholds")])


def test_headline(result: dict[str, Any]) -> str:
    """From a run's test.json."""
    title = "Training score" if result.get("training_score") else "Test score"
    about = f"On the test set, which played no part in choosing the model: {result['count']:,} images."
    cards = inspection_cards(result) if "good_class" in result else [score_card(title, result)]
    return html.cards(about, exclusions_in_words(result), cards)


def pooled_headline(result: dict[str, Any], subject: str) -> str:
    """From a run's folds.json."""
    about = f"{subject} {result['count']:,} images."
    cards = inspection_cards(result) if "good_class" in result else [score_card("Pooled score", result)]
    return html.cards(about, exclusions_in_words(result), cards)


def accuracy_cards(scores: Scores) -> list[Card]:
    cards = [score_card("Training accuracy" if scores.exclusions.is_training_score else "Top-1 accuracy", vars(scores))]
    if scores.top5 is not None:
        cards.append(score_card("Top-5 accuracy", vars(scores) | {"top1": scores.top5}))
    cards += [
        ("Guessing", f"{scores.baseline_top1:.1f}%", "always the commonest class"),
        ("Balanced accuracy", f"{scores.balanced_accuracy:.1f}%", "mean recall of the classes"),
        ("Macro F1", f"{scores.macro_f1:.1f}%", "mean F1 of the classes"),
    ]
    return cards + ([] if scores.auc is None else [("AUC", f"{scores.auc:.1f}%", "each class against the rest")])


def multi_label_cards(scores: Any) -> list[Card]:
    return [
        ("Mean average precision", f"{scores.map:.1f}%", f"guessing gives {scores.baseline_map:.1f}%"),
        ("Micro F1", f"{scores.micro_f1:.1f}%", "all labels together"),
        ("Macro F1", f"{scores.macro_f1:.1f}%", "mean F1 of the labels"),
    ]


def headline(scores: AnyScores, subject: str) -> str:
    cards = accuracy_cards(scores) if isinstance(scores, Scores) else multi_label_cards(scores)
    cards.append(("Loss", f"{scores.loss:.3f}", "cross-entropy"))
    if isinstance(scores, Scores) and scores.good_class:
        cards = inspection_cards(scores.as_json())
    about = f"{subject} {scores.count:,} images, {len(scores.classes):,} classes."
    return html.cards(about, exclusions_in_words(scores.exclusions.as_json() | {"count": scores.count}), cards)


def thumbnail(mistake: Mistake, heat_map: np.ndarray | None = None, multi_label: bool = False) -> str:
    pictures = [picture(np.asarray(pixels)) for pixels in (mistake.pixels, heat_map) if pixels is not None]
    label, said = mistake.label or "nothing", mistake.predicted or "nothing"
    certainty = f" {mistake.probability:.0%}"
    if multi_label:  # the probability belongs to the worst label alone, which may be one that was not said
        label, said, certainty = label.replace(JOINER, ", "), said.replace(JOINER, ", "), ""
    return html.mistake(mistake.path, Path(mistake.path).name, pictures, label, said, certainty)


def confusion(scores: Scores, where: str) -> str:
    names = scores.classes
    if len(names) > HEAT_MAP_CLASSES:
        pairs = [(names[a], names[b], count) for (a, b), count in scores.pairs.most_common() if a != b][:50]
        listed = html.table(["True class", "Taken for", "Images"], pairs)
        return html.section(f"Most confused pairs{where}", listed, "The top 50.")
    grid = html.confusion(names, scores.confusion())
    return html.section(f"Confusion{where}", grid, "Rows are true classes; columns are predictions.")


def confidence(scores: Scores, where: str) -> str:
    levels, coverage, accuracy = ([point[key] for point in scores.coverage] for key in scores.coverage[0])
    plot = chart("Accuracy against coverage", "images answered, %", coverage, {"accuracy, %": accuracy})
    rows = [
        row for row in zip(levels, coverage, accuracy, strict=True) if row[0] in (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
    ]
    choices = html.table(["--min-probability", "Answered", "Accuracy"], [(f"{row[0]:g}", *row[1:]) for row in rows])
    note = (
        f"Expected calibration error: {scores.ece:.1f} points at temperature {scores.temperature:.2f}, "
        f"{scores.ece_uncalibrated:.1f} without it. A higher threshold answers fewer images."
    )
    return html.section(f"Confidence{where}", html.box("columns", [plot, choices]), note)


def roc(scores: Scores, where: str) -> str:
    if not scores.roc:
        return ""
    false_alarms, recalls = zip(*scores.roc, strict=True)
    plot = chart("ROC curve", "false alarms (100 - specificity), %", false_alarms, {"recall, %": recalls})
    note = f"Finding {scores.classes[1]}, at every threshold. evaluate.py --target-recall chooses one."
    return html.section(f"Recall against false alarms{where}", plot, note)


def log_odds(probabilities: Any) -> np.ndarray:
    clipped = np.clip(np.asarray(probabilities, np.float64), 1e-30, 1 - 1e-7)
    return np.log(clipped / (1 - clipped))


def score_chart(scores: Scores, found: dict[str, Any]) -> str:
    """In log-odds, since most probabilities lie close to 0 or 1."""
    watched, good = scores.watched, thresholds.good_label(scores)
    assert watched is not None
    odds, mark = log_odds(watched.probabilities), float(log_odds(found["threshold"]))
    edges, is_own = np.histogram_bin_edges(np.append(odds, mark), SCORE_BINS), watched.labels == watched.label
    kinds = {"all the rest": ~is_own} if good is None else {scores.classes[good]: watched.labels == good}
    lines: dict[str, Sequence] = {
        name: [0, *100 * np.histogram(odds[rows], edges)[0] / rows.sum(), 0]
        for name, rows in (kinds | {found["class"]: is_own}).items()
        if rows.any()
    }
    places = [edges[0], *(edges[1:] + edges[:-1]) / 2, edges[-1]]
    return chart("Scores and the threshold, % of images", f"log-odds of {found['class']}", places, lines, mark=mark)


def trade_off(scores: Scores, found: dict[str, Any]) -> str:
    """The threshold in force, among those that give some round recalls on these images."""
    if not len(own := thresholds.own_probabilities(scores)):
        return ""
    lowest = np.quantile(own, 1 - np.array(RECALLS) / 100, method="lower")
    others = {float(f"{level * (1 - thresholds.MARGIN):.4g}") for level in lowest}
    rows = {}  # by recall, so that the threshold in force stands for its own
    for level in [*others, found["threshold"]]:
        figures, remark = thresholds.at_threshold(scores, level), " (this one)" * (level == found["threshold"])
        rows[figures["recall"]] = (f"{level:g}{remark}", figures["recall"], thresholds.false_alarms(figures)[0])
    return html.table(["Threshold", "Recall, %", "False alarms, %"], [rows[recall] for recall in sorted(rows)])


def threshold_section(scores: Scores, where: str) -> str:
    found, named = thresholds.in_force(scores), thresholds.named(scores)
    if not found:
        return html.section("Thresholds", html.paragraph(f"The answers follow {named}.")) if named else ""
    lines = [thresholds.in_words(found)]
    if scores.target_recall:
        lines += thresholds.recall_advice(found)
    plots = html.box("columns", [score_chart(scores, found), trade_off(scores, found)])
    return html.section(f"The threshold {named}{where}", html.summary(lines) + plots)


def oddest_section(images: Sequence[tuple[str, np.ndarray, np.ndarray, str]]) -> str:
    """Each is (its path, its pixels, its heat map, a remark)."""
    figures = [
        html.figure(path, html.captioned(html.box("pair", map(picture, pictures)), Path(path).name, "", remark))
        for path, *pictures, remark in images
    ]
    note = f"Look for defects among them, and take those out of the set. {BANK_SCALE}"
    return html.section("The oddest training images", html.box("gallery wide", figures), note) if figures else ""


def class_rows(scores: AnyScores, where: str) -> str:
    def cell(key: str, value: Any) -> object:
        if key == "recall_interval":
            return "{:.0f} to {:.0f}".format(*value)
        return f"{value:.3f}" if key == "threshold" else value

    titles = {"f1": "F1", "support": "Images", "precision": "Precision", "recall": "Recall"}  # a phone shows the first
    titles |= {"recall_interval": "Its 95% interval", "specificity": "Specificity", "auc": "AUC"}
    titles |= {"average_precision": "Average precision", "threshold": "Threshold"}
    present = sorted((item for item in scores.per_class.items() if item[1]["support"]), key=lambda item: item[1]["f1"])
    keys = [key for key in titles if key in scores.per_class[scores.classes[0]]]
    rows = [(name, *(cell(key, row[key]) for key in keys)) for name, row in present]
    return html.section(
        f"Classes{where}", html.table(["Class", *(titles[key] for key in keys)], rows), "Worst F1 first."
    )


def pictured_mistakes(scores: AnyScores) -> list[Mistake]:
    return [mistake for mistake in scores.mistakes if mistake.pixels is not None][:THUMBNAILS]


def heat_maps_of_mistakes(classifier: Classifier, scores: AnyScores) -> list[np.ndarray]:
    """For the `pictured_mistakes`; none where they cannot be drawn, as for an ONNX file."""
    with best_effort("drawing the heat maps"), suppress(UserError):
        return explain.for_mistakes(classifier, pictured_mistakes(scores))
    return []


def scores_sections(scores: AnyScores, heat_maps: Sequence[np.ndarray], where: str = "") -> dict[str, str]:
    """The parts of the page that describe one evaluation. `heat_maps` go with the `pictured_mistakes`, and `where`
    names the split in each heading."""
    pictured = pictured_mistakes(scores)
    note = f"{len(pictured)} of {len(scores.mistakes):,}, as the model saw them. Look for wrong labels here."
    multi_label, is_bank = not isinstance(scores, Scores), getattr(scores, "good_class", None)
    if heat_maps:
        note += f" {BANK_SCALE}" if is_bank else " Beside each, the places that spoke for the model's answer are lit."
    figures = [thumbnail(mistake, lit, multi_label) for mistake, lit in zip_longest(pictured, heat_maps)]
    gallery = html.box("gallery wide" if heat_maps else "gallery", figures)
    sections = {
        "headline": headline(scores, WITHOUT_THRESHOLD if getattr(scores, "target_recall", None) else ""),
        "mistakes": html.section(f"Most confident mistakes{where}", gallery, note if pictured else "There are none."),
        "classes": class_rows(scores, where),
    }
    if isinstance(scores, Scores):
        sections["classes"] += html.box("columns", [confusion(scores, where), roc(scores, where)])
        sections["confidence"] = "" if is_bank else confidence(scores, where)  # a bank is not calibrated
        is_chosen = scores.target_recall or scores.thresholds
        sections["threshold" if is_chosen else "own_threshold"] = threshold_section(scores, where)
    return sections


def curves(history: Sequence[dict[str, Any]]) -> str:
    plots = {
        "Loss": {"validation": "test_loss", "training": "train_loss"},
        "Accuracy, %": {"top-1": "test_top1", "balanced": "test_balanced_accuracy"},
        "Scores, %": {"mAP": "test_map", "micro F1": "test_micro_f1"},
        "Learning rate": {"at the epoch's end": "train_lr"},
    }
    epochs = [line["epoch"] for line in history]
    charts = (
        chart(title, "epoch", epochs, {name: [line.get(key) for line in history] for name, key in keys.items()}, 1)
        for title, keys in plots.items()
    )
    note = "Epoch 0 is the head fit." if epochs[0] == 0 else ""
    return html.section("Training", html.box("charts", charts), note)


def page(
    title: str,
    sections: dict[str, str],
    skipped: dict[str, str],
    options: dict[str, Any],
    history: Sequence[dict[str, Any]] = (),
    findings: Sequence[tuple[str, str]] = (),
    checked: str = "",
) -> bytes:
    """`checked` says which kinds of copy were looked for."""
    problems = [*skipped.items(), *findings]
    files = html.table(["Files", "Finding"], problems, "text") if problems else html.paragraph("None.")
    given = html.table(
        ["Option", "Value"], [(key, str(value)) for key, value in without_secrets(options).items()], "text"
    )
    sections = sections | {
        "curves": curves(history) if history else "",
        "files": html.section("Skipped and related files", files, checked),
        "options": html.section("Options that differ from the defaults", given),
    }
    return document(title, [sections.get(name, "") for name in SECTION_ORDER])
