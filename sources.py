"""A folder, a table, tar shards or a torchvision set, as one numbered list of labelled images.

For a source of your own, add a branch to `open_with_splits` that gives `from_files` its (path, class name) pairs.
"""

import hashlib
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torchvision import datasets

import files
import folders
import shards
from config import Config, has_old_rules
from errors import UserError, read_text, some, suggestion
from extras.downloads import conversion_advice
from extras.exclusion import Exclusion
from folders import STORED_IMAGE, composed, is_table, label_in_name
from images import Encoded
from label_kinds import JOINER, LEAVE_OUT, SET_APART, loosely
from runtime import log

LAYOUT = "Expected one folder of images for each class (DIR/cat/1.jpg, DIR/dog/2.jpg), or train/ and val/ with those."
OTHER_LABELS = "For labels in file names, give --label-pattern, such as '^([a-z]+)' for cat.1.jpg. Or name a table."
TORCHVISION_SETS = {
    "torch/cifar10": datasets.CIFAR10,
    "torch/cifar100": datasets.CIFAR100,
    "torch/fashion_mnist": datasets.FashionMNIST,
    "torch/kmnist": datasets.KMNIST,
    "torch/mnist": datasets.MNIST,
}
MAX_CLASSES = 100_000
MAX_LABEL_CELLS = 2**30  # images times classes, with multi_label: a byte each


class Names:
    """Many strings in one buffer. A list of them would be copied into every loader worker as it reads them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.buffer, self.ends = bytearray(), array("q", [0])
        for name in names:
            self.buffer += os.fsencode(name)
            self.ends.append(len(self.buffer))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> str:
        return os.fsdecode(bytes(self.buffer[self.ends[row] : self.ends[row + 1]]))

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))


@dataclass
class Source:
    location: str
    names: Names  # paths, for files
    labels: np.ndarray  # indices into `classes`; with multi_label, a bool matrix of (images, classes)
    classes: list[str]
    stamps: np.ndarray  # (size, modification time) of a file; (size, hash) of an image in `store`
    store: np.ndarray | shards.Shards | None = None  # holds the images when they are not files
    groups: np.ndarray | None = None  # equal for the images of one patient or the like, also between sources
    unamended: "Source | None" = None  # of a training part: itself, as it was before --amend

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, row: int) -> Encoded:
        return self.names[row] if self.store is None else self.store[row]

    def label_names(self, row: int) -> tuple[str, ...]:
        numbers = np.flatnonzero(self.labels[row]) if self.multi_label else [self.labels[row]]
        return tuple(self.classes[number] for number in numbers)

    def whole_path(self, row: int) -> str:
        """For lists that work from any folder."""
        return os.path.abspath(self.names[row]) if self.store is None else self.names[row]

    def subset(self, rows: np.ndarray) -> "Source":
        store = self.store
        if store is not None:
            store = store.subset(rows) if isinstance(store, shards.Shards) else store[rows]
        names = Names(self.names[row] for row in rows)
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, names=names, labels=self.labels[rows], stamps=self.stamps[rows], store=store, groups=groups
        )

    def counts(self) -> np.ndarray:
        return self.labels.sum(0) if self.multi_label else np.bincount(self.labels, minlength=len(self.classes))

    def class_weights(self) -> torch.Tensor:
        """Every class weighs the same in sum, and the mean image weighs 1."""
        return torch.tensor(len(self) / len(self.classes) / np.maximum(self.counts(), 1), dtype=torch.float32)

    def version(self) -> str:
        """Changes whenever an image is added, removed, renamed or touched."""
        where = os.fsencode(os.path.abspath(self.location))
        return hashlib.sha1(where + self.names.buffer + self.stamps.tobytes()).hexdigest()

    def content_hash(self, row: int, most_bytes: int = -1) -> int | None:
        if self.store is not None:
            return int(self.stamps[row, 1])
        try:
            with open(self.names[row], "rb") as file:
                return shards.content_stamp(file.read(most_bytes))[1]
        except OSError:
            return None  # it is named when it is decoded

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """Of every image's bytes; 0 for a file that cannot be read."""
        with ThreadPoolExecutor(8) as pool:  # a cold or remote disk answers several requests as quickly as one
            return np.array([found or 0 for found in pool.map(self.content_hash, range(len(self)))], np.int64)

    def lots(self, seed: int) -> np.ndarray:
        """A random number for each image, which stays the same when it is moved, or other images come and go."""
        if self.store is not None:  # there, a name may be only a position
            return drawn_lots(self.stamps[:, 1].tolist(), seed)
        names = (composed(os.path.basename(name)) for name in self.names)
        return drawn_lots(zip(names, self.stamps[:, 0].tolist(), strict=True), seed)


def drawn_lots(keys: Iterable[object], seed: int) -> np.ndarray:
    return np.array([shards.content_stamp(ascii((seed, key)).encode())[1] for key in keys], np.int64)


