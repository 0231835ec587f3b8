"""The one way to get a frozen backbone's features of a set: for a head, --model auto, the audit and --unfamiliar."""

from collections.abc import Callable

import numpy as np
import torch

from plainfit import devices, ranks
from plainfit.data.cache import Features, Pixels
from plainfit.data.image_set import Source
from plainfit.features import feature_cache, scoring
from plainfit.job import RANK, WORLD_SIZE
from plainfit.models.backbones import traits_of
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier, optimized
from plainfit.options import Config

Change = Callable[[np.ndarray], np.ndarray]  # of an image's pixels, such as a flip
MOST_EXACT = 1024  # values; the cache keeps longer vectors in half precision
TITLE = "Reading features"


def unchanged(pixels: np.ndarray) -> np.ndarray:
    return pixels


def features_of(
    backbone: Classifier, source: Source, settings: Settings, cfg: Config, change: Change = unchanged
) -> Features:
    """Only the images that the cache lacks are computed. `cfg` says where that is. Call this on every rank."""
    entry = feature_cache.entry_for(backbone, settings.dtype, change.__name__, cfg)
    contents = ranks.on_rank_0(lambda: source.content_hashes).tolist()
    known = ranks.on_rank_0(lambda: feature_cache.stored(entry, contents))
    missing = np.flatnonzero([content not in known for content in contents])
    pixels = Pixels(source.subset(missing), lambda encoded: change(backbone.preprocess.evaluation_view(encoded)))

    new: dict[int, np.ndarray] = {}
    for result in scoring.over_set(optimized(backbone, settings.device, share_weights=True), pixels, settings, TITLE):
        # Rounded at once, so that all runs see the same. Stored batch by batch, so that a stop loses little.
        vectors = result.logits.half() if result.logits.shape[1] > MOST_EXACT else result.logits
        of_batch = dict(zip((contents[row] for row in missing[result.readable]), vectors.numpy(), strict=True))
        feature_cache.store(entry, of_batch)
        new |= of_batch
    for of_rank in ranks.gather(new):
        known |= of_rank
    if RANK == 0 and WORLD_SIZE > 1:  # other machines have stored theirs in caches of their own
        feature_cache.store(entry, known)

    rows = np.flatnonzero([content in known for content in contents])
    in_order = np.array([known[contents[row]] for row in rows], np.float32)
    return Features.of_rows(rows, torch.from_numpy(in_order), len(source))


def training_features_dtype(cfg: Config, device: torch.device) -> torch.dtype | None:
    """Validation images are always read in float32."""
    return devices.amp_dtype(cfg.amp, device) if traits_of(cfg.model).mixed_precision_features else None
