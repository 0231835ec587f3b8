"""Scores and history to one self-contained HTML page, with no scripts and no network use."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from metrics import THUMBNAILS, Mistake, Scores, interval

HEAT_MAP_CLASSES = 20  # with more, the most confused pairs say more than a grid
MOST_ROWS = 1000
SECTION_ORDER = ["headline", "curves", "mistakes", "classes", "confidence", "files", "options"]


def section(title: str, body: str, note: str = "") -> str:
    return f"<section><h2>{title}</h2>{f'<p>{escape(note)}</p>' if note else ''}{body}</section>"


def table(header: Sequence[str], rows: Sequence[Sequence[object]], kind: str = "") -> str:
    """Every cell is escaped. A float is a percentage, and gets a bar."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return f'<td class="bar" style="--v:{value:.0f}%">{value:.1f}</td>'
        return f'<td class="count">{value:,}</td>' if isinstance(value, int) else f"<td>{escape(str(value))}</td>"

    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows[:MOST_ROWS])
    more = f"<p>And {len(rows) - MOST_ROWS:,} more.</p>" if len(rows) > MOST_ROWS else ""
    return f'<div class="scroll"><table class="{kind}"><thead><tr>{head}</tr></thead>{body}</table></div>{more}'


def ticks(values: Iterable[float], smallest_step: float = 0) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values := list(values)), max(values)
    rough = max((high - low) / 4, smallest_step) or abs(high) / 4 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = power * next((digit for digit in (1, 2, 5) if digit * power >= rough), 10)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [step * i for i in range(first - (first == last), last + 1)]