def open_with_splits(
    location: str, cfg: Config, exclusion: Exclusion, training: bool = False
) -> tuple[Source, list[str] | None]:
    """The source, and each row's split if a table has a column for that."""
    if cfg.group_column and cfg.group_pattern:
        raise UserError("give --group-column or --group-pattern, not both")
    below = folders.path_below([cfg.data, cfg.image_dir, location])
    excluded = (lambda path: exclusion.leaves_out(path, below(path))) if cfg.exclude else None
    splits = groups = None
    if location.startswith("torch/") and not os.path.exists(location):
        source = filtered(from_torchvision(location, cfg, training), cfg, excluded)
    elif shards.is_shards(location):
        source = filtered(from_shards(location, cfg), cfg, excluded)
    elif table := location if is_table(location) else own_table(location, cfg):
        try:
            source, splits, groups = from_table(table, cfg, excluded, training)
        except UserError as error:
            raise UserError(conversion_advice(table) or str(error)) from None
        source.location = location
        if table != location:
            note_unlisted(source, table, excluded)
    elif os.path.isdir(location):
        source = from_folder(location, cfg, excluded, training)
    else:
        problem = "is not a folder, a CSV file or tar shards" if os.path.exists(location) else "does not exist"
        raise UserError(conversion_advice(location) or f"{location} {problem}. {LAYOUT}")
    if not len(source):
        advice = "Check --exclude." if exclusion.left_out else how_to_label(location)
        raise UserError(f"{location} holds no labelled images. {advice}")
    if source.store is None and not source.stamps.any():
        raise UserError(f"none of the images of {location} is there, such as {os.path.abspath(source.names[0])}")
    if cfg.multi_label and not source.multi_label:
        matrix = label_matrix(len(source), len(source.classes))
        matrix[np.arange(len(source)), source.labels] = True
        source.labels = matrix
    try:
        if cfg.group_pattern:
            groups = [group_in_path(composed(below(name)), cfg.group_pattern) for name in source.names]
        if cfg.group_column and not groups:
            raise UserError(f"--group-column needs a table, and {location} is none. Use --group-pattern for paths.")
    except UserError:
        if training:  # in the other parts, groups serve only a warning
            raise
    if groups:
        number = {name: group_number(name) for name in set(groups)}
        source.groups = np.array([number[name] for name in groups], np.int64)
    return source, splits


def how_to_label(location: str) -> str:
    from_names = (
        "For images without labels, list the classes in classes.txt, one a line, and run: "
        f"python train.py --data {location} --class-map classes.txt --model auto"
    )
    return " ".join(filter(None, [conversion_advice(location), LAYOUT, OTHER_LABELS, from_names]))


def group_number(name: str) -> int:
    return shards.content_stamp(os.fsencode(loosely(name)))[1]


def group_in_path(path: str, pattern: str) -> str:
    found = re.search(pattern, path)
    if not found or not found[1]:
        raise UserError(f"--group-pattern '{pattern}' finds no group in {path}. Mend it, or --exclude such files.")
    return found[1]


def filtered(source: Source, cfg: Config, excluded: Callable[[str], bool] | None) -> Source:
    """For images that are not files, whose names are known only once they are listed."""
    if cfg.label_pattern:
        raise UserError(f"--label-pattern is for files, and {source.location} carries its own labels. Drop it.")
    return source.subset(np.flatnonzero([not excluded(name) for name in source.names])) if excluded else source


def own_table(folder: str, cfg: Config) -> str | None:
    """The table that lies in a folder and labels its images, if there is one."""
    if cfg.label_pattern or not os.path.isdir(folder):
        return None
    entries = folders.visible(folder)
    tables = [entry.path for entry in entries if is_table(entry.path) and os.path.isfile(entry)]
    if not tables:
        return None
    with_images = (entry for entry in entries if folders.is_folder(entry) and any(folders.walk(entry.path, Counter())))
    names = [entry.name.lower() for entry in islice(with_images, 20)]
    has_classes = len(names) > 1 and not {"images", "imgs", "jpegimages"}.intersection(names)
    from extras import label_tables

    return label_tables.table_of_folder(folder, tables, has_classes, cfg)


def note_unlisted(source: Source, table: str, excluded: Callable[[str], bool] | None) -> None:
    listed = set(source.names)
    found = (os.path.normpath(path) for path in folders.walk(source.location, Counter()))
    if unlisted := [path for path in found if path not in listed and not (excluded and excluded(path))]:
        log(f"{source.location}: left out {len(unlisted)} images that {table} does not list: {some(unlisted, 3)}")


