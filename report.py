"""Scores and history to one self-contained HTML page, with no scripts and no network use."""

import base64
import hashlib
import io
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import checkpoint
import config
import runtime
from best_model import history_from_head_fit, origin, unscored
from errors import UserError, by_product
from files import write_output
from label_kinds import JOINER, AnyScores
from metrics import THUMBNAILS, Mistake, Scores, interval
from models import Classifier
from run_folder import Run
from scoring import earlier_result, score_saved
from sources import Source
from splits import Splits

HEAT_MAP_CLASSES = 20  # with more, the most confused pairs say more than a grid
MOST_ROWS = 1000
SECTION_ORDER = ["test", "headline", "curves", "mistakes", "classes", "confidence", "files", "options"]

Card = tuple[str, str, str]  # a title, a figure and a note


def section(title: str, body: str, note: str = "") -> str:
    return f"<section><h2>{title}</h2>{f'<p>{escape(note)}</p>' if note else ''}{body}</section>"


def table(header: Sequence[str], rows: Sequence[Sequence[object]], kind: str = "") -> str:
    """Every cell is escaped. A float is a percentage, and gets a bar."""

    def cell(value: object) -> str:
        if value is None:
            return "<td></td>"
        if isinstance(value, float):
            return f'<td class="bar" style="--v:{value:.0f}%">{value:.1f}</td>'
        return f'<td class="count">{value:,}</td>' if isinstance(value, int) else f"<td>{escape(str(value))}</td>"

    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows[:MOST_ROWS])
    more = f"<p>And {len(rows) - MOST_ROWS:,} more.</p>" if len(rows) > MOST_ROWS else ""
    return f'<div class="scroll"><table class="{kind}"><thead><tr>{head}</tr></thead>{body}</table></div>{more}'


def ticks(values: Iterable[float], smallest_step: float = 0) -> list[float]:
    """At least two different round numbers that span the values."""
    low, high = min(values := list(values)), max(values)
    size = max(abs(low), abs(high))
    is_flat = high - low <= 1e-3 * size  # labels have four digits; and a difference may be rounding alone
    rough = max(size / 4 if is_flat and not smallest_step else high / 4 - low / 4, smallest_step)
    rough = rough if rough > 1e-300 else 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next((digit for digit in (1, 2, 5) if digit * power >= rough), 10)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [step * i for i in range(min(first, last - 1), last + 1)]


