"""predict.py's work with torch: a checkpoint's answers, features and heat maps, on any device and any ranks."""

from collections.abc import Iterator
from itertools import chain, islice

from plainfit import agreement, ranks, runtime
from plainfit.errors import UserError, quoted
from plainfit.features import known_features
from plainfit.job import RANK, WORLD_SIZE
from plainfit.models import classifiers, explain, inference, models
from plainfit.models.models import Classifier
from plainfit.options import Config
from plainfit.scores import answers
from plainfit.threads import batched

BATCHES_AT_A_TIME = 16  # from each rank


def start(args: Config, paths: Iterator[str]) -> tuple[Classifier, inference.Settings]:
    classifier, settings = classifiers.prepare(classifiers.for_inference(args), args, "predict")
    if args.unfamiliar and not classifier.familiar:
        raise UserError(
            "--unfamiliar needs the features of the model's training images, at the preprocessing that it was trained "
            f"with. To store them with it, run: python unfamiliar.py {quoted(args.weights)}"
        )
    if WORLD_SIZE > 1:  # the ranks take turns along one list
        agreement.refuse_differences({"images": agreement.digest_of_files(paths)})
    return classifier, settings


def own_batches(classifier: Classifier, paths: Iterator[str], settings: inference.Settings, args: Config) -> Iterator:
    entry = None if args.explain else known_features.entry_of(classifier, settings)
    needs_features = args.unfamiliar or args.embeddings or entry
    network, head = classifier.in_two_parts if needs_features else (classifier, None)
    if args.explain:  # a copy, since heat maps put hooks on the model while other threads run it
        explained_model = models.optimized(classifier, settings.device, share_weights=True)
    batches = batched(paths, settings.batch_size)
    if entry:
        results = known_features.run(network, batches, settings, entry)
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
        if args.explain:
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
