"""Forms in which data is often downloaded, and which no script reads: what each is, and how to convert it."""

import os
import re
from itertools import islice
from pathlib import Path

from plainfit.errors import UserError

PIXEL_TABLE = "pixels"
FEWEST_PIXELS = 64  # numbers in a row
MOST_SEARCHED = 2000  # files of a folder
FORMS = {
    (".zip", ".7z", ".rar"): "is an archive. Unpack it, and give the folder.",
    (".arrow",): ("is an Arrow table. Open it with Hugging Face's datasets package, and write it with to_parquet."),
    (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".wmv"): (
        "is a video. Extract its frames into a folder, as with: ffmpeg -i VIDEO -vf fps=1 frames/%05d.jpg"
    ),
    (".npy", ".npz", ".h5", ".hdf5", ".mat"): (
        "holds arrays. Save each as an image file, with PIL's Image.fromarray, into a folder for its class."
    ),
    (".json",): (
        "may be a JSON export of labels. Write its labels as a CSV file with the columns path and label, or as JSON "
        "Lines (.jsonl) with those keys, and give that file."
    ),
    (PIXEL_TABLE,): (
        "is a table of pixel values, and image files are needed. Reshape each row's numbers, and save them with PIL's "
        "Image.fromarray into a folder for the row's class."
    ),
}


def form_of(file: Path) -> str:
    if file.suffix.lower() not in (".csv", ".tsv", ".txt") or not file.is_file():
        return file.suffix.lower()
    with file.open(errors="replace") as lines:
        row = [*islice(lines, 2), ""][:2][-1]
    is_of_pixels = len(re.findall(r"\d+", row)) >= FEWEST_PIXELS and not re.search(r"\.[A-Za-z]{3}", row)
    return PIXEL_TABLE if is_of_pixels else ""


def conversion_advice(location: str) -> str:
    """For a file, or for the files in a folder. The first of FORMS that is there counts. Empty if none is."""
    below = (Path(folder, name) for folder, _, names in os.walk(location) for name in sorted(names))
    files = list(islice(below, MOST_SEARCHED)) if os.path.isdir(location) else [Path(location)]
    examples = {form_of(file): file for file in reversed(files) if not file.name.startswith(".") and file.exists()}
    found = (f"{examples[form]} {text}" for forms, text in FORMS.items() for form in forms if form in examples)
    return next(found, "")


def refuse_lfs_pointer(*files: Path) -> None:
    for file in files:
        if file.is_file() and file.stat().st_size < 1024 and b"git-lfs.github.com/spec" in file.read_bytes():
            raise UserError(f"{file} is a Git LFS pointer, and not the file that it stands for. Run: git lfs pull")
