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
from plainfit.scores.exclusions import exclusions_in_words
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.metrics import THUMBNAILS, Mistake, Scores, interval_of

html = macros()
Card = tuple[str, str, str]  # a title, a figure and a note
HEAT_MAP_CLASSES = 20  # with more, the most confused pairs say more than a grid
SECTION_ORDER = ["test", "headline", "curves", "mistakes", "classes", "confidence", "files", "options"]


def score_card(name: str, score: dict[str, Any]) -> Card:
    """`score` has `count`, and `top1` or `map`."""
    if "map" in score:
        return name, f"{score['map']:.1f}%", "mean average precision"
    return (
        name,
        f"{score['top1']:.1f}%",
        "95% interval {:.1f} to {:.1f}".format(*interval_of(score)),
    )


def test_headline(result: dict[str, Any]) -> str:
    """From a run's test.json."""
    title = "Training score" if result.get("training_score") else "Test score"
    about = f"On the test set, which played no part in choosing the model: {result['count']:,} images."
    return html.cards(about, exclusions_in_words(result), [score_card(title, result)])


def pooled_headline(result: dict[str, Any], subject: str) -> str:
    """From a run's folds.json."""
    about = f"{subject} {result['count']:,} images."
    return html.cards(about, exclusions_in_words(result), [score_card("Pooled score", result)])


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
    thresholds, coverage, accuracy = ([point[key] for point in scores.coverage] for key in scores.coverage[0])
    plot = chart("Accuracy against coverage", "images answered, %", coverage, {"accuracy, %": accuracy})
    rows = [
        row for row in zip(thresholds, coverage, accuracy, strict=True) if row[0] in (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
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
    note += " Beside each, the places that spoke for the model's answer are lit." if heat_maps else ""
    multi_label = not isinstance(scores, Scores)
    figures = [thumbnail(mistake, lit, multi_label) for mistake, lit in zip_longest(pictured, heat_maps)]
    gallery = html.box("gallery wide" if heat_maps else "gallery", figures)
    sections = {
        "headline": headline(scores, ""),
        "mistakes": html.section(f"Most confident mistakes{where}", gallery, note if pictured else "There are none."),
        "classes": class_rows(scores, where),
    }
    if isinstance(scores, Scores):
        sections["classes"] += html.box("columns", [confusion(scores, where), roc(scores, where)])
        sections["confidence"] = confidence(scores, where)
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
