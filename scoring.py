"""Run a model over a whole set, for its scores or its features. The ranks share the work, and each gets the result."""

import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoint
import inference
import label_kinds
import runtime
from cache import Pixels
from config import Config
from errors import loss_of_images
from files import write_output
from inference import Result, Settings
from label_kinds import AnyScores
from models import SIGLIP, Classifier, head_on_cpu, optimized
from runtime import log
from sources import Source
from splits import Splits, fingerprint


def over_set(classifier: Classifier, pixels: Pixels, settings: Settings, title: str) -> Generator[Result, None, None]:
    """This rank's share of a set, with a progress bar. The keys are rows."""
    source, batches = pixels.source, inference.own_batches(len(pixels.source), settings.batch_size)
    if pixels.features is not None:
        results = from_stored_features(classifier, pixels, batches)
    elif pixels.is_streamed:
        results = inference.run(classifier, batches, pixels.view, settings, fetch=source.read)
    else:
        results = inference.run(classifier, batches, pixels.__getitem__, settings)
    with runtime.progress_bar(title, len(source) // runtime.WORLD_SIZE, unit="img") as bar, closing(results):
        for result in results:
            bar.update(len(result.keys))
            yield result


@torch.no_grad()
def from_stored_features(
    classifier: Classifier, pixels: Pixels, batches: Iterable[list[int]]
) -> Generator[Result, None, None]:
    assert pixels.features is not None
    head = head_on_cpu(classifier.model)
    for batch in batches:
        rows = [row for row in batch if pixels.feature_rows[row] >= 0]
        errors = {row: pixels.why_unreadable(row) for row in batch if pixels.feature_rows[row] < 0}
        logits = head(pixels.features[pixels.feature_rows[rows]]) if rows else torch.empty(0, 0)
        yield Result(batch, errors, [pixels[row] for row in rows], inference.checked(logits))


def evaluate(
    classifier: Classifier,
    pixels: Pixels,
    settings: Settings,
    temperatures: Sequence[float] | None = None,
    signals: Sequence[int] = (),
    leaks: Sequence[int] = (),
    watched: int | None = None,
) -> AnyScores:
    """Every rank scores its share and gets the whole result. Given `temperatures`, the best of them is fitted.
    If `signals` fills meanwhile, all ranks raise InterruptedError. `leaks` are rows that have a copy in training."""
    source, tally = pixels.source, label_kinds.new_tally(classifier, temperatures, watched)
    results = over_set(classifier, pixels, settings, "Evaluating")
    for result in takewhile(lambda _: not signals, results):
        tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
        if rows := result.readable:
            tally.add(rows, source.labels[rows], result.logits, result.pixels)
    results.close()
    if runtime.on_any_rank(bool(signals))[0]:
        raise InterruptedError
    scores = label_kinds.combine(runtime.gather(tally), source, classifier.classes, leaks)
    count_trained_on(scores, classifier.trained_on.rows_in(source), classifier.trained_on.is_complete)
    return scores


def count_trained_on(scores: AnyScores, rows: Any, is_complete: bool) -> None:
    others = scores.without_trained_on = scores.without(rows)
    if is_complete:
        scores.trained_on = scores.count - others["count"] if others else 0


def features_of(
    backbone: Classifier, pixels: Pixels, settings: Settings, title: str = "Reading features"
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and their features, on the CPU. The ranks share the work, and each gets all of it."""
    extractor = optimized(backbone, settings.device, share_weights=True)
    results = over_set(extractor, pixels, settings, title)
    own_batches = [(result.readable, result.logits) for result in results if result.readable]
    batches = [batch for of_rank in runtime.gather(own_batches) for batch in of_rank]
    if not batches:
        return np.empty(0, np.int64), torch.empty(0, 0)
    rows, features = zip(*batches, strict=True)
    return np.concatenate(rows), torch.cat(features)


def with_features(backbone: Classifier, pixels: Pixels, settings: Settings) -> Pixels:
    return pixels.with_features(*features_of(backbone, pixels, settings))


def training_features_dtype(cfg: Config, device: torch.device) -> torch.dtype | None:
    """SigLIP's pass over the training images is most of its run. Validation images are always read in float32."""
    return runtime.amp_dtype(cfg.amp, device) if cfg.model == SIGLIP else None


def score_saved(best: dict, cfg: Config, source: Source, leaks: Sequence[int], device: torch.device) -> AnyScores:
    classifier = optimized(checkpoint.restore(best, cfg.output_dir), device)
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    return evaluate(classifier, Pixels(source, classifier.preprocess.evaluation_view), settings, leaks=leaks)


def score_test_set(cfg: Config, splits: Splits, device: torch.device) -> AnyScores | None:
    """Once for each best model, and never for choosing it. Returns None if that was done before."""
    assert splits.test is not None
    best = runtime.on_rank_0(lambda: checkpoint.read(cfg.output_dir))
    path, about = Path(cfg.output_dir, "test.json"), {"epoch": best["epoch"], "data": fingerprint(splits.test)}
    result, scores = runtime.on_rank_0(lambda: earlier_result(path)), None
    if not about.items() <= result.items():
        scores = score_saved(best, cfg, splits.test, splits.test_leaks, device)
        if warning := loss_of_images(scores.skipped, len(splits.test)):
            log(warning)
        result = about | scores.as_json()
        result["leaks"] = [splits.test.names[row] for row in splits.test_leaks]
        runtime.on_rank_0(lambda: write_output(path, json.dumps(result).encode()))
    metric = label_kinds.main_metric(result)
    score = label_kinds.in_words({metric: result[metric]})
    log(f"Test set  {score} of {result['count']} images, {len(result['skipped'])} skipped: {path}")
    log_honest_scores("test", result["count"], result.get("without_leaks"), result.get("without_trained_on"))
    return scores


def earlier_result(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def log_honest_scores(split: str, count: int, without_leaks: dict | None, without_trained_on: dict | None) -> None:
    if without_leaks and without_leaks["count"]:
        score = label_kinds.in_words(without_leaks)
        log(f"On the {without_leaks['count']} {split} images that have no copy in training: {score}")
    elif without_leaks:
        log(f"Warning: every {split} image has a copy in training, so this score says nothing about new images")
    if without_trained_on:
        log(f"Warning: {label_kinds.trained_on_in_words(f'{split} images', count, without_trained_on)}")
