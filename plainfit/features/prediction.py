"""predict.py's work with torch: a checkpoint's answers, features and heat maps, on any device and any ranks.

A model whose backbone stayed frozen answers from the features that train.py has kept.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from plainfit.data.cache import Pixels
from plainfit.data.cache_folder import cache_folder
from plainfit.data.image_set import Source, file_hash
from plainfit.errors import UserError, quoted
from plainfit.features import extraction
from plainfit.features.extraction import features_of, unchanged
from plainfit.features.scoring import evaluate
from plainfit.job import ranks, runtime
from plainfit.job.process import RANK, WORLD_SIZE, batched
from plainfit.models import explain, inference, loading, models, patch_maps
from plainfit.models.inference import Result, Settings
from plainfit.models.models import Classifier
from plainfit.options.options import Config, completed
from plainfit.scores import answers
from plainfit.scores.label_kinds import AnyScores

BATCHES_AT_A_TIME = 16  # from each rank


def start(args: Config, paths: Iterator[str]) -> tuple[Classifier, inference.Settings]:
    classifier, settings = loading.prepare(loading.for_inference(args), args, "predict")
    if args.unfamiliar and not classifier.familiar:
        raise UserError(
            "--unfamiliar needs the features of the model's training images, at the preprocessing that it was trained "
            f"with. To store them with it, run: python unfamiliar.py {quoted(args.weights)}"
        )
    if WORLD_SIZE > 1:  # the ranks take turns along one list
        ranks.refuse_differences({"images": ranks.digest_of_files(paths)})
    return classifier, settings


def own_batches(classifier: Classifier, paths: Iterator[str], settings: inference.Settings, args: Config) -> Iterator:
    entry = None if args.explain else entry_of(classifier, settings, args.cache_dir)
    needs_features = args.unfamiliar or args.embeddings or entry
    network, head = classifier.in_two_parts if needs_features else (classifier, None)
    if args.explain:  # a copy, since heat maps put hooks on the model while other threads run it
        explained_model = models.optimized(classifier, settings.device, share_weights=True)
    batches = batched(paths, settings.batch_size)
    if entry:
        results = run_with_known_features(network, batches, settings, entry)
    else:
        results = inference.run(network, batches, classifier.preprocess.evaluation_view, settings)
    for result in results:
        vectors = logits = result.logits
        if head and result.readable:
            logits = head(vectors)
        probabilities, extras = answers.calibrated(logits.numpy(), classifier), dict[str, list]()
        if args.unfamiliar:
            extras["unfamiliar"] = classifier.is_unfamiliar(vectors) if result.readable else []
        if args.embeddings:
            extras["features"] = list(vectors.numpy())
        if args.explain and classifier.good_class:
            extras |= patch_maps.column(explained_model, result.keys, result.errors, probabilities)
        elif args.explain:
            answered = answers.ranked_labels(probabilities, 1, answers.numbered_thresholds(classifier))[:, 0].tolist()
            extras["heat_map"] = explain.overlays(explained_model, result.pixels, answered) if result.pixels else []
        yield result.keys, result.errors, probabilities, extras


def batches_of(classifier: Classifier, paths: Iterator[str], settings: inference.Settings, args: Config) -> Iterator:
    """For each batch, in order and on every rank: (its paths, why some were unreadable, the probabilities of the
    others, further columns). The ranks take turns, a block of batches at a time."""
    block = BATCHES_AT_A_TIME * settings.batch_size
    own_paths = (path for number, path in enumerate(paths) if number // block % WORLD_SIZE == RANK)
    batches = own_batches(classifier, own_paths, settings, args)
    while WORLD_SIZE > 1 and any(blocks := ranks.gather(list(islice(batches, BATCHES_AT_A_TIME)))):
        yield from chain.from_iterable(blocks)
    yield from batches
    runtime.finish()


# Label images by the features that train.py has kept of them, for a model whose backbone stayed frozen.


def cache_options(classifier: Classifier, cache_dir: str | None) -> Config:
    return completed(Config(data=os.devnull, cache_dir=cache_dir or classifier.trained_with.get("cache_dir")))


def entry_of(classifier: Classifier, settings: Settings, cache_dir: str | None = None) -> Path | None:
    """The cache's file for this model, if there is one that gives the answers that these settings ask for."""
    run, cfg = classifier.trained_with, cache_options(classifier, cache_dir)
    is_frozen = run.get("freeze_backbone") or run.get("model") == "auto"  # a zero-shot model is
    if not is_frozen or settings.flip or settings.dtype or not os.path.isdir(cache_folder(cfg.cache_dir)):
        return None
    with suppress(UserError):  # it has no features
        entry = extraction.entry_for(classifier.in_two_parts[0], None, unchanged.__name__, cfg)
        return entry if entry and entry.exists() else None
    return None


def run_with_known_features(
    backbone: Classifier, batches: Iterable[list[str]], settings: Settings, entry: Path
) -> Iterator[Result]:
    """As `inference.run` on paths, but the results have no pixels."""
    waiting: deque[tuple[list[str], dict[str, np.ndarray]]] = deque()

    def unknown_paths() -> Iterator[list[str]]:
        for paths in batches:
            contents = {path: file_hash(path) or 0 for path in paths}
            vectors = extraction.stored_features(entry, list(contents.values()))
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
