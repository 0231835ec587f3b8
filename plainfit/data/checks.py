"""Is this the set that the user means? Checks for class folders that mislead, and for too many lost images.

Each finding names the flag that mends or confirms it.
"""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from plainfit.data.image_set import Source
from plainfit.data.image_table import ImageTable, Labels
from plainfit.errors import UnreadableImage, UserError, abbreviate, doubt, quoted
from plainfit.files import write_output
from plainfit.imaging import folders
from plainfit.imaging.images import decode
from plainfit.names import loosely, without_numbers
from plainfit.options.options import Config, input_files
from plainfit.tables import label_tables
from plainfit.tables.table_cells import listing_bytes
from plainfit.tables.table_paths import find_images

MASK_WORD = re.compile(r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|gt|labels?|annotations?)(?![a-z])", re.IGNORECASE)
CONFIRM = "If these are your classes, list them in a --class-map file."
MOST_COMPARED = 20_000  # files, for namesakes
MOST_MASK_TONES = 32
MOST_TABLES = 20
UNLABELLED = re.compile(
    r"(no[ _-]?(label|class)|to[ _-]?(sort|label)|un(labell?ed|sorted|classified|annotated))"
    r"[ _-]?(images|photos|data)?",
    re.IGNORECASE,
)


def check(root: str, found: ImageTable, cfg: Config, training: bool) -> None:
    if masks := likely_masks(zip(found.path, found.label, strict=True)):
        pattern, mask, photo = masks
        is_in_doubt = not has_few_tones(mask)  # then only its name speaks for it
        if not (is_in_doubt and cfg.class_map):
            doubt(
                f"{root}: files such as {mask} look like masks of others ({os.path.basename(photo)}). "
                + "If they are photos, list the classes in a --class-map file. " * is_in_doubt
                + f"To leave them out, add --exclude {quoted(pattern)}",
            )
    if not training or cfg.class_map:  # which says what is a class
        return
    if "images" in map(str.lower, found.classes) and (others := list(filter(MASK_WORD.fullmatch, found.classes))):
        doubt(f"{root} has images/ beside {others[0]}/, as for segmentation, and no class folders. {CONFIRM}")
    for name in filter(UNLABELLED.fullmatch, found.classes):
        doubt(
            f"{root}: the images in {name}/ seem to have no label. {CONFIRM} Otherwise add --exclude {quoted(name)}",
        )
    if not cfg.label_pattern and (finding := nested_folders(root, found.path, bool(cfg.group_pattern))):
        doubt(finding)
    for file in [] if cfg.label_pattern else tables_beside(root, cfg):
        if finding := contradiction(file, found, cfg):
            doubt(
                f"the folders in {root} would be its classes, but {file} labels their images otherwise: {finding}. To "
                f"train on the table, give it as --data, or as --amend if it only corrects some. {CONFIRM}",
            )


def tables_beside(root: str, cfg: Config) -> list[str]:
    """Those that have a column of labels, and that the command has not been given."""
    tables, given = [entry.path for entry in folders.visible(root) if folders.is_table(entry.path)], input_files(cfg)
    others = (file for file in tables[:MOST_TABLES] if Path(file).resolve() not in given)
    return [file for file in others if label_tables.holds_labels(file, cfg, by_name=True)]


def contradiction(file: str, found: ImageTable, cfg: Config) -> str | None:
    """A table may call the classes by other names, such as numbers, as long as each folder has one of its own."""
    try:
        table = label_tables.open_table(file, cfg)
        paths = find_images(file, label_tables.image_cells(table), cfg.image_dir)[0]
        cells = table.column(label_tables.choose_columns(table, cfg).labels[0])
    except UserError:  # it is of other images
        return None
    folder_of = {os.path.normpath(path): loosely(label) for path, (label,) in zip(found.path, found.label, strict=True)}
    examples = {
        (folder_of.get(path), loosely(cell)): (path, cell) for path, cell in zip(paths, cells, strict=True) if cell
    }
    pairs = [(folder, label) for folder, label in examples if folder is not None]
    labels_of_folder, folders_of_label = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    for folder, label in pairs:
        is_shared = labels_of_folder[folder] > 1 or folders_of_label[label] > 1
        if label != folder and (is_shared or label in map(loosely, found.classes)):
            return "{} is '{}' there".format(*examples[folder, label])
    return None


