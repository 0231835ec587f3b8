"""Keep secrets and the user's home folder out of what is written."""

import html
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

HIDDEN = "hidden:"  # begins what is left of a command or URL
HAS_SECRET = re.compile(r"pipe:|[a-zA-Z][\w+.-]+://([^/]*@|.*[?#])")  # a command; a URL with a user or a query
SHARD_NAME = re.compile(r"(?<=[/\s])[\w.{},-]+\.(tar\.gz|tgz|tar|parquet)(?=$|[\s?#'\"])")


def public_name(location: str) -> str:
    """Of a command, or of a URL with credentials, only the shard's file name stays."""
    if not HAS_SECRET.match(location):
        return location
    found = SHARD_NAME.search(location)
    return HIDDEN + (found[0] if found else "shard.tar")


def without_home(text: str) -> str:
    """The home folder becomes ~, wherever a path in the text begins with it."""
    home = os.path.expanduser("~").rstrip("/\\")
    forms = {home, os.path.realpath(home)} if os.path.basename(home) else set()
    in_html = {html.escape(form, quote=False).replace("'", "&#39;") for form in forms}
    for folder in forms | in_html | {quote(form, safe="/\\:", errors="surrogateescape") for form in forms}:
        either_separator = r"(?:/|\\{1,2})".join(map(re.escape, re.split(r"[/\\]", folder)))
        text = re.sub(rf"(?<![\w.~-]){either_separator}(?![\w.-])", "~", text)
    return text


def with_home(text: str) -> str:
    """Undoes `without_home` for a path, or for a model's name such as local-dir:~/x."""
    return re.sub(r"(^|(?<=:))~(?=$|[/\\])", lambda _: os.path.expanduser("~").rstrip("/\\"), text)


def each_text(change: Callable[[str], str], value: Any) -> Any:
    """A copy of nested options, with every string changed."""
    if isinstance(value, dict):
        return {key: each_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(each_text(change, item) for item in value)
    return change(value) if isinstance(value, str) else value
