"""What the HTML pages share: the macros of templates.jinja, charts, pictures and the document around them."""

import base64
import hashlib
import io
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plainfit.errors import optional_import
from plainfit.privacy import without_home

FOLDER = Path(__file__).parent


@cache
def macros() -> Any:
    """Each gives HTML, and escapes every text that is not the result of another. So users' text stays text."""
    jinja2 = optional_import("jinja2", "jinja2")  # it comes with torch, which an ONNX file can do without
    source = re.sub(r"\n\s*", "", (FOLDER / "templates.jinja").read_text(encoding="utf-8"))
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source).module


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


def chart(
    title: str,
    x_name: str,
    xs: Sequence[float],
    lines: dict[str, Sequence[Any]],
    x_step: float = 0,
    mark: float | None = None,
) -> str:
    """A line skips its values that are None or not finite. `mark` is an x at which to draw an upright line."""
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

    placed = {name: [(x_at(x), y_at(y)) for x, y in points] for name, points in known.items()}
    axes = [(x, x_at(x)) for x in x_ticks], [(y, y_at(y)) for y in y_ticks]
    return macros().chart(title, x_name, *axes, placed, None if mark is None else x_at(mark))


def picture(pixels: np.ndarray) -> str:
    """From uint8 (height, width, channels)."""
    image, content = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), io.BytesIO()
    image.thumbnail((192, 192))
    image.save(content, "JPEG", quality=85)
    return macros().picture(base64.b64encode(content.getvalue()).decode())


def document(title: str, parts: Iterable[str], has_choices: bool = False) -> bytes:
    """The policy lets the browser load nothing, and run nothing but our script."""
    script = (FOLDER / "decisions.js").read_text(encoding="utf-8") if has_choices else ""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    if script:
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
    page = macros().document(title, parts, policy, (FOLDER / "pages.css").read_text(encoding="utf-8"), script)
    return without_home(f"{page}\n").encode(errors="replace")
