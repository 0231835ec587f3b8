"""Read a folder, a table, tar shards or a torchvision set into an `ImageTable`, less what --exclude names."""

import fnmatch
import json
import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from torchvision import datasets

from plainfit.data import checks, image_table, remote, shards, shared_work
from plainfit.data.cache_folder import download_lock
from plainfit.data.image_table import NONE, TRAIN, USED, ImageTable
from plainfit.data.parquet import Columns, subject_in_name
from plainfit.downloads import conversion_advice
from plainfit.errors import UserError, abbreviate, quoted, suggestion
from plainfit.files import RECORD, lie_as_sorted
from plainfit.imaging import folders
from plainfit.imaging.folders import STORED_IMAGE, is_table, label_in_name
from plainfit.imaging.images import is_image
from plainfit.job import ranks
from plainfit.job.process import in_threads
from plainfit.logs import log, progress_bar
from plainfit.names import JOINER, LEAVE_OUT, NAMED_GROUP, SET_APART, composed, folded, subject_name
from plainfit.options.options import Config, named_group_column
from plainfit.privacy import public_name
from plainfit.tables import label_tables, table_cells
from plainfit.tables.table_paths import find_images

Excluded = Callable[[str], bool] | None
LAYOUT = "Expected one folder of images for each class (DIR/cat/1.jpg, DIR/dog/2.jpg), or train/ and val/ with those."
OTHER_LABELS = "For labels in file names, give --label-pattern, such as '^([a-z]+)' for cat.1.jpg. Or name a table."
TORCHVISION_SETS = {
    "torch/cifar10": datasets.CIFAR10,
    "torch/cifar100": datasets.CIFAR100,
    "torch/fashion_mnist": datasets.FashionMNIST,
    "torch/kmnist": datasets.KMNIST,
    "torch/mnist": datasets.MNIST,
}


class NoLabels(UserError):
    """The hub withholds those of many test sets."""


def open_images(location: str, cfg: Config, exclusion: "Exclusion", training: bool) -> ImageTable:
    """A row's split is empty, unless a table has a column for that, or the image is not used."""
    below = folders.path_below([cfg.data, cfg.image_dir, location])
    excluded = (lambda path: exclusion.leaves_out(path, below(path))) if cfg.exclude else None
    if is_torchvision(location):
        found = filtered(from_torchvision(location, cfg, training), cfg, excluded)
    elif shards.is_shards(location):
        found = filtered(from_shards(location, cfg), cfg, excluded)
    elif table := location if is_table(location) else own_table(location, cfg):
        try:
            found = from_table(table, cfg, excluded, training)
        except UserError as error:
            raise UserError(conversion_advice(table) or str(error)) from None
        found = found if table == location else with_unlisted(found, location, table, excluded)
    elif os.path.isdir(location):
        found = from_folder(location, cfg, excluded, training)
    else:
        problem = "is not a folder, a CSV file or shards" if os.path.exists(location) else "does not exist"
        raise UserError(conversion_advice(location) or f"{location} {problem}. {LAYOUT}")

    used = np.flatnonzero(found.split != NONE)
    if not len(used) and not training and len(found) and found.store[0] is not None:
        raise NoLabels(f"{location} holds no labelled images")
    if not len(used):
        advice = "Check --exclude." if exclusion.left_out else how_to_label(location)
        raise UserError(f"{location} holds no labelled images. {advice}")
    if found.store[used[0]] is None and not (found.size | found.version)[used].any():
        raise UserError(f"none of the images of {location} is there, such as {os.path.abspath(found.path[used[0]])}")
    if cfg.group_pattern:
        subjects = [
            subject_in(composed(below(path)), cfg.group_pattern, must_be_there=training) for path in found.path[used]
        ]
        found = found.changed(used, subject=subjects)
    if training and named_group_column(cfg) and not any(found.subject):  # the other parts need not name any
        raise UserError(f"--group-column needs a table, and {location} is none. Use --group-pattern for paths.")
    return replace(found, multi_label=cfg.multi_label, locations=found.locations or {TRAIN: location})


