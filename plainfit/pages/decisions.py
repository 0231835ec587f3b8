"""The page on which a person decides on labels, image by image. The audit and predict.py --review both fill it."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from plainfit import errors
from plainfit.imaging import images
from plainfit.names import LEAVE_OUT
from plainfit.pages import elements
from plainfit.pages.elements import macros
from plainfit.privacy import without_home
from plainfit.tables.writing import needs_escape

PICTURE_SIDE = 144


def bar(file: str, columns: list[str], classes: Sequence[str], multi_label: bool, page: Path, next_step: str) -> str:
    """The browser keeps choices under a key of the path of the `page`, so they outlast making it again."""
    key = f"plainfit-{hashlib.sha1(json.dumps([os.path.abspath(page), multi_label]).encode()).hexdigest()}"
    return macros().choices(key, file, columns, classes, multi_label, next_step)


def figure(path: str, content: str, label: str, suggested: str | None, split: str = "") -> str:
    """`content` is the image's thumbnail and caption, and the choices go below it."""
    offers = [("k", "Keep", label)]
    if suggested is not None:
        offers.append(("s", suggested or "No label", suggested))
    offers.append(("x", "Leave out", LEAVE_OUT))
    cell = quote(without_home(path), errors="surrogateescape") if needs_escape(path) else path
    return macros().decision(path, cell, needs_escape(path), split, content, offers)


def thumbnail(encoded: images.Encoded, page_folder: Path) -> str:
    """That of a file opens it."""
    try:
        image = images.decode(encoded, PICTURE_SIDE)
    except errors.UnreadableImage:  # it has gone since it was checked
        return ""
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture = elements.picture(np.asarray(image))
    link = link_to(encoded, page_folder) if isinstance(encoded, str) else None
    return macros().link(link, picture) if link else picture


def link_to(file: str, page_folder: Path) -> str | None:
    """A page never names the home folder. So a file there gets a relative link, or none from a page outside it."""
    file, folder = os.path.abspath(file), os.path.abspath(page_folder)
    if without_home(file) == file:
        return Path(file).as_uri()
    if without_home(folder) == folder:
        return None
    return "./" + quote(Path(os.path.relpath(file, folder)).as_posix(), errors="surrogateescape")