def from_folder(root: str, cfg: Config, excluded: Callable[[str], bool] | None, training: bool) -> Source:
    passed_over: Counter[str] = Counter()
    if cfg.label_pattern:
        found: Iterator[tuple[str, str]] = ((path, "") for path in folders.walk(root, passed_over))
    else:
        set_apart = SET_APART if has_old_rules(cfg, 4) else (*SET_APART, LEAVE_OUT)
        found = class_folder_images(root, () if has_old_rules(cfg) else set_apart)
    kept = ((path, label) for path, label in found if not (excluded and excluded(path)))
    spelt = str if has_old_rules(cfg, 4) else composed
    source = from_files(root, ((path, label or label_in_name(spelt(path), cfg.label_pattern)) for path, label in kept))
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    from extras import folder_warnings

    may_be_nested = training and not (cfg.label_pattern or cfg.group_pattern)
    folder_warnings.warn(root, source.names, source.labels.tolist(), source.classes, may_be_nested)
    return source


def from_table(
    file: str, cfg: Config, excluded: Callable[[str], bool] | None, training: bool
) -> tuple[Source, list[str] | None, list[str] | None]:
    """The source, and each row's split and group."""
    from extras import label_tables

    listing = label_tables.read_listing(file, cfg, excluded, training)
    labels, classes = numbered_lists(listing.labels) if cfg.multi_label else numbered(listing.labels)
    source = Source(file, Names(listing.paths), labels, classes, np.array(listing.stamps, np.int64).reshape(-1, 2))
    if listing.paths and not listing.stamps:
        source = with_store(source, cfg)
    return source, listing.splits, listing.groups


def with_store(listed: Source, cfg: Config) -> Source:
    """For a run's val_split.csv that names the samples of shards, or of a torchvision set."""
    places = [found for name in listed.names if (found := STORED_IMAGE.match(name))]
    if places[0][1]:
        whole = from_torchvision(places[0][1], cfg, training=places[0][2] == "train")
    else:
        urls = list(dict.fromkeys(found[3] for found in places))
        if absent := [url for url in urls if not os.path.isfile(url)]:  # a table may not name a URL or a command
            raise UserError(f"{listed.location} lists samples of {absent[0]}, which is not a file on this machine")
        whole = indexed_shards(listed.location, urls, cfg)
    row_of = {name: row for row, name in enumerate(whole.names)}
    if unknown := [name for name in listed.names if name not in row_of]:
        raise UserError(f"{listed.location} lists samples that are not there: {some(unknown, 3)}")
    rows = np.array([row_of[name] for name in listed.names])
    order = np.argsort(rows)  # shards are read in order
    return replace(whole.subset(rows[order]), labels=listed.labels[order], classes=listed.classes)


def class_folder_images(root: str, set_apart: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    passed_over: Counter[str] = Counter()
    empty, loose = [], []
    for entry in folders.visible(root):
        if entry.name in set_apart:
            log(f"{root}: left out {entry.name}/, which is for images without a class")
        elif folders.is_folder(entry):
            paths = list(folders.walk(entry.path, passed_over))
            yield from ((path, entry.name) for path in paths)
            if not paths:
                empty.append(entry.name)
        elif os.path.isfile(entry) and folders.is_image(entry.path):
            loose.append(entry.name)
        else:
            passed_over[folders.kind_of(entry)] += 1
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    if loose:
        log(f"{root}: left out {len(loose)} images that are in no class folder: {some(loose)}")
    if empty:
        log(f"{root}: these folders hold no images, so they are not classes: {some(empty)}")


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))], name


