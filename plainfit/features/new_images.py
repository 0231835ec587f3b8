"""Score a finished model on those images of a set that are new to it."""

from collections.abc import Sequence

import numpy as np

from plainfit import ranks
from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source
from plainfit.features import known_features
from plainfit.features.reader import through_cache, unchanged
from plainfit.features.scoring import evaluate
from plainfit.imaging.images import is_readable
from plainfit.models.inference import Settings
from plainfit.models.models import Classifier
from plainfit.scores.label_kinds import AnyScores
from plainfit.scores.novelty import Novelty


def evaluate_new_images(
    classifier: Classifier,
    source: Source,
    settings: Settings,
    leaks: Sequence[int] = (),
    watched: int | None = None,
    cache_dir: str | None = None,
) -> AnyScores:
    """Without the images that the model has trained on, and the rows of `leaks`. Call this on every rank.

    If that leaves none, it scores all, and the result says that this is a training score."""
    seen = classifier.trained_on.rows_in(source)
    new = np.setdiff1d(np.arange(len(source)), np.union1d(seen, leaks))
    novelty = Novelty(len(seen) if len(seen) or classifier.trained_on.is_complete else None)
    novelty.leaks, novelty.is_agreement = len(source) - len(seen) - len(new), source.has_only_guesses
    novelty.seen = frozenset(source.names[row] for row in seen.tolist())
    if len(new) < len(source):
        novelty.is_training_score = not ranks.on_rank_0(lambda: any(is_readable(source.read(row)) for row in new))
        source = source if novelty.is_training_score else source.subset(new)

    pixels, entry = (
        Pixels(source, classifier.preprocess.evaluation_view),
        known_features.entry_of(classifier, settings, cache_dir),
    )
    if ranks.on_any_rank(entry is not None)[0] and not pixels.is_streamed:
        pixels.features = through_cache(classifier.in_two_parts[0], source, settings, unchanged, entry)
    scores = evaluate(classifier, pixels, settings, watched=watched)
    scores.novelty = novelty
    return scores