def likely_masks(labelled_paths: Iterable[tuple[str, Labels]]) -> tuple[str, str, str] | None:
    """(a pattern for them, one of them, its photo), if many images have a namesake in their class: 1.png beside
    1.jpg, 1_mask.png, or masks/1.png."""
    namesakes = defaultdict(list)
    for path, label in islice(labelled_paths, MOST_COMPARED):
        namesakes[label, MASK_WORD.sub("", os.path.splitext(os.path.basename(path))[0])].append(path)
    found = defaultdict(list)
    for paths in namesakes.values():
        for pair in pairwise(paths):
            for mask, photo in (pair, pair[::-1]):
                if pattern := mask_pattern(mask, photo):
                    found[pattern].append((pattern, mask, photo))
                    break
    commonest: list = max(found.values(), key=len, default=[])
    if len(commonest) <= len(namesakes) / 20:
        return None
    pattern, examples = commonest[0][0], [mask for _, mask, _ in commonest[:: len(commonest) // 8 + 1]]
    is_named_so = MASK_WORD.search(pattern)  # otherwise 1.png beside 1.jpg may be another photo, or a copy
    return commonest[0] if is_named_so or sum(map(has_few_tones, examples)) > len(examples) / 2 else None


def has_few_tones(path: str) -> bool:
    """A mask's edges may be soft."""
    try:
        counts = np.sort(decode(path).convert("L").histogram())
    except UnreadableImage:
        return False
    return bool(np.count_nonzero(counts) <= MOST_MASK_TONES or counts[-2:].sum() > 0.9 * counts.sum())


def mask_pattern(mask: str, photo: str) -> str | None:
    (folder, name), (photo_folder, photo_name) = os.path.split(mask), os.path.split(photo)
    if (word := MASK_WORD.search(name)) and not MASK_WORD.search(photo_name):
        return f"*{word[0]}*"
    if folder != photo_folder:
        return f"{os.path.basename(folder)}/*" if MASK_WORD.search(os.path.basename(folder)) else None
    (stem, extension), (photo_stem, photo_extension) = os.path.splitext(name), os.path.splitext(photo_name)
    mask_formats = [".tif", ".tiff", ".bmp", ".png", ".gif"]  # the later, the likelier
    ranks = [mask_formats.index(e.lower()) if e.lower() in mask_formats else -1 for e in (extension, photo_extension)]
    return f"*{extension}" if stem == photo_stem and ranks[0] > ranks[1] else None


def nested_folders(root: str, paths: Iterable[str], has_groups: bool) -> str | None:
    """If the class folders hold folders of their own, those may be the classes that were meant."""
    inner: dict[str, set[str]] = defaultdict(set)
    for folder in {os.path.dirname(path) for path in paths}:
        top, *deeper = Path(os.path.relpath(folder, root)).parts
        inner[top].update(deeper[-1:])
    for top, names in inner.items():
        if len(inner) > 2 and inner.keys() - {top} <= names:
            copy = os.path.abspath(os.path.join(root, top))
            return (
                f"{copy} holds the same class folders as the folder above it, so it seems to repeat the set. "
                f"{CONFIRM} Otherwise add --exclude {quoted(glob.escape(copy))}"
            )
    counts = Counter(name for names in inner.values() for name in names)
    shared = sorted(name for name, count in counts.items() if count > 1)
    is_mostly_shared = len(shared) > 1 and sum(counts[name] for name in shared) > counts.total() / 2
    are_subjects = has_groups or (are_numbered(shared) and not (are_numbered(inner) and "".join(shared).isdecimal()))
    if not is_mostly_shared or are_subjects:
        return None
    return (
        f"the top folders of {root} ({abbreviate(sorted(inner), 5)}) would be its classes. {CONFIRM} But each holds "
        f"the same folders ({abbreviate(shared, 5)}). If those are the classes, add --label-pattern '([^/]+)/[^/]+$'"
    )


def are_numbered(names: Iterable[str]) -> bool:
    return len(set(map(without_numbers, names))) == 1


# A set that has lost many of its images is not the set that the user means.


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