def is_torchvision(location: str) -> bool:
    return location.startswith("torch/") and not os.path.exists(location)


def from_pairs(labelled_paths: Iterable[tuple[str, str]]) -> ImageTable:
    pairs = list(labelled_paths)
    return ImageTable.of((path for path, _ in pairs), ((str(label),) for _, label in pairs))


def how_to_label(location: str) -> str:
    from_names = (
        "For images without labels, list the classes in classes.txt, one a line, and run: "
        f"python train.py --data {quoted(location)} --class-map classes.txt --model auto"
    )
    return " ".join(filter(None, [conversion_advice(location), LAYOUT, OTHER_LABELS, from_names]))


def subject_in(path: str, pattern: str, must_be_there: bool = False) -> str:
    found = re.search(pattern, path)
    if must_be_there and not (found and found[1]):
        raise UserError(f"--group-pattern '{pattern}' finds no group in {path}. Mend it, or --exclude such files.")
    return subject_name(NAMED_GROUP, found[1]) if found and found[1] else ""


def filtered(found: ImageTable, cfg: Config, excluded: Excluded) -> ImageTable:
    """For images that are not files, whose names are known only once they are listed."""
    if cfg.label_pattern:
        raise UserError(f"--label-pattern is for files, and {found.location(TRAIN)} carries its own labels. Drop it.")
    return found.take(np.flatnonzero([not excluded(path) for path in found.path])) if excluded else found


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
    return label_tables.table_of_folder(folder, tables, has_classes, cfg)


def with_unlisted(found: ImageTable, folder: str, table: str, excluded: Excluded) -> ImageTable:
    listed = set(map(os.path.abspath, found.path))
    paths = (os.path.normpath(path) for path in folders.walk(folder, Counter()))
    unlisted = [path for path in paths if os.path.abspath(path) not in listed and not (excluded and excluded(path))]
    if unlisted:
        log(f"{folder}: left out {len(unlisted)} images that {table} does not list: {abbreviate(unlisted, 3)}")
    return found.followed_by(ImageTable.of_unused(dict.fromkeys(unlisted, f"not listed in {os.path.basename(table)}")))


def from_folder(root: str, cfg: Config, excluded: Excluded, training: bool) -> ImageTable:
    passed_over: Counter[str] = Counter()
    if cfg.label_pattern:
        pairs, unused = [(path, "") for path in folders.walk(root, passed_over)], dict[str, str]()
    else:
        pairs, unused = class_folder_images(root, (*SET_APART, LEAVE_OUT))
    kept = ((path, label) for path, label in pairs if not (excluded and excluded(path)))
    found = from_pairs((path, label or label_in_name(composed(path), cfg.label_pattern)) for path, label in kept)
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    checks.check(root, found, cfg, training)
    if len(found) and os.path.exists(os.path.join(os.path.dirname(found.path[0]), RECORD)):
        found.is_guess[:] = lie_as_sorted([*map(Path, found.path)])
    return found.followed_by(ImageTable.of_unused(unused))


def from_table(file: str, cfg: Config, excluded: Excluded, training: bool) -> ImageTable:
    if image_table.is_image_table(file):
        return from_image_table(file, cfg, excluded)
    rows, unused = label_tables.rows_of(label_tables.open_table(file, cfg), cfg, excluded, training)
    if 0 < (guesses := sum(row.is_guess for row in rows)) < len(rows):
        log(f"Note: {guesses} of these {len(rows)} labels are unchecked guesses. On those, a score measures agreement.")
    return from_rows(rows, file, cfg).followed_by(ImageTable.of_unused(unused))


