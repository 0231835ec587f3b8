"""The one way to get a frozen backbone's features of a set: for a head, --model auto, the audit and --unfamiliar."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from plainfit import devices, ranks
from plainfit.data.cache import Features, Pixels
from plainfit.data.image_set import Source
from plainfit.features import feature_cache, scoring
from plainfit.models.backbones import traits_of
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.options import Config

Change = Callable[[np.ndarray], np.ndarray]  # of an image's pixels, such as a flip
MOST_EXACT = 1024  # values; the cache keeps longer vectors in half precision
TITLE = "Reading features"


def unchanged(pixels: np.ndarray) -> np.ndarray:
    return pixels


@dataclass
class FeatureReader:
    cached_as: Config | None = None  # with these options' cache, only the images that it lacks are computed
    whole: Source | None = None  # folds read parts of one set, which is then computed once
    of_whole: Features | None = None

    @classmethod
    def for_run(cls, cfg: Config) -> "FeatureReader":
        uses_cache = cfg.freeze_backbone and traits_of(cfg.model).caches_features
        return cls(cfg if uses_cache else None)

    def read(
        self,
        backbone: Classifier,
        source: Source,
        settings: Settings,
        change: Change = unchanged,
        decoded: Pixels | None = None,
    ) -> Features:
        """Call this on every rank. `decoded` may bring the source's evaluation views, which saves decoding them."""
        if self.whole is not None:
            return self.part_of_whole(backbone, source, settings)
        if self.cached_as is not None:
            return through_cache(backbone, source, settings, change, self.cached_as)
        pixels = decoded or changed_views(backbone, source, change)
        return Features.of_rows(*scoring.outputs_of(backbone, pixels, settings, TITLE), len(source))

    def part_of_whole(self, backbone: Classifier, part: Source, settings: Settings) -> Features:
        assert self.whole is not None
        if self.of_whole is None:
            in_float32 = replace(settings, dtype=None)  # since every image validates in some fold
            self.of_whole = FeatureReader(self.cached_as).read(backbone, self.whole, in_float32)
        row_of = {name: row for row, name in enumerate(self.whole.names)}
        return self.of_whole.subset([row_of[name] for name in part.names])


def changed_views(backbone: Classifier, source: Source, change: Change) -> Pixels:
    return Pixels(source, lambda encoded: change(backbone.preprocess.evaluation_view(encoded)))


def through_cache(backbone: Classifier, source: Source, settings: Settings, change: Change, cfg: Config) -> Features:
    entry = feature_cache.entry_for(backbone, settings.dtype, change.__name__, cfg)
    contents = ranks.on_rank_0(lambda: source.content_hashes).tolist()
    known = ranks.on_rank_0(lambda: feature_cache.stored(entry, contents))

    missing = np.flatnonzero([content not in known for content in contents])
    pixels = changed_views(backbone, source.subset(missing), change)
    readable, vectors = scoring.outputs_of(backbone, pixels, settings, TITLE)
    vectors = vectors.half() if vectors.shape[1] > MOST_EXACT else vectors  # at once, so that all runs see the same
    new = {contents[row]: vector for row, vector in zip(missing[readable], vectors.numpy(), strict=True)}
    ranks.on_rank_0(lambda: feature_cache.store(entry, new))

    known |= new
    rows = np.flatnonzero([content in known for content in contents])
    in_order = np.array([known[contents[row]] for row in rows], np.float32)
    return Features.of_rows(rows, torch.from_numpy(in_order), len(source))


def training_features_dtype(cfg: Config, device: torch.device) -> torch.dtype | None:
    """Validation images are always read in float32."""
    return devices.amp_dtype(cfg.amp, device) if traits_of(cfg.model).mixed_precision_features else None
