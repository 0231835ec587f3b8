"""Frozen features, kept by each image's content, so that the audit and --model auto compute only what is new."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

import files
import runtime
import scoring
from cache import Pixels, decoding_code
from config import Config
from inference import Settings
from models import Classifier
from sources import Source

Change = Callable[[np.ndarray], np.ndarray]  # of an image's pixels, such as a flip
MOST_EXACT = 1024  # values; longer vectors are kept in half precision


def unchanged(pixels: np.ndarray) -> np.ndarray:
    return pixels


def features_of(
    backbone: Classifier, source: Source, settings: Settings, cfg: Config, change: Change = unchanged
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and their features. Call this on every rank. `cfg` says where the cache is, if anywhere."""
    key = (weights_digest(backbone), backbone.preprocess, settings.dtype, change.__name__, decoding_code())
    contents = runtime.on_rank_0(lambda: source.content_hashes).tolist()
    file = None
    with suppress(OSError):  # without a usable cache, everything is computed
        file = files.entry_path(cfg, key, ".features") if cfg.cache else None
    known = runtime.on_rank_0(lambda: stored(file, contents))

    missing = np.flatnonzero([content not in known for content in contents])
    pixels = Pixels(source.subset(missing), lambda encoded: change(backbone.preprocess.evaluation_view(encoded)))
    readable, vectors = scoring.features_of(backbone, pixels, settings)
    vectors = vectors.half() if vectors.shape[1] > MOST_EXACT else vectors  # at once, so that all runs see the same
    new = {contents[row]: vector for row, vector in zip(missing[readable], vectors.numpy(), strict=True)}
    runtime.on_rank_0(lambda: store(file, new))

    known |= new
    rows = np.flatnonzero([content in known for content in contents])
    return rows, torch.from_numpy(np.array([known[contents[row]] for row in rows], np.float32))


def with_features(backbone: Classifier, pixels: Pixels, settings: Settings, cfg: Config) -> Pixels:
    """As `scoring.with_features`."""
    return pixels.with_features(*features_of(backbone, pixels.source, settings, cfg))


def weights_digest(backbone: Classifier) -> str:
    digest = hashlib.sha1(repr(backbone.model).encode())
    for tensor in [*backbone.model.parameters(), *backbone.model.buffers()]:
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def opened(file: Path) -> Iterator[sqlite3.Connection]:
    """One that is locked or cannot be written is passed over. A damaged one is deleted, and so built again."""
    try:
        with closing(sqlite3.connect(file)) as database, database:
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