def from_rows(rows: list[label_tables.Row], file: str, cfg: Config) -> ImageTable:
    found = ImageTable.of(
        (row.path for row in rows),
        (row.label if cfg.multi_label else (row.label,) for row in rows),
        [row.stamp or (0, 0) for row in rows],
        split=[row.split or "" for row in rows],
        subject=[row.subject or "" for row in rows],
        is_guess=[row.is_guess for row in rows],
    )
    found = with_stores(found, np.flatnonzero([row.stamp is None for row in rows]), file, cfg)
    return found.changed(found.split == NONE, note="its split is none")


def from_image_table(file: str, cfg: Config, excluded: Excluded) -> ImageTable:
    table = image_table.read_file(file, cfg.multi_label)
    if not (cfg.multi_label or cfg.class_map) and (lists := [name for name in table.classes if JOINER in name]):
        raise UserError(
            f"{file}: '{lists[0]}' is several labels. Add --multi-label true, or list it in a --class-map file."
        )
    table = with_images(table, table.rows(*USED), file, cfg)
    return table.take(np.flatnonzero([not excluded(path) for path in table.path])) if excluded else table


def with_images(table: ImageTable, rows: np.ndarray, file: str, cfg: Config) -> ImageTable:
    """Finds what these rows of an images.csv name: files, which may have moved, or the samples of a store."""
    is_stored = np.array(
        [bool(STORED_IMAGE.match(path)) and not os.path.exists(path) for path in table.path[rows]], bool
    )
    files = rows[~is_stored]
    paths, stamps, _ = find_images(file, [path.replace(os.sep, "/") for path in table.path[files]], cfg.image_dir)
    size, version = np.array(stamps, np.int64).reshape(-1, 2).T
    return with_stores(table.moved(files, paths).changed(files, size=size, version=version), rows[is_stored], file, cfg)


def with_stores(listed: ImageTable, rows: np.ndarray, file: str, cfg: Config) -> ImageTable:
    """For a table whose `rows` name the samples of shards, or of a torchvision set."""
    if not len(rows):
        return listed
    places = [found for path in listed.path[rows] if (found := STORED_IMAGE.match(path))]
    if places[0][1]:
        halves = [from_torchvision(places[0][1], cfg, half == "train") for half in sorted({at[2] for at in places})]
        whole, store = halves[0].followed_by(*halves[1:]), np.concatenate([half.store[0] for half in halves])
    else:
        urls = sorted({found[3] for found in places})
        if absent := [url for url in urls if not os.path.isfile(url)]:  # a table may not name a URL or a command
            raise UserError(f"{file} lists samples of {absent[0]}, which is not a file on this machine")
        whole = indexed_shards(file, urls, cfg)
        store = whole.store[0]
    row_of = {path: row for row, path in enumerate(whole.path)}
    if unknown := [path for path in listed.path[rows] if path not in row_of]:
        raise UserError(f"{file} lists samples that are not there: {abbreviate(unknown, 3)}")
    place = np.array([row_of[path] for path in listed.path[rows]])
    listed = listed.changed(rows, size=whole.size[place], version=whole.version[place], store=[store], place=place)
    return listed.take(np.argsort(listed.place, kind="stable"))  # shards are read in order


def class_folder_images(root: str, set_apart: Collection[str]) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """(path, class) pairs, and the other images with the reason for each."""
    passed_over: Counter[str] = Counter()
    pairs, unused, empty, loose = [], dict[str, str](), [], []
    entries = folders.visible(root)
    for entry in progress_bar(f"Listing {root}", len(entries), entries, delay=2):
        if entry.name.lower() in set_apart and folders.is_folder(entry):
            log(f"{root}: left out {entry.name}/, which is for images without a class")
            unused |= dict.fromkeys(folders.walk(entry.path, Counter(), strict=False), f"lies in {entry.name}/")
        elif folders.is_folder(entry):
            paths = list(folders.walk(entry.path, passed_over))
            pairs += [(path, entry.name) for path in paths]
            if not paths:
                empty.append(entry.name)
        elif os.path.isfile(entry) and is_image(entry.path):
            loose.append(entry.name)
            unused[entry.path] = "lies in no class folder"
        else:
            passed_over[folders.kind_of(entry)] += 1
    if passed_over:
        log(f"{root}: {folders.passed_over_note(passed_over)}")
    if loose:
        log(f"{root}: left out {len(loose)} images that are in no class folder: {abbreviate(loose)}")
    if empty:
        log(f"{root}: these folders hold no images, so they are not classes: {abbreviate(empty)}")
    return pairs, unused