def chart(title: str, x_name: str, xs: Sequence[float], lines: dict[str, Sequence[Any]], x_step: float = 0) -> str:
    """A line skips its values that are None or not finite."""
    known = {
        name: [(x, y) for x, y in zip(xs, ys, strict=True) if y is not None and abs(y) < 1e300]
        for name, ys in lines.items()
    }
    known = {name: points for name, points in known.items() if points}
    if not known:
        return ""
    x_ticks, y_ticks = ticks(xs, x_step), ticks(y for points in known.values() for _, y in points)

    def x_at(x: float) -> float:
        return round(52 + 276 * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_at(y: float) -> float:
        return round(170 - 160 * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    parts = [f'<path d="M52 {y_at(y)}H328"/><text class="y" x="46" y="{y_at(y) + 4}">{y:.4g}</text>' for y in y_ticks]
    parts += [f'<text x="{x_at(x)}" y="187">{x:g}</text>' for x in x_ticks]
    for number, line in enumerate(known.values()):
        points = [(x_at(x), y_at(y)) for x, y in line]
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in points) if len(points) <= 30 else ""
        parts.append(
            f'<g class="line{number}"><polyline points="{" ".join(f"{x},{y}" for x, y in points)}"/>{dots}</g>'
        )
    legend = "".join(f'<span class="line{number}">{name}</span>' for number, name in enumerate(known) if name)
    parts.append(f'<text x="190" y="204">{x_name}</text>')
    svg = f'<svg viewBox="0 0 340 208" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f'<figure class="chart"><figcaption><b>{title}</b>{legend}</figcaption>{svg}</figure>'


def score_card(name: str, score: dict[str, Any]) -> Card:
    """`score` has `count`, and `top1` or `map`."""
    if "map" in score:
        return name, f"{score['map']:.1f}%", "mean average precision"
    return (
        name,
        f"{score['top1']:.1f}%",
        "95% interval {:.1f} to {:.1f}".format(*interval(score["top1"], score["count"])),
    )


def honest_cards(figures: dict[str, Any]) -> list[Card]:
    titles = {"without_leaks": "Without the copies", "without_trained_on": "Without those trained on"}
    return [
        score_card(title, figures[key]) for key, title in titles.items() if figures.get(key) and figures[key]["count"]
    ]


def caveats(figures: dict[str, Any]) -> str:
    texts = {"without_leaks": "have a copy in training", "without_trained_on": "were trained on"}
    counts = {key: figures["count"] - figures[key]["count"] for key in texts if figures.get(key)}
    return "".join(f" <b>{count:,} of the images {texts[key]}.</b>" for key, count in counts.items())


def row_of_cards(about: str, cards: list[Card]) -> str:
    body = "".join(f"<div>{name}<b>{value}</b><small>{note}</small></div>" for name, value, note in cards)
    return f'<p>{about}</p><div class="cards">{body}</div>'


def test_headline(result: dict[str, Any]) -> str:
    """From a run's test.json."""
    about = f"On the test set, which played no part in choosing the model: {result['count']:,} images."
    return row_of_cards(about + caveats(result), [score_card("Test score", result), *honest_cards(result)])


def pooled_headline(result: dict[str, Any], subject: str) -> str:
    """From a run's folds.json."""
    about = f"{escape(subject)} {result['count']:,} images."
    return row_of_cards(about + caveats(result), [score_card("Pooled score", result), *honest_cards(result)])


def accuracy_cards(scores: Scores) -> list[Card]:
    cards = [score_card("Top-1 accuracy", vars(scores)), *honest_cards(vars(scores))]
    if scores.top5 is not None:
        cards.append(score_card("Top-5 accuracy", {"top1": scores.top5, "count": scores.count}))
    cards += [
        ("Guessing", f"{scores.baseline_top1:.1f}%", "always the commonest class"),
        ("Balanced accuracy", f"{scores.balanced_accuracy:.1f}%", "mean recall of the classes"),
        ("Macro F1", f"{scores.macro_f1:.1f}%", "mean F1 of the classes"),
    ]
    return cards + ([] if scores.auc is None else [("AUC", f"{scores.auc:.1f}%", "each class against the rest")])


def multi_label_cards(scores: Any) -> list[Card]:
    return [
        ("Mean average precision", f"{scores.map:.1f}%", f"guessing gives {scores.baseline_map:.1f}%"),
        *honest_cards(vars(scores)),
        ("Micro F1", f"{scores.micro_f1:.1f}%", "all labels together"),
        ("Macro F1", f"{scores.macro_f1:.1f}%", "mean F1 of the labels"),
    ]


def headline(scores: AnyScores, subject: str) -> str:
    cards = accuracy_cards(scores) if isinstance(scores, Scores) else multi_label_cards(scores)
    cards.append(("Loss", f"{scores.loss:.3f}", "cross-entropy"))
    about = f"{escape(subject)} {scores.count:,} images, {len(scores.classes):,} classes."
    return row_of_cards(about + caveats(vars(scores)), cards)


def picture(pixels: np.ndarray) -> str:
    """From uint8 (height, width, channels)."""
    image, content = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), io.BytesIO()
    image.thumbnail((192, 192))
    image.save(content, "JPEG", quality=85)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">'


def thumbnail(mistake: Mistake, heat_map: np.ndarray | None = None, multi_label: bool = False) -> str:
    pictures = picture(np.asarray(mistake.pixels)) + ("" if heat_map is None else picture(heat_map))
    label, said = (escape(name or "nothing") for name in (mistake.label, mistake.predicted))
    certainty = f" {mistake.probability:.0%}"
    if multi_label:  # the probability belongs to the worst label alone, which may be one that was not said
        label, said, certainty = label.replace(JOINER, ", "), said.replace(JOINER, ", "), ""
    return (
        f'<figure title="{escape(mistake.path)}"><div class="pair">{pictures}</div>'
        f'<figcaption><span class="right">is <b>{label}</b></span>'
        f'<span class="wrong">said <b>{said}</b>{certainty}</span>'
        f"<small>{escape(Path(mistake.path).name)}</small></figcaption></figure>"
    )