def numbered(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    classes = sorted({composed(label) for label in set(labels)}, key=natural)
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{len(classes)} classes is over the limit of {MAX_CLASSES}. Is this the right label column?")
    number = {name: i for i, name in enumerate(classes)}
    number |= {label: number[composed(label)] for label in set(labels)}
    return np.array([number[label] for label in labels], np.int64), classes


def label_matrix(images: int, classes: int) -> np.ndarray:
    if images * classes > MAX_LABEL_CELLS:
        raise UserError(
            f"{images} images times {classes} labels is over the limit of {MAX_LABEL_CELLS:,} for multi_label. "
            "Is this the right label column?"
        )
    return np.zeros((images, classes), bool)


def numbered_lists(lists: Sequence[Sequence[str]]) -> tuple[np.ndarray, list[str]]:
    numbers, classes = numbered([label for labels in lists for label in labels])
    if joined := [name for name in classes if JOINER in name]:
        raise UserError(f"the label '{joined[0]}' holds '{JOINER}', which parts the labels of an image. Rename it.")
    matrix = label_matrix(len(lists), len(classes))
    matrix[np.repeat(np.arange(len(lists)), [len(labels) for labels in lists]), numbers] = True
    return matrix, classes


def from_files(location: str, labelled_paths: Iterable[tuple[str, str]]) -> Source:
    labels, stamps = [], array("q")

    def paths() -> Iterator[str]:
        for path, label in labelled_paths:
            labels.append(str(label))
            try:
                status = os.stat(path)
                stamps.extend((status.st_size, status.st_mtime_ns))
            except OSError:
                stamps.extend((0, 0))
            yield path

    names = Names(paths())
    return Source(location, names, *numbered(labels), np.array(stamps, np.int64).reshape(-1, 2))


def from_shards(location: str, cfg: Config, reader: shards.Reader | None = None) -> Source:
    return indexed_shards(location, shards.expand(location), cfg, reader)


def indexed_shards(location: str, urls: list[str], cfg: Config, reader: shards.Reader | None = None) -> Source:
    on_disk = [
        (os.path.abspath(url), os.path.getsize(url), os.path.getmtime(url)) for url in urls if os.path.exists(url)
    ]
    key = ("shards", (reader or shards.stream).__name__, urls, on_disk)
    found = files.remembered(cfg, key, lambda: shards.index(urls, reader))
    stamps, places = (np.array(found[key], np.int64).reshape(-1, 2) for key in ("stamps", "places"))
    store = shards.Shards(urls, places, stamps[:, 0], reader)
    return Source(location, Names(found["names"]), *numbered(found["labels"]), stamps, store)


def from_torchvision(name: str, cfg: Config, training: bool) -> Source:
    key = name.lower().replace("-", "_")
    if key not in TORCHVISION_SETS:
        raise UserError(
            f"unknown set '{name}'. These work: {some(TORCHVISION_SETS)}.{suggestion(key, TORCHVISION_SETS)}"
        )
    try:
        with files.download_lock(cfg):
            dataset = TORCHVISION_SETS[key](cfg.data_root, train=training, download=cfg.data_download)
    except (RuntimeError, OSError) as error:
        fix = f"The download failed: {error}" if cfg.data_download else "Add --data-download true."
        raise UserError(f"{name} is not in the folder '{cfg.data_root}' (--data-root). {fix}") from None
    images, location = np.asarray(dataset.data), f"{key}/{'train' if training else 'test'}"
    names = Names(f"{location}/{row}" for row in range(len(images)))
    stamps = np.array([shards.content_stamp(image.tobytes()) for image in images], np.int64)
    return Source(location, names, np.asarray(dataset.targets, np.int64), list(dataset.classes), stamps, images)


def class_lines(file: str, known: Collection[str] | None) -> list[tuple[str, str]]:
    """(name, description). A line may be 'name: description', unless it is the name of one of the `known` classes.
    Without those there is no telling, and every line is a name."""
    lines = [composed(line.strip()) for line in read_text(file).split("\n") if line.strip()]
    whole = set(map(loosely, lines if known is None else known))
    parts = [(line, "", "") if loosely(line) in whole else line.partition(":") for line in lines]
    return [(name.strip(), description.strip()) for name, _, description in parts]


def read_class_map(file: str, known: Collection[str] | None = None) -> list[str]:
    classes = [name for name, _ in class_lines(file, known)]
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{file} lists {some(repeated)} more than once")
    if not classes:
        raise UserError(f"{file} is empty. It needs one class name a line.")
    return classes


def with_classes(
    source: Source, classes: list[str], drop_others: bool = False, alike: Callable[[str], str] = loosely
) -> Source:
    """Renumber a source to `classes`, by name. Letter case, outer spaces and the .0 of a whole number count only
    where they tell two classes apart. With several labels, `drop_others` drops labels and keeps their images."""
    spellings = Counter(map(alike, classes))
    number = {alike(name): i for i, name in enumerate(classes) if spellings[alike(name)] == 1}
    number |= {name: i for i, name in enumerate(classes)}
    new_number = np.array([number.get(name, number.get(alike(name), -1)) for name in source.classes], np.int64)
    present = np.flatnonzero(source.counts())
    unknown = [source.classes[old] for old in present if new_number[old] < 0]
    if unknown and (not drop_others or len(unknown) == len(present)):
        raise UserError(
            f"{source.location} has classes that the model does not: {some(unknown)}. The model's are {some(classes)}."
            f"{suggestion(unknown[0], classes)} Rename them, merge them with --amend, or pick classes with --class-map."
        )
    if source.multi_label:
        labels = label_matrix(len(source), len(classes))
        for old in present[new_number[present] >= 0]:
            labels[:, new_number[old]] |= source.labels[:, old]
        if unknown:
            log(f"{source.location}: class_map leaves out the labels {some(unknown)}")
        return replace(source, labels=labels, classes=classes)
    labels = new_number[source.labels]
    renumbered = replace(source, labels=labels, classes=classes)
    if unknown:
        log(f"{source.location}: class_map leaves out {(labels < 0).sum()} images of {some(unknown)}")
        return renumbered.subset(np.flatnonzero(labels >= 0))
    return renumbered
