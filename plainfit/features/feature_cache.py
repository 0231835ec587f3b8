"""The file that keeps a frozen backbone's features, by each image's content."""

import hashlib
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from plainfit.data.cache import decoding_code
from plainfit.data.cache_folder import entry_path
from plainfit.models import extra_import
from plainfit.models.inference import device_of
from plainfit.models.models import Classifier, optimized
from plainfit.options import Config


def entry_for(backbone: Classifier, dtype: torch.dtype | None, change: str, cfg: Config) -> Path | None:
    """None if there is no usable cache. Then nothing is stored, and everything is computed."""
    if not cfg.cache:
        return None
    with suppress(OSError):
        return entry_path(
            cfg, (model_digest(backbone), backbone.preprocess, dtype, change, decoding_code()), ".features"
        )
    return None


def model_digest(backbone: Classifier) -> str:
    """As it runs, so that it is the same before and after its BatchNorm has been folded. Its arguments and its code
    count too, since the same layers and weights can be pooled in another way."""
    model = optimized(backbone, device_of(backbone.model), share_weights=True).model
    arguments = sorted((key, repr(value)) for key, value in backbone.kwargs.items() if "drop" not in key)
    digest = hashlib.sha1(ascii([repr(model), backbone.name, arguments]).encode())
    for file in sorted(extra_import.IMPORTED.values()) if extra_import.file_of(backbone.name) else []:
        digest.update(Path(file).read_bytes())
    for tensor in [*model.parameters(), *model.buffers()]:
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def opened(file: Path) -> Iterator[sqlite3.Connection]:
    """One that is locked or cannot be written is passed over. A damaged one is deleted, and so built again."""
    file.touch(0o600)  # for its owner alone
    try:
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # what a power cut damages is found, and computed again
            database.execute("CREATE TABLE IF NOT EXISTS vectors (content INTEGER PRIMARY KEY, vector BLOB, crc INT)")
            yield database
    except sqlite3.DatabaseError as error:
        if not isinstance(error, sqlite3.OperationalError):
            file.unlink(missing_ok=True)
        raise


def stored(file: Path | None, contents: list[int]) -> dict[int, np.ndarray]:
    found = {}
    if file:
        with suppress(sqlite3.Error, OSError), opened(file) as database:
            for content in contents:
                for vector, crc in database.execute("SELECT vector, crc FROM vectors WHERE content = ?", [content]):
                    if isinstance(vector, bytes) and zlib.crc32(vector) == crc:
                        found[content] = np.frombuffer(vector[1:], chr(vector[0]))
    return found


def store(file: Path | None, vectors: dict[int, np.ndarray]) -> None:
    if file:
        with suppress(sqlite3.Error, OSError), opened(file) as database:
            blobs = (vector.dtype.char.encode() + vector.tobytes() for vector in vectors.values())
            rows = ((content, blob, zlib.crc32(blob)) for content, blob in zip(vectors, blobs, strict=True))
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