def from_shards(location: str, cfg: Config, reader: shards.Reader | None = None) -> ImageTable:
    return indexed_shards(location, shards.expand(location), cfg, reader)


def indexed_shards(location: str, urls: list[str], cfg: Config, reader: shards.Reader | None = None) -> ImageTable:
    columns = Columns(cfg.path_column, cfg.label_column, cfg.group_column)
    key = ("shard index", (reader or shards.stream).__name__, columns)
    reader = reader or (partial(shards.stream, columns=columns) if any(columns) else None)
    versions = ranks.each_alone(lambda: list(in_threads(remote.version_of, urls, threads=16)))
    ranks.refuse_differences({"shards": len(urls)})
    own_keys = [(key, url, version) for url, version in zip(urls, versions, strict=True)]

    def index(number: int) -> bytes:
        """Without the shard's own name, which may differ between machines."""
        start = len(public_name(urls[number]))
        return json.dumps([(name[start:], *rest) for name, *rest in shards.index(urls[number], reader)]).encode()

    # Only the ranks that are sure to read the same files share this. The others' results are compared afterwards.
    is_common = all("://" in url and not url.startswith(("pipe:", "file:")) for url in urls)
    team_name = ranks.digest_of([own_keys, "" if is_common else (socket.gethostname(), os.getcwd())])
    indexed = shared_work.results(cfg, own_keys, index, "Indexing shards", team_name)
    names, labels, numbers = [], [], [np.zeros((0, 4), np.int64)]
    for shard, content in enumerate(indexed):
        samples, place = json.loads(content), public_name(urls[shard])
        names += [place + name for name, *_ in samples]
        labels += [label for _, label, *_ in samples]
        facts = [(shard, position, *stamp) for position, (_, _, *stamp) in enumerate(samples)]
        numbers.append(np.array(facts, np.int64).reshape(-1, 4))
    places, stamps = np.hsplit(np.concatenate(numbers), 2)
    table = from_store(public_name(location), names, labels, stamps, shards.Shards(urls, places, stamps[:, 0], reader))
    table = table.changed(slice(None), subject=list(map(subject_in_name, names)))
    unlabelled = np.flatnonzero([not label for label in labels])
    if len(unlabelled):
        log(f"{public_name(location)}: left out {len(unlabelled)} images that have no label")
    table = table.without(unlabelled, "no label").changed(unlabelled, label=())
    return replace(table, classes=[name for name in table.classes if name])


def from_torchvision(name: str, cfg: Config, training: bool) -> ImageTable:
    key = name.lower().replace("-", "_")
    if key not in TORCHVISION_SETS:
        raise UserError(
            f"unknown set '{name}'. These work: {abbreviate(TORCHVISION_SETS)}.{suggestion(key, TORCHVISION_SETS)}"
        )
    try:
        with download_lock(cfg):
            dataset = TORCHVISION_SETS[key](cfg.data_root, train=training, download=cfg.data_download)
    except (RuntimeError, OSError) as error:
        fix = f"The download failed: {error}" if cfg.data_download else "Add --data-download true."
        raise UserError(f"{name} is not in the folder '{cfg.data_root}' (--data-root). {fix}") from None
    images, location = np.asarray(dataset.data), f"{key}/{'train' if training else 'test'}"
    names, labels = [f"{location}/{row}" for row in range(len(images))], [dataset.classes[at] for at in dataset.targets]
    stamps = np.array([shards.content_stamp(image.tobytes()) for image in images], np.int64)
    return replace(from_store(location, names, labels, stamps, images), classes=list(dataset.classes))


