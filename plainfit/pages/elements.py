"""The parts that the HTML pages are made of. Users' text in them stays text."""

import base64
import hashlib
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plainfit.privacy import without_home

MOST_ROWS = 1000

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


def row_of_cards(about: str, cards: list[Card]) -> str:
    body = "".join(f"<div>{name}<b>{value}</b><small>{note}</small></div>" for name, value, note in cards)
    return f'<p>{about}</p><div class="cards">{body}</div>'


def picture(pixels: np.ndarray) -> str:
    """From uint8 (height, width, channels)."""
    image, content = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), io.BytesIO()
    image.thumbnail((192, 192))
    image.save(content, "JPEG", quality=85)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">'


def document(title: str, body: str, extra_css: str = "", script: str = "") -> bytes:
    """The policy lets the browser load nothing, and run nothing but `script`."""
    title, body = without_home(title), without_home(body)
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    if script:
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title><style>{Path(__file__).with_name("report.css").read_text()}{extra_css}</style>
<main><h1>{escape(title)}</h1>{body}</main>{f"<script>{script}</script>" if script else ""}</html>
""".encode(errors="replace")