def chart(title: str, x_name: str, xs: Sequence[float], lines: dict[str, Sequence[float]], x_step: float = 0) -> str:
    x_ticks, y_ticks = ticks(xs, x_step), ticks(value for ys in lines.values() for value in ys)

    def x_at(x: float) -> float:
        return round(52 + 276 * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_at(y: float) -> float:
        return round(170 - 160 * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    parts = [f'<path d="M52 {y_at(y)}H328"/><text class="y" x="46" y="{y_at(y) + 4}">{y:.4g}</text>' for y in y_ticks]
    parts += [f'<text x="{x_at(x)}" y="187">{x:g}</text>' for x in x_ticks]
    for number, ys in enumerate(lines.values()):
        points = [(x_at(x), y_at(y)) for x, y in zip(xs, ys, strict=True)]
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in points) if len(points) <= 30 else ""
        parts.append(
            f'<g class="line{number}"><polyline points="{" ".join(f"{x},{y}" for x, y in points)}"/>{dots}</g>'
        )
    legend = "".join(f'<span class="line{number}">{name}</span>' for number, name in enumerate(lines) if name)
    parts.append(f'<text x="190" y="204">{x_name}</text>')
    svg = f'<svg viewBox="0 0 340 208" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f'<figure class="chart"><figcaption><b>{title}</b>{legend}</figcaption>{svg}</figure>'


def headline(scores: Scores, subject: str) -> str:
    low, high = interval(scores.top1, scores.count)
    cards = [
        ("Top-1 accuracy", f"{scores.top1:.1f}%", f"95% interval {low:.1f} to {high:.1f}"),
        ("Balanced accuracy", f"{scores.balanced_accuracy:.1f}%", "mean recall of the classes"),
        ("Macro F1", f"{scores.macro_f1:.1f}%", "mean F1 of the classes"),
        ("Loss", f"{scores.loss:.3f}", "cross-entropy"),
    ]
    if scores.top5 is not None:
        low, high = interval(scores.top5, scores.count)
        cards.insert(1, ("Top-5 accuracy", f"{scores.top5:.1f}%", f"95% interval {low:.1f} to {high:.1f}"))
    body = "".join(f"<div>{name}<b>{value}</b><small>{note}</small></div>" for name, value, note in cards)
    about = f"{escape(subject)} {scores.count:,} images, {len(scores.classes):,} classes."
    return f'<p>{about}</p><div class="cards">{body}</div>'


def thumbnail(mistake: Mistake) -> str:
    pixels, content = np.asarray(mistake.pixels), io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((192, 192))
    image.save(content, "JPEG", quality=85)
    return (
        f'<figure title="{escape(mistake.path)}">'
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">'
        f'<figcaption><span class="right">is <b>{escape(mistake.label)}</b></span>'
        f'<span class="wrong">said <b>{escape(mistake.predicted)}</b> {mistake.probability:.0%}</span>'
        f"<small>{escape(Path(mistake.path).name)}</small></figcaption></figure>"
    )


def confusion(scores: Scores) -> str:
    names = scores.classes
    if len(names) > HEAT_MAP_CLASSES:
        pairs = [(names[a], names[b], count) for (a, b), count in scores.pairs.most_common() if a != b][:50]
        return section("Most confused pairs", table(["True class", "Taken for", "Images"], pairs), "The top 50.")
    rows = ["<tr><td></td>" + "".join(f"<th><span>{escape(name)}</span></th>" for name in names) + "</tr>"]
    for true, counts in enumerate(scores.confusion()):
        cells = []
        for predicted, count in enumerate(counts):
            kind, shade = "right" if predicted == true else "wrong", 60 * math.sqrt(count / max(1, sum(counts)))
            cells.append(f'<td class="{kind}" style="--v:{shade:.0f}%">{count or ""}</td>')
        rows.append(f"<tr><th>{escape(names[true])}</th>{''.join(cells)}</tr>")
    grid = f'<div class="scroll tall"><table class="heat">{"".join(rows)}</table></div>'
    return section("Confusion", grid, "Rows are true classes; columns are predictions.")


def confidence(scores: Scores) -> str:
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
    return section("Confidence", f'<div class="columns">{plot}{choices}</div>', note)


def scores_sections(scores: Scores, subject: str = "") -> dict[str, str]:
    """The parts of the page that describe one evaluation."""
    pictured = [mistake for mistake in scores.mistakes if mistake.pixels is not None][:THUMBNAILS]
    note = f"{len(pictured)} of {len(scores.mistakes):,}, as the model saw them. Look for wrong labels here."
    rows = sorted(
        ((name, *row.values()) for name, row in scores.per_class.items() if row["support"]), key=lambda row: row[3]
    )
    per_class = section("Classes", table(["Class", "Precision", "Recall", "F1", "Images"], rows), "Worst F1 first.")
    gallery = f'<div class="gallery">{"".join(map(thumbnail, pictured))}</div>'
    return {
        "headline": headline(scores, subject),
        "mistakes": section("Most confident mistakes", gallery, note if pictured else "There are none."),
        "classes": f'<div class="columns">{per_class}{confusion(scores)}</div>',
        "confidence": confidence(scores),
    }


def curves(history: Sequence[dict[str, Any]]) -> str:
    plots = {
        "Loss": {"validation": "test_loss", "training": "train_loss"},
        "Accuracy, %": {"top-1": "test_top1", "balanced": "test_balanced_accuracy"},
        "Learning rate": {"at the epoch's end": "train_lr"},
    }
    epochs = [line["epoch"] for line in history]
    charts = (
        chart(title, "epoch", epochs, {name: [line[key] for line in history] for name, key in keys.items()}, x_step=1)
        for title, keys in plots.items()
    )
    return section("Training", f'<div class="charts">{"".join(charts)}</div>')


def page(
    title: str,
    sections: dict[str, str],
    skipped: dict[str, str],
    options: dict[str, Any],
    history: Sequence[dict[str, Any]] = (),
    duplicates: Sequence[Sequence[str]] = (),
) -> bytes:
    problems = [
        *skipped.items(),
        *((" = ".join(names[:4]), "identical, in two splits or classes") for names in duplicates),
    ]
    files = table(["File", "Problem"], problems, "text") if problems else "<p>There are none.</p>"
    given = table(["Option", "Value"], [(key, str(value)) for key, value in options.items()], "text")
    sections = sections | {
        "curves": curves(history) if history else "",
        "files": section("Skipped and duplicate files", files),
        "options": section("Options that differ from the defaults", given),
    }
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{Path(__file__).with_name("report.css").read_text()}</style>
<main><h1>{escape(title)}</h1>{"".join(sections.get(name, "") for name in SECTION_ORDER)}</main></html>
""".encode(errors="replace")