def from_store(location: str, names: list[str], labels: list[str], stamps: np.ndarray, store: object) -> ImageTable:
    columns = {"store": [store], "place": np.arange(len(names))}
    return ImageTable.of(names, ((label,) for label in labels), stamps, **columns, locations={TRAIN: location})


# --exclude: the files to leave out, by pattern or by list.


class Exclusion:
    """Use it in a `with` block around all parts of a set. At its end it says what was left out."""

    def __init__(self, entries: list[str], spelt: Callable[[str], str] = folded) -> None:
        self.entries, self.spelt = list(entries), spelt
        self.listed: dict[str, str] = {}  # a real path, or the end of a path, to the entry that gives it
        self.patterns: list[tuple[str, re.Pattern, bool]] = []  # entry, expression, whether it is for whole paths
        self.left_out: set[str] = set()
        self.used: set[str] = set()
        self.real_folder = cache(os.path.realpath)
        self.names_in = cache(lambda folder: set(os.listdir(folder)))
        for entry in self.entries:
            if os.path.isfile(entry) and is_image(entry):  # as the shell expands a pattern without quotes
                self.listed[self.real(entry)] = entry
            elif os.path.isfile(entry):
                self.add_list(entry)
            elif is_table(entry) and not re.search(r"[*?]", entry):
                raise UserError(f"--exclude: the list {entry} does not exist")
            else:
                self.add_pattern(entry)

    def real(self, path: str) -> str:
        folder, name = os.path.split(os.path.abspath(path))
        return os.path.join(self.real_folder(folder), name)

    def add_list(self, file: str) -> None:
        for path in label_tables.image_cells(table_cells.read_table(file)):
            places = [place for place in (os.path.join(os.path.dirname(file), path), path) if os.path.lexists(place)]
            if places:  # where names ignore letter case, it may be there under another spelling
                is_exact = os.path.basename(places[0]) in self.names_in(os.path.dirname(places[0]) or os.curdir)
                self.listed[self.real(places[0]) if is_exact else self.spelt(self.real(places[0]))] = file
            else:
                beside_list = os.path.join(os.path.dirname(file), path)
                forms = [self.real(path), self.real(beside_list), os.path.normpath(path).replace(os.sep, "/")]
                self.listed |= dict.fromkeys(map(self.spelt, forms), file)

    def add_pattern(self, entry: str) -> None:
        """It matches the end of a path, or of a folder on the way."""
        pattern = os.path.normpath(entry.replace("\\", "/")).replace(os.sep, "/")
        forms = [(f"*/{pattern}", False)]
        if pattern[0] not in "*?":  # it may also begin at the root, or in the current folder
            forms.append((os.path.abspath(pattern).replace(os.sep, "/"), True))
        for form, whole in forms:
            form = self.spelt(form)
            expression = f"{fnmatch.translate(form)}|{fnmatch.translate(form + '/*')}"
            self.patterns.append((entry, re.compile(expression, re.IGNORECASE), whole))

    def leaves_out(self, path: str, below_data: str) -> bool:
        whole_path, below_data = self.spelt(os.path.abspath(path).replace(os.sep, "/")), self.spelt(below_data)
        hits = [entry for entry, rule, whole in self.patterns if rule.match(whole_path if whole else "/" + below_data)]
        if self.listed:
            parts = below_data.split("/")
            names = [self.real(path), os.path.splitext(parts[-1])[0], *("/".join(parts[i:]) for i in range(len(parts)))]
            hits += [self.listed[name] for name in [*names, self.spelt(names[0])] if name in self.listed]
        if hits:
            self.used.update(hits)
            self.left_out.add(path)
        return bool(hits)

    def __enter__(self) -> "Exclusion":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.left_out and not error_type:
            log(f"--exclude left out {len(self.left_out)} images: {abbreviate(sorted(self.left_out), 3)}")
        if (unused := [entry for entry in self.entries if entry not in self.used]) and not error_type:
            log(f"Note: --exclude {abbreviate(map(repr, unused))} matches no image")
