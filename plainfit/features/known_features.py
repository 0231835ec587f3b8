"""Label images by the features that train.py has kept of them, for a model whose backbone stayed frozen."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from plainfit import ranks
from plainfit.data.cache import Pixels
from plainfit.data.cache_folder import cache_folder
from plainfit.data.image_set import Source, file_hash
from plainfit.errors import UserError
from plainfit.features import feature_cache
from plainfit.features.reader import features_of, unchanged
from plainfit.features.scoring import evaluate
from plainfit.models import inference
from plainfit.models.inference import Result, Settings
from plainfit.models.models import Classifier
from plainfit.options import Config, completed
from plainfit.scores.label_kinds import AnyScores


def cache_options(classifier: Classifier, cache_dir: str | None) -> Config:
    return completed(Config(data=os.devnull, cache_dir=cache_dir or classifier.trained_with.get("cache_dir")))


def entry_of(classifier: Classifier, settings: Settings, cache_dir: str | None = None) -> Path | None:
    """The cache's file for this model, if there is one that gives the answers that these settings ask for."""
    run, cfg = classifier.trained_with, cache_options(classifier, cache_dir)
    is_frozen = run.get("freeze_backbone") or run.get("model") == "auto"  # a zero-shot model is
    if not is_frozen or settings.flip or settings.dtype or not os.path.isdir(cache_folder(cfg.cache_dir)):
        return None
    with suppress(UserError):  # it has no features
        entry = feature_cache.entry_for(classifier.in_two_parts[0], None, unchanged.__name__, cfg)
        return entry if entry and entry.exists() else None
    return None


def run(backbone: Classifier, batches: Iterable[list[str]], settings: Settings, entry: Path) -> Iterator[Result]:
    """As `inference.run` on paths, but the results have no pixels."""
    waiting: deque[tuple[list[str], dict[str, np.ndarray]]] = deque()

    def unknown_paths() -> Iterator[list[str]]:
        for paths in batches:
            contents = {path: file_hash(path) or 0 for path in paths}
            vectors = feature_cache.stored(entry, list(contents.values()))
            waiting.append((paths, {path: vectors[contents[path]] for path in paths if contents[path] in vectors}))
            yield [path for path in paths if contents[path] not in vectors]

    for result in inference.run(backbone, unknown_paths(), backbone.preprocess.evaluation_view, settings):
        paths, vectors = waiting.popleft()
        vectors |= dict(zip(result.readable, result.logits.numpy(), strict=True))
        rows = [vectors[path] for path in paths if path in vectors]
        yield Result(paths, result.errors, [], torch.from_numpy(np.array(rows, np.float32)) if rows else result.logits)


def evaluate_set(
    classifier: Classifier, source: Source, settings: Settings, watched: int | None = None, cache_dir: str | None = None
) -> AnyScores:
    """Score a finished model. Call this on every rank."""
    pixels, entry = Pixels(source, classifier.preprocess.evaluation_view), entry_of(classifier, settings, cache_dir)
    if ranks.on_any_rank(entry is not None)[0] and not pixels.is_streamed:
        pixels.features = features_of(
            classifier.in_two_parts[0], source, settings, cache_options(classifier, cache_dir)
        )
    return evaluate(classifier, pixels, settings, watched=watched)