def confusion(scores: Scores, where: str = "") -> str:
    names = scores.classes
    if len(names) > HEAT_MAP_CLASSES:
        pairs = [(names[a], names[b], count) for (a, b), count in scores.pairs.most_common() if a != b][:50]
        return section(
            f"Most confused pairs{where}", table(["True class", "Taken for", "Images"], pairs), "The top 50."
        )
    rows = ["<tr><td></td>" + "".join(f"<th><span>{escape(name)}</span></th>" for name in names) + "</tr>"]
    for true, counts in enumerate(scores.confusion()):
        cells = []
        for predicted, count in enumerate(counts):
            kind, shade = "right" if predicted == true else "wrong", 60 * math.sqrt(count / max(1, sum(counts)))
            cells.append(f'<td class="{kind}" style="--v:{shade:.0f}%">{count or ""}</td>')
        rows.append(f"<tr><th>{escape(names[true])}</th>{''.join(cells)}</tr>")
    grid = f'<div class="scroll tall"><table class="heat">{"".join(rows)}</table></div>'
    return section(f"Confusion{where}", grid, "Rows are true classes; columns are predictions.")


def confidence(scores: Scores, where: str = "") -> str:
    thresholds, coverage, accuracy = ([point[key] for point in scores.coverage] for key in scores.coverage[0])
    plot = chart("Accuracy against coverage", "images answered, %", coverage, {"accuracy, %": accuracy})
    rows = [
        row for row in zip(thresholds, coverage, accuracy, strict=True) if row[0] in (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
    ]
    choices = table(["--min-probability", "Answered", "Accuracy"], [(f"{row[0]:g}", *row[1:]) for row in rows])
    note = (
        f"Expected calibration error: {scores.ece:.1f} points at temperature {scores.temperature:.2f}, "
        f"{scores.ece_uncalibrated:.1f} without it. A higher threshold answers fewer images."
    )
    return section(f"Confidence{where}", f'<div class="columns">{plot}{choices}</div>', note)


def roc(scores: Scores, where: str = "") -> str:
    if not scores.roc:
        return ""
    false_alarms, recalls = zip(*scores.roc, strict=True)
    plot = chart("ROC curve", "false alarms (100 - specificity), %", false_alarms, {"recall, %": recalls})
    note = f"Finding {scores.classes[1]}, at every threshold. evaluate.py --target-recall chooses one."
    return section(f"Recall against false alarms{where}", plot, note)


def class_rows(scores: AnyScores, where: str = "") -> str:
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
    return section(f"Classes{where}", table(["Class", *(titles[key] for key in keys)], rows), "Worst F1 first.")


def pictured_mistakes(scores: AnyScores) -> list[Mistake]:
    return [mistake for mistake in scores.mistakes if mistake.pixels is not None][:THUMBNAILS]


def heat_maps_of_mistakes(classifier: Classifier, scores: AnyScores) -> list[np.ndarray]:
    """For the `pictured_mistakes`; none where they cannot be drawn, as for an ONNX file."""
    from extras import explain

    with by_product("drawing the heat maps"), suppress(UserError):
        return explain.for_mistakes(classifier, pictured_mistakes(scores))
    return []


def scores_sections(
    scores: AnyScores, subject: str = "", heat_maps: Sequence[np.ndarray] = (), where: str = ""
) -> dict[str, str]:
    """The parts of the page that describe one evaluation. `heat_maps` go with the `pictured_mistakes`, and `where`
    names the split in each heading."""
    pictured = pictured_mistakes(scores)
    note = f"{len(pictured)} of {len(scores.mistakes):,}, as the model saw them. Look for wrong labels here."
    note += " Beside each, the places that spoke for the model's answer are lit." if heat_maps else ""
    multi_label = not isinstance(scores, Scores)
    figures = "".join(thumbnail(mistake, lit, multi_label) for mistake, lit in zip_longest(pictured, heat_maps))
    gallery = f'<div class="gallery{" wide" if heat_maps else ""}">{figures}</div>'
    sections = {
        "headline": headline(scores, subject),
        "mistakes": section(f"Most confident mistakes{where}", gallery, note if pictured else "There are none."),
        "classes": class_rows(scores, where),
    }
    if isinstance(scores, Scores):
        sections["classes"] += f'<div class="columns">{confusion(scores, where)}{roc(scores, where)}</div>'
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
    return section("Training", f'<div class="charts">{"".join(charts)}</div>', note)


def page(
    title: str,
    sections: dict[str, str],
    skipped: dict[str, str],
    options: dict[str, Any],
    history: Sequence[dict[str, Any]] = (),
    duplicates: Sequence[Sequence[str]] = (),
    checked: str = "",
) -> bytes:
    """`checked` says which kinds of copy were looked for."""
    copies = ((" = ".join(names[:4]), "copies, in two splits or classes") for names in duplicates)
    problems = [*skipped.items(), *copies]
    files = table(["File", "Problem"], problems, "text") if problems else "<p>That check found nothing.</p>"
    checked = checked or "Only identical files within this set were looked for. audit.py checks for more."
    given = table(["Option", "Value"], [(key, str(value)) for key, value in options.items()], "text")
    sections = sections | {
        "curves": curves(history) if history else "",
        "files": section("Skipped and duplicate files", files, checked),
        "options": section("Options that differ from the defaults", given),
    }
    return document(title, "".join(sections.get(name, "") for name in SECTION_ORDER))


def document(title: str, body: str, extra_css: str = "", script: str = "") -> bytes:
    """The policy lets the browser load nothing, and run nothing but `script`."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    if script:
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title><style>{Path(__file__).with_name("report.css").read_text()}{extra_css}</style>
<main><h1>{escape(title)}</h1>{body}</main>{f"<script>{script}</script>" if script else ""}</html>
""".encode(errors="replace")


# A run's report.html

AUTO_SAW_FOLDS = " (auto chose the model and its options on images of all folds, so this flatters a little)"


def write_report(run: Run, splits: Splits, is_final: bool = False, test_scores: AnyScores | None = None) -> None:
    """report.html, from a snapshot. Training works without it. Call this on every rank.
    The final one has heat maps and the test set's results, and is written unless it is there already."""
    path, mark = run.folder / "report.html", b""
    test = runtime.on_rank_0(lambda: earlier_result(run.folder / "test.json")) if is_final else {}
    if is_final:
        mark = b"<!-- final: %s -->" % hashlib.sha1(repr((run.progress.history, test)).encode()).hexdigest().encode()
        if runtime.on_rank_0(lambda: path.is_file() and mark in path.read_bytes()):
            return
    if run.best_scores is None and len(splits.val):  # the best epoch came before this process began
        run.best_scores = score_best(run, splits.val, splits.val_leaks)
    if is_final and splits.test is not None:
        test_scores = test_scores or score_best(run, splits.test, splits.test_leaks)
    if runtime.RANK != 0:
        return
    progress, scores = deepcopy(run.progress), run.best_scores
    if run.cfg.fold == "all":
        subject = f"Each image as scored by the one of {run.cfg.folds} models that did not train on it"
        subject, where = f"{subject}{AUTO_SAW_FOLDS if progress.by_auto else ''}:", ", over the folds"
    else:
        where = ", on the validation split"
        subject = f"The best model, from {origin(progress.best['epoch'] if progress.best else 0)}{where}:"

    def own_headline() -> str:
        if scores:
            return headline(scores, subject)
        if run.cfg.fold == "all" and "count" in (pooled := earlier_result(run.folder / "folds.json")):
            return pooled_headline(pooled, subject)  # the folds' own runs have been deleted
        is_unscored = not (len(splits.val) or run.cfg.fold == "all")
        return f"<p>Trained on every image, so the model is {unscored(run)}.</p>" if is_unscored else ""

    def sections() -> dict[str, str]:
        shown, details = test_scores or scores, {}
        if shown:
            # Each heat map costs about as much as training on its image, so they are drawn only once.
            has_maps = is_final and (test_scores or run.cfg.fold != "all")
            heat_maps = heat_maps_of_mistakes(checkpoint.load(run.folder), shown) if has_maps else []
            details = scores_sections(shown, "", heat_maps, ", on the test set" if test_scores else where)
        return details | {"headline": own_headline()}

    def write() -> None:
        with by_product("the report"):
            content = page(
                f"{run.classifier.name} on {os.path.basename(run.cfg.data)}",
                sections() | {"test": test_headline(test) if "count" in test else ""},
                history=history_from_head_fit(progress),
                skipped=progress.skipped,
                duplicates=splits.duplicates,
                options=config.changed(run.cfg),
                checked=splits.checked,
            )
            write_output(path, content + mark)

    run.writer.submit(write)


def score_best(run: Run, part: Source, leaks: Sequence[int]) -> AnyScores | None:
    """Call this on every rank."""
    with by_product("scoring the best model for the report"):
        return score_saved(runtime.on_rank_0(lambda: checkpoint.read(run.folder)), run.cfg, part, leaks, run.device)
    return None
