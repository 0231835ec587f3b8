"""A set that has lost many of its images is not the set that the user means."""

from collections import Counter
from pathlib import Path

import numpy as np

from plainfit.data.image_set import Source
from plainfit.errors import UserError, abbreviate, quoted
from plainfit.files import write_output
from plainfit.tables.writing import listing_bytes

MOST_LOST_SHARE = 0.05


def refuse_if_many_are_lost(source: Source, lost: dict[int, str], list_file: Path) -> None:
    """`lost` has the reason for each unreadable row. They are listed in a file that --exclude takes."""
    readable = source.subset(np.setdiff1d(np.arange(len(source)), list(lost))) if lost else source
    gone = [] if source.multi_label else np.flatnonzero((source.counts() > 0) & (readable.counts() == 0)).tolist()
    if not gone and len(lost) <= max(1, MOST_LOST_SHARE * len(source)):
        return
    reason = Counter(lost.values()).most_common(1)[0][0]
    example = next(source.names[row] for row, why in lost.items() if why == reason)
    whole_classes = f", among them all of {abbreviate(source.classes[label] for label in gone)}" if gone else ""
    list_file.parent.mkdir(parents=True, exist_ok=True)
    write_output(list_file, listing_bytes((source.whole_path(row), why) for row, why in lost.items()))
    raise UserError(
        f"{len(lost)} of the {len(source)} images of {source.location} cannot be read{whole_classes}. "
        f"The commonest reason, as for {example}: {reason}. {likely_cause(reason)}"
        f"To go on without them, add --exclude {quoted(list_file)}"
    )


def likely_cause(reason: str) -> str:
    if "pip install" in reason:
        return ""
    if "No such file" in reason:
        return "Was all of it unpacked, and do the names fit the files? "
    return "Was a download or copy cut short, or are they Git LFS pointers? "
