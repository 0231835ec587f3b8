"""The one way to a frozen backbone's features of a set, and the file that keeps them by each image's content."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from plainfit.data.cache import Features, Pixels, decoding_code
from plainfit.data.cache_folder import entry_path
from plainfit.data.image_set import Source
from plainfit.features import scoring
from plainfit.job import devices, ranks
from plainfit.job.process import RANK, WORLD_SIZE
from plainfit.models import own_models
from plainfit.models.backbones import traits_of
from plainfit.models.inference import Settings, device_of
from plainfit.models.models import Classifier, optimized
from plainfit.options.options import Config

Change = Callable[[np.ndarray], np.ndarray]  # of an image's pixels, such as a flip
MOST_EXACT = 1024  # values; the cache keeps longer vectors in half precision


def unchanged(pixels: np.ndarray) -> np.ndarray:
    return pixels


def features_of(
    backbone: Classifier, source: Source, settings: Settings, cfg: Config, change: Change = unchanged
) -> Features:
    """Only the images that the cache lacks are computed. `cfg` says where that is. Call this on every rank."""
    entry = entry_for(backbone, settings.dtype, change.__name__, cfg)
    contents = ranks.on_rank_0(lambda: source.content_hashes).tolist()
    known = ranks.on_rank_0(lambda: stored_features(entry, contents))
    missing = np.flatnonzero([content not in known for content in contents])
    pixels = Pixels(source.subset(missing), lambda encoded: change(backbone.preprocess.evaluation_view(encoded)))

    new: dict[int, np.ndarray] = {}
    for result in scoring.over_set(
        optimized(backbone, settings.device, share_weights=True), pixels, settings, settings.purpose
    ):
        # Rounded at once, so that all runs see the same. Stored batch by batch, so that a stop loses little.
        vectors = result.logits.half() if result.logits.shape[1] > MOST_EXACT else result.logits
        of_batch = dict(zip((contents[row] for row in missing[result.readable]), vectors.numpy(), strict=True))
        store_features(entry, of_batch)
        new |= of_batch
    for of_rank in ranks.gather(new):
        known |= of_rank
    if RANK == 0 and WORLD_SIZE > 1:  # other machines have stored theirs in caches of their own
        store_features(entry, known)

    rows = np.flatnonzero([content in known for content in contents])
    in_order = np.array([known[contents[row]] for row in rows], np.float32)
    return Features.of_rows(rows, torch.from_numpy(in_order), len(source))


def training_features_dtype(cfg: Config, device: torch.device) -> torch.dtype | None:
    """Validation images are always read in float32."""
    return devices.amp_dtype(cfg.amp, device) if traits_of(cfg.model).mixed_precision_features else None


# The file that keeps a frozen backbone's features, by each image's content.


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
    for file in sorted(own_models.IMPORTED.values()) if own_models.file_of(backbone.name) else []:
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


def stored_features(file: Path | None, contents: list[int]) -> dict[int, np.ndarray]:
    found = {}
    if file:
        with suppress(sqlite3.Error, OSError), opened(file) as database:
            for content in contents:
                for vector, crc in database.execute("SELECT vector, crc FROM vectors WHERE content = ?", [content]):
                    if isinstance(vector, bytes) and zlib.crc32(vector) == crc:
                        found[content] = np.frombuffer(vector[1:], chr(vector[0]))
    return found


def store_features(file: Path | None, vectors: dict[int, np.ndarray]) -> None:
    if file:
        with suppress(sqlite3.Error, OSError), opened(file) as database:
            blobs = (vector.dtype.char.encode() + vector.tobytes() for vector in vectors.values())
            rows = ((content, blob, zlib.crc32(blob)) for content, blob in zip(vectors, blobs, strict=True))
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
