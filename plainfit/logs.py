"""Messages and progress bars, which go to stderr."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

from plainfit.job.process import RANK

try:
    from tqdm import tqdm
except ImportError:  # timm brings it, and an ONNX file runs without timm
    tqdm = None  # type: ignore[assignment,misc]

LINE_SECONDS = 20  # between the lines that stand in for a progress bar


def log(message: str, every_rank: bool = False) -> None:
    if RANK == 0 or every_rank:
        below_bars = nullcontext() if tqdm is None else tqdm.external_write_mode(sys.stderr, nolock=True)
        # A closed pipe or terminal must not cost the run, least of all in the middle of its last save.
        with suppress(OSError), below_bars:
            line = message.encode(errors="backslashreplace").decode() + "\n"  # a file's name need not be valid text
            sys.stderr.write(line)  # one write, so that lines of several processes never interleave


@cache
def say_once(message: str) -> None:
    log(message)


class BarAsLines:
    """Where a bar cannot be redrawn, as in a file or a notebook, each drawing becomes a line of the log."""

    def write(self, drawing: str) -> None:
        if drawing.strip():
            log(drawing.strip())


def progress_bar(description: str, total: int | None, items: Iterable | None = None, **options: Any) -> Any:
    if tqdm is None:
        return items
    if sys.stderr.isatty():
        options |= {"dynamic_ncols": True}
    else:
        options |= {"file": BarAsLines(), "position": 0, "miniters": 1, "delay": 5, "mininterval": LINE_SECONDS}
    return tqdm(items, description, total, leave=False, disable=RANK != 0, **options)
