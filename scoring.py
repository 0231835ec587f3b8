"""Score a model on a labelled set: for validation, the test set and evaluate.py."""

import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import torch

import checkpoint
import features
import inference
import label_kinds
import runtime
from cache import Pixels
from config import Config
from files import write_output
from label_kinds import AnyScores
from models import Classifier
from runtime import log, on_rank_0
from sources import Source
from splits import Splits, fingerprint


def evaluate(
    classifier: Classifier,
    pixels: Pixels,
    settings: inference.Settings,
    temperatures: Sequence[float] | None = None,
    signals: Sequence[int] = (),
    leaks: Sequence[int] = (),
    watched: int | None = None,
) -> AnyScores:
    """Every rank scores its share and gets the whole result. Given `temperatures`, the best of them is fitted.
    If `signals` fills meanwhile, all ranks raise InterruptedError. `leaks` are rows that have a copy in training."""
    source, tally = pixels.source, label_kinds.new_tally(classifier, temperatures, watched)
    if isinstance(pixels, features.Featured):
        results = pixels.results(classifier, settings.batch_size)
    else:
        results = inference.over_set(classifier, pixels, settings, "Evaluating")
    for result in takewhile(lambda _: not signals, results):
        tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
        if rows := result.readable:
            tally.add(rows, source.labels[rows], result.logits, result.pixels)
    results.close()
    if runtime.on_any_rank(bool(signals))[0]:
        raise InterruptedError
    return label_kinds.combine(runtime.gather(tally), source, classifier.classes, leaks)


def score_saved(best: dict, cfg: Config, source: Source, leaks: Sequence[int], device: torch.device) -> AnyScores:
    classifier = inference.optimized(checkpoint.restore(best, cfg.output_dir), device)
    settings = inference.default_settings(classifier, device, cfg.validation_batch_size)
    return evaluate(classifier, Pixels(source, classifier.preprocess.evaluation_view), settings, leaks=leaks)


def score_test_set(cfg: Config, splits: Splits, device: torch.device) -> None:
    """Once for each best model, and never for choosing it."""
    assert splits.test is not None
    best = on_rank_0(lambda: checkpoint.read(cfg.output_dir))
    path, about = Path(cfg.output_dir, "test.json"), {"epoch": best["epoch"], "data": fingerprint(splits.test)}
    result = on_rank_0(lambda: earlier_result(path))
    if not about.items() <= result.items():
        result = about | score_saved(best, cfg, splits.test, splits.test_leaks, device).as_json()
        result["leaks"] = [splits.test.names[row] for row in splits.test_leaks]
        on_rank_0(lambda: write_output(path, json.dumps(result).encode(), own_start=rb'\{"epoch": \d+, "data": '))
    metric = label_kinds.main_metric(result)
    score = label_kinds.in_words({metric: result[metric]})
    log(f"Test set  {score} of {result['count']} images, {len(result['skipped'])} skipped: {path}")
    log_without_leaks("test", result.get("without_leaks"))


def earlier_result(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def log_without_leaks(split: str, clean: dict | None) -> None:
    if clean and clean["count"]:
        log(f"On the {clean['count']} {split} images that have no copy in training: {label_kinds.in_words(clean)}")
    elif clean:
        log(f"Warning: every {split} image has a copy in training, so this score says nothing about new images")
