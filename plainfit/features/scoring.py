"""Run a model over a whole set, for its scores or its outputs. The ranks share the work, and each gets the result."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import takewhile

import numpy as np
import torch

from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source
from plainfit.job import ranks
from plainfit.job.process import WORLD_SIZE
from plainfit.logs import progress_bar
from plainfit.models import inference
from plainfit.models.inference import Result, Settings
from plainfit.models.models import Classifier, head_on_cpu, optimized
from plainfit.scores import label_kinds
from plainfit.scores.exclusions import Standing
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
    head, is_readable = head_on_cpu(classifier.model, classifier.kept_outputs), pixels.features.is_readable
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
    If `signals` fills meanwhile, all ranks raise InterruptedError.

    Only the images that are new to the model count. If none is, all do, and the result says so."""
    source = pixels.source
    standing = np.full(len(source), Standing.NEW) if source.standing is None else source.standing
    counts = {"headline": standing < Standing.LEAK}
    if (standing >= Standing.LEAK).any():
        counts["as_given"] = np.ones(len(source), bool)
    if (standing == Standing.LOOKALIKE).any():
        counts["without_lookalikes"] = standing == Standing.NEW
    fitted_rows = [] if temperatures else ranks.on_rank_0(lambda: classifier.trained_on.calibration_rows_in(source))
    tallies = {name: label_kinds.new_tally(classifier, temperatures, watched, fitted_rows) for name in counts}
    images = dict.fromkeys(counts, 0)

    results = over_set(classifier, pixels, settings, "Evaluating")
    for result in takewhile(lambda _: not signals, results):
        readable = result.readable
        for name, tally in tallies.items():
            tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
            if kept := np.flatnonzero(counts[name][readable]).tolist():
                rows, pictures = [readable[at] for at in kept], [result.pixels[at] for at in kept]
                tally.add(rows, source.labels[rows], result.logits[kept], pictures)
                images[name] += len(rows)
    results.close()
    is_signalled, *has_images = ranks.on_any_rank(bool(signals), *map(bool, images.values()))
    if is_signalled:
        raise InterruptedError
    found = {
        name: label_kinds.combine(ranks.gather(tally), source, classifier.classes)
        for (name, tally), is_scored in zip(tallies.items(), has_images, strict=True)
        if is_scored or not any(has_images)  # `combine` then names the unreadable images
    }
    return with_novelty(found, source, standing)


def with_novelty(found: dict[str, AnyScores], source: Source, standing: np.ndarray) -> AnyScores:
    scores = found.get("headline") or found["as_given"]
    exclusions, metric = scores.exclusions, label_kinds.main_metric(scores.headline())
    exclusions.is_training_score = "headline" not in found
    exclusions.trained_on = int((standing == Standing.TRAINED_ON).sum()) if source.knows_leaks else None
    exclusions.left_out = frozenset(source.names[row] for row in np.flatnonzero(standing >= Standing.LEAK).tolist())
    if (standing == Standing.LOOKALIKE).any():
        exclusions.other_figures["without_lookalikes"] = {"count": 0, metric: None}
    for name, other in found.items():
        exclusions.other_figures[name] = {"count": other.count, metric: getattr(other, metric)}
        if other.count == scores.count:
            del exclusions.other_figures[name]
    return scores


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
