"""Small tables and shards, whose images are only names. Tests that use these take `in_folder_with_images`."""

import io
import os
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from helpers import options
from plainfit.data import layouts
from plainfit.migration import old_runs

NAMES = ["blue", "green", "red"]
ROWS = [(i, NAMES[i % 3]) for i in range(6)]
EXPECTED = [(f"{i}.jpg", name) for i, name in ROWS]


def touch(*paths):
    for path in paths:
        write(path, os.fsencode(path).hex())


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def table(header, row, name="x.csv"):
    return write(name, *([header] if header else []), *(row(i, label) for i, label in ROWS))


class Parts(NamedTuple):
    train: object
    val: object
    test: object


def parts(data, flags="", version=None):
    """As the set comes, or as a run of an earlier format read it."""
    cfg = options(flags, data)
    stored = {"reading_rules": version}
    found = old_runs.read_set(cfg, stored, os.sep) if version else layouts.read_for_training(cfg)
    return Parts(*(found.source(rows) if len(rows := found.rows(split)) else None for split in Parts._fields))


def to_evaluate(data, cfg):
    found = layouts.read_for_evaluation(str(data), cfg)
    return found.source(found.rows("test"))


def labelled(source):
    classes = np.array(source.classes, object)
    labels = [tuple(classes[row]) if source.multi_label else classes[row] for row in source.labels]
    return [(os.path.basename(name), label) for name, label in zip(source.names, labels, strict=True)]


def shard(name, endings, key="{}", label="{}"):
    with tarfile.open(name, "w", format=tarfile.USTAR_FORMAT) as archive:
        for i in range(12):
            for ending in endings:
                content = (label.format(i % 2) if ending == "{}.cls" else f"{i} {ending}").encode()
                member = tarfile.TarInfo(ending.format(key.format(i)))
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return name
