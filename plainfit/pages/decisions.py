"""The page on which a person decides on labels, image by image. The audit and predict.py --review both fill it."""

import hashlib
import json
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

import numpy as np

from plainfit import errors
from plainfit.imaging import images
from plainfit.names import LEAVE_OUT
from plainfit.pages import elements
from plainfit.pages.elements import document
from plainfit.privacy import without_home
from plainfit.tables.writing import needs_escape

PICTURE_SIDE = 144
CSS = """
.findings { display: flex; flex-wrap: wrap; gap: 10px; }
.findings .gallery { display: flex; flex-wrap: wrap; gap: 6px; padding: 6px; border: 1px solid var(--rule);
  border-radius: 8px; }
.findings figure { width: 144px; scroll-margin: 130px; }
.findings figure:focus { outline: 2px solid var(--blue); outline-offset: 3px; }
.findings .out img { opacity: .3; }
.findings .decided .wrong { color: var(--soft); }
.findings button, .findings input { width: 100%; margin-top: 3px; overflow-wrap: anywhere; }
button, input { padding: 2px 8px; border: 1px solid var(--rule); border-radius: 5px; background: var(--page);
  color: inherit; font: inherit; }
button { cursor: pointer; }
input::placeholder { color: var(--soft); opacity: 1; }
.decided input:not(:placeholder-shown) { border: 2px solid var(--blue); }
.findings figure input.new { border: 2px dashed var(--red); }
.hint { color: var(--red); }
.rest { margin-top: 10px; }
.choices textarea, .choices p { flex-basis: 100%; margin: 0; }
button[aria-pressed=true], .choices .save { background: var(--blue); color: var(--card); }
.choices { position: sticky; top: 0; z-index: 1; display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: baseline;
  padding: 10px 16px; }
"""
SANDBOXED = (
    "Here, as in Jupyter, the page can neither save nor remember your choices. Download it and open that file instead. "
    "Or do not reload it, press Save when you are done, and copy the table that appears."
)
KEYS = (
    "Click, or Tab to an image and press K (keep), S (the suggestion), X (leave out), C (type a class; Escape cancels) "
    "or O (open it). The arrows move, U undoes, and Ctrl+S saves."
)


def page(title: str, body: str, has_choices: bool = True, extra_css: str = "") -> bytes:
    script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8") if has_choices else ""
    return document(title, body, CSS + extra_css, script)


def bar(file: str, columns: list[str], classes: Sequence[str], multi_label: bool, page: Path, next_step: str) -> str:
    """The browser keeps choices under a key of the path of the `page`, so they outlast making it again."""
    key = f"plainfit-{hashlib.sha1(json.dumps([os.path.abspath(page), multi_label]).encode()).hexdigest()}"
    data = (
        f'data-key="{key}" data-file="{file}" data-columns="{",".join(columns)}" data-several="{yes_if(multi_label)}"'
    )
    options = "".join(f'<option value="{escape(name)}">' for name in classes)
    several = " Type several labels as a|b, and none as _none." if multi_label else ""
    return (
        f'<section class="choices" {data}><button class="save">Save {file}</button><button class="undo">Undo</button>'
        f'<output></output><small>{KEYS}{several} {next_step}</small><datalist id="classes">{options}</datalist>'
        f'<p class="hint sandboxed" hidden>{SANDBOXED}</p><textarea readonly hidden aria-label="{file}"></textarea>'
        "</section>"
    )


def yes_if(condition: bool) -> str:
    return "yes" if condition else ""


def caption(path: str, label: str, remark: str, prefix: str = "") -> str:
    return (
        f'<figcaption><span>{prefix}<b>{escape(label)}</b></span><span class="wrong">{escape(remark)}</span>'
        f"<small>{escape(os.path.basename(path))}</small></figcaption>"
    )


def figure(path: str, content: str, label: str, suggested: str | None, split: str = "") -> str:
    """`content` is the image's thumbnail and caption, and the choices go below it."""
    offers = [("k", "Keep", label)]
    if suggested is not None:
        offers.append(("s", suggested or "No label", suggested))
    buttons = "".join(
        f'<button tabindex="-1" data-key="{key}" value="{escape(value)}">{escape(text)}</button>'
        for key, text, value in [*offers, ("x", "Leave out", LEAVE_OUT)]
    )
    box = '<input tabindex="-1" list="classes" placeholder="Another class" aria-label="Another class">'
    hint = '<span class="hint" role="status"></span>'
    cell = quote(without_home(path), errors="surrogateescape") if needs_escape(path) else path
    data = f'data-path="{escape(cell)}" data-split="{split}" data-escaped="{yes_if(needs_escape(path))}"'
    return f'<figure tabindex="0" title="{escape(path)}" {data}>{content}{buttons}{box}{hint}</figure>'


def thumbnail(encoded: images.Encoded, page_folder: Path) -> str:
    """That of a file opens it."""
    try:
        image = images.decode(encoded, PICTURE_SIDE)
    except errors.UnreadableImage:  # it has gone since it was checked
        return ""
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture = elements.picture(np.asarray(image))
    link = link_to(encoded, page_folder) if isinstance(encoded, str) else None
    return f'<a tabindex="-1" target="_blank" href="{escape(link)}">{picture}</a>' if link else picture


def link_to(file: str, page_folder: Path) -> str | None:
    """A page never names the home folder. So a file there gets a relative link, or none from a page outside it."""
    file, folder = os.path.abspath(file), os.path.abspath(page_folder)
    if without_home(file) == file:
        return Path(file).as_uri()
    if without_home(folder) == folder:
        return None
    return "./" + quote(Path(os.path.relpath(file, folder)).as_posix(), errors="surrogateescape")
