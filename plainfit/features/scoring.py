"""Run a model over a whole set, for its scores or its outputs. The ranks share the work, and each gets the result."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import takewhile

import numpy as np
import torch

from plainfit import ranks
from plainfit.data.cache import Pixels
from plainfit.job import WORLD_SIZE
from plainfit.logs import progress_bar
from plainfit.models import inference
from plainfit.models.heads import head_on_cpu
from plainfit.models.inference import Result, Settings
from plainfit.models.models import Classifier, optimized
from plainfit.scores import label_kinds
from plainfit.scores.label_kinds import AnyScores


def over_set(classifier: Classifier, pixels: Pixels, settings: Settings, title: str) -> Generator[Result, None, None]:
    """This rank's share of a set, with a progress bar. The keys are rows."""
    source, batches = pixels.source, inference.own_batches(len(pixels.source), settings.batch_size)
    if pixels.features is not None:
        results = from_stored_features(classifier, pixels, batches)
    elif pixels.is_streamed:
        results = inference.run(classifier, batches, pixels.view, settings, fetch=source.read)
    else:
        results = inference.run(classifier, batches, pixels.__getitem__, settings)
    with progress_bar(title, len(source) // WORLD_SIZE, unit="img") as bar, closing(results):
        for result in results:
            bar.update(len(result.keys))
            yield result


@torch.no_grad()
def from_stored_features(
    classifier: Classifier, pixels: Pixels, batches: Iterable[list[int]]
) -> Generator[Result, None, None]:
    assert pixels.features is not None
    head, is_readable = head_on_cpu(classifier.model), pixels.features.is_readable
    for batch in batches:
        rows = [row for row in batch if is_readable[row]]
        errors = {row: pixels.why_unreadable(row) for row in batch if not is_readable[row]}
        logits = head(pixels.features[rows]) if rows else torch.empty(0, 0)
        yield Result(batch, errors, [pixels[row] for row in rows], inference.checked(logits))


def evaluate(
    classifier: Classifier,
    pixels: Pixels,
    settings: Settings,
    temperatures: Sequence[float] | None = None,
    signals: Sequence[int] = (),
    watched: int | None = None,
) -> AnyScores:
    """Every rank scores its share and gets the whole result. Given `temperatures`, the best of them is fitted.
    If `signals` fills meanwhile, all ranks raise InterruptedError."""
    source, tally = pixels.source, label_kinds.new_tally(classifier, pixels.source, temperatures, watched)
    results = over_set(classifier, pixels, settings, "Evaluating")
    for result in takewhile(lambda _: not signals, results):
        tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
        if rows := result.readable:
            tally.add(rows, source.labels[rows], result.logits, result.pixels)
    results.close()
    if ranks.on_any_rank(bool(signals))[0]:
        raise InterruptedError
    return label_kinds.combine(ranks.gather(tally), source, classifier.classes)


def outputs_of(
    classifier: Classifier, pixels: Pixels, settings: Settings, title: str
) -> tuple[np.ndarray, torch.Tensor]:
    """The readable rows and the model's outputs for them, on the CPU."""
    results = over_set(optimized(classifier, settings.device, share_weights=True), pixels, settings, title)
    own_batches = [(result.readable, result.logits) for result in results if result.readable]
    batches = [batch for of_rank in ranks.gather(own_batches) for batch in of_rank]
    if not batches:
        return np.empty(0, np.int64), torch.empty(0, 0)
    rows, outputs = zip(*batches, strict=True)
    return np.concatenate(rows), torch.cat(outputs)
