"""export.py --int8: quantise an exported model, and compare it with the float one."""

import io
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source, from_files
from plainfit.data.layouts import with_classes
from plainfit.errors import UnreadableImage, UserError, abbreviate, optional_import
from plainfit.features import scoring
from plainfit.imaging import folders
from plainfit.logs import log
from plainfit.models import checkpoint, inference
from plainfit.models.checkpoint import ONNX_PACKAGES
from plainfit.models.models import Classifier
from plainfit.names import composed, loosely
from plainfit.options.options import Config
from plainfit.runs import run_table
from plainfit.scores import answers

FEWEST_CALIBRATION_IMAGES, MOST_CALIBRATION_IMAGES = 128, 512  # between these, the ranges settle
MOST_PERCENTILE_IMAGES = 32  # that method holds every activation of every image
MOST_COMPARED_IMAGES, ENOUGH_HELD_OUT = 500, 100
MOST_LOST_POINTS = 2
MOST_CHANGED_SHARE = 0.1  # without labels; a model that is unsure of everything cannot judge its own loss


def at_most(source: Source, count: int, seed: int) -> Source:
    return source.subset(np.sort(np.random.default_rng(seed).permutation(len(source))[:count]))


class Samples(NamedTuple):
    calibration: Source
    compared: list[Source]  # the likeliest to show a loss first. Their labels count only if they are the model's.
    test: Source | None  # one of those. It judges the file, and so has no say in how that is made.


class Measured(NamedTuple):
    probabilities: np.ndarray
    answers: np.ndarray
    labels: np.ndarray  # the file's own answer stands in where an image has none
    is_labelled: np.ndarray
    parts: np.ndarray  # for each readable image, which of the compared sets it is from
    images_per_s: float


def samples_for(args: Config, classifier: Classifier) -> Samples:
    seed, splits, given = classifier.trained_with.get("seed", 0), None, None
    try:
        splits = run_table.for_model(args.weights, classifier.trained_with)
    except UserError as error:
        if not args.quantization_path:
            raise UserError(
                f"--int8 needs images to check the file on: give --quantization-path DIR ({error})"
            ) from None
    if args.quantization_path:
        paths = folders.walk(args.quantization_path, Counter())
        given = from_files(args.quantization_path, ((path, composed(Path(path).parent.name)) for path in paths))
        calibration = at_most(given, MOST_CALIBRATION_IMAGES, seed)
    else:
        assert splits is not None
        count = max(FEWEST_CALIBRATION_IMAGES, len(splits.train) // 10)
        if args.quantization_split:
            count = max(1, round(len(splits.train) * args.quantization_split))
        calibration = at_most(splits.train, min(count, MOST_CALIBRATION_IMAGES), seed)
    if not len(calibration):
        raise UserError(f"{calibration.location} holds no images to check the file on")
    val, test, train = (
        in_model_classes(part and part.counted(), classifier, is_of_run=True)
        for part in ((splits.val, splits.test, splits.train) if splits else [None] * 3)
    )
    test = test and at_most(test, MOST_COMPARED_IMAGES, seed)
    compared, room = [test] if test else [], MOST_COMPARED_IMAGES
    for part in filter(None, [val, in_model_classes(given, classifier, is_of_run=False), train]):
        taken = {source.whole_path(row) for source in compared for row in range(len(source))}
        others = part.subset(np.flatnonzero([part.whole_path(row) not in taken for row in range(len(part))]))
        compared.append(at_most(others, room, seed))
        room -= len(compared[-1])
    return Samples(calibration, list(filter(None, compared)), test)


def in_model_classes(source: Source | None, classifier: Classifier, is_of_run: bool) -> Source | None:
    """A run's classes get the names of --class-map. Beside a folder of good parts, any other holds defects."""
    if not source or source.multi_label:
        return source
    good = classifier.good_class
    if is_of_run and classifier.kept_outputs:
        name_of = dict(zip(classifier.kept_outputs, classifier.classes, strict=True))
        return replace(source, classes=[name_of.get(output, name) for output, name in enumerate(source.classes)])
    if good and any(is_good := [loosely(name) == loosely(good) for name in source.classes]):
        label = classifier.classes.index(good)
        return replace(source, classes=classifier.classes, labels=np.where(is_good, label, 1 - label)[source.labels])
    return source


def outer_layers(float_path: Path) -> list[str]:
    """The names of the first and the last layer. Faint detail is lost in the one, and close calls in the other."""
    nodes = optional_import("onnx", checkpoint.ONNX_PACKAGES).load(float_path).graph.node
    layers = [node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    first_activation = [node for node in nodes if layers[0].output[0] in node.input]
    return [node.name for node in (layers[0], *first_activation, layers[-1])]


def quantise_statically(
    classifier: Classifier,
    source: Source,
    float_path: Path,
    path: Path,
    method: str = "MinMax",
    spared: Sequence[str] = (),
) -> None:
    """The `spared` layers stay in float."""
    quantization = optional_import("onnxruntime.quantization", checkpoint.ONNX_PACKAGES)
    views = []
    for row in range(len(source)):
        try:
            views.append(classifier.preprocess.evaluation_view(source.read(row)))
        except UnreadableImage as reason:
            log(f"Skipped {source.names[row]}: {reason}")
    if not views:
        raise UserError(f"{source.location} holds no readable images to calibrate on")
    log(f"Calibrating on {len(views)} images from {source.location}")
    feeds = ({"pixels": view[None]} for view in views)
    # Not the normalisation and the softmax: 256 levels would ruin small probabilities.
    operators = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool"]
    with redirect_stdout(io.StringIO()):  # its chatter
        quantization.quantize_static(
            float_path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=operators,
            nodes_to_exclude=list(spared),
            calibrate_method=quantization.CalibrationMethod[method],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # without VNNI, full 8-bit weights overflow the processor's 16-bit sums
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
        )


def is_transformer(classifier: Classifier) -> bool:
    """Whether most of its weights are in linear layers."""
    weights = [layer.weight for layer in classifier.model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    linear = [weight.numel() for weight in weights[:-1] if weight.ndim == 2]  # the last is the head
    return len(linear) > 2 and sum(linear) > 0.5 * sum(weight.numel() for weight in weights[:-1])


def measure(path: Path, compared: list[Source]) -> Measured:
    """With the file's thresholds. The speed includes decoding."""
    classifier, began = checkpoint.load_onnx(str(path)), time.perf_counter()
    settings = inference.default_settings(classifier, torch.device("cpu"))
    columns = []
    for number, source in enumerate(compared):
        pixels = Pixels(source, classifier.preprocess.evaluation_view)
        rows, logits = scoring.outputs_of(classifier, pixels, settings, "Comparing")
        if len(rows):
            probabilities = answers.calibrated(logits.numpy(), classifier)
            given = answers.decided(probabilities, classifier)
            fits = set(source.classes) <= set(classifier.classes) and source.multi_label == classifier.multi_label
            is_labelled = fits and not source.has_only_guesses
            labels = with_classes(source, classifier.classes).labels[rows] if is_labelled else given
            columns.append((probabilities, given, labels, np.full(len(rows), is_labelled), np.full(len(rows), number)))
    if not columns:
        raise UserError(f"{compared[0].location} holds no readable images to compare the two files on")
    probabilities, given, labels, are_labelled, parts = map(np.concatenate, zip(*columns, strict=True))
    return Measured(probabilities, given, labels, are_labelled, parts, len(parts) / (time.perf_counter() - began))


def are_equal(answers: np.ndarray, others: np.ndarray) -> np.ndarray:
    """With several labels an image, all of them must agree."""
    return (answers == others).reshape(len(answers), -1).all(1)


def has_label(labels: np.ndarray, label: int) -> np.ndarray:
    return labels[:, label] if labels.ndim == 2 else labels == label


def quantise(classifier: Classifier, samples: Samples, float_path: Path, path: Path) -> list[Measured]:
    """Tries slower ways until few answers change. No label is used, so the accuracy that is printed stays honest."""
    exact = measure(float_path, samples.compared)
    if is_transformer(classifier):
        quantise_by_token(float_path, path)
        return [exact, measure(path, samples.compared)]
    outer, few = outer_layers(float_path), at_most(samples.calibration, MOST_PERCENTILE_IMAGES, seed=0)
    attempts = {
        "all layers in int8": (samples.calibration, "MinMax", []),
        "the first and last layer in float": (samples.calibration, "MinMax", outer),
        "the first and last layer in float, and ranges without outliers": (few, "Percentile", outer),
    }
    has_say = np.array([part is not samples.test for part in samples.compared])[exact.parts]
    best, fewest_changed, attempt_path = exact, math.inf, path.with_stem("attempt")
    for name, (source, method, spared) in attempts.items():
        quantise_statically(classifier, source, float_path, attempt_path, method, spared)
        rounded = measure(attempt_path, samples.compared)
        changed = int((~are_equal(rounded.answers, exact.answers))[has_say].sum())
        log(f"With {name}, {changed} of {has_say.sum()} answers change")
        if changed < fewest_changed:
            best, fewest_changed = rounded, changed
            attempt_path.replace(path)
        if 100 * changed <= MOST_LOST_POINTS * has_say.sum():
            break
    return [exact, best]


def chance_of_being_right(given: np.ndarray, exact: Measured, has_thresholds: bool) -> np.ndarray:
    """Without labels the float model judges, so that swapping two answers of equal probability loses nothing.
    A threshold is meant to overrule the probabilities, and then every change counts."""
    is_right = are_equal(given, exact.labels)
    if has_thresholds or given.ndim == 2:
        return is_right
    return np.where(exact.is_labelled, is_right, exact.probabilities[np.arange(len(given)), given])


def report(results: list[Measured], paths: list[Path], samples: Samples, classifier: Classifier) -> None:
    """Prints both files' figures, and refuses one that loses too much, in all or of a class with a threshold."""
    (exact, rounded), to_find = results, answers.label_to_find(classifier)
    thresholded = list(answers.numbered_thresholds(classifier)) if to_find is None else [to_find]
    counts = np.bincount(exact.parts, minlength=len(samples.compared))
    print(f"On {counts.sum()} images from {abbreviate(dict.fromkeys(part.location for part in samples.compared))}:")
    print("         size, MB   img/s   right, %   same answer as float32, %")
    for name, result, path in zip(("float32", "int8"), results, paths, strict=True):
        is_right = are_equal(result.answers, exact.labels)[exact.is_labelled]
        right = f"{100 * is_right.mean():.2f}" if len(is_right) else "no labels"
        same = 100 * are_equal(result.answers, exact.answers).mean()
        print(f"{name:8} {path.stat().st_size / 1e6:8.1f} {result.images_per_s:7.0f} {right:>10}   {same:.2f}")

    float_points = 100.0 * chance_of_being_right(exact.answers, exact, bool(thresholded))
    int8_points = 100.0 * chance_of_being_right(rounded.answers, exact, bool(thresholded))
    losses = float_points - int8_points
    # Training images are easy, and must not hide what enough held-out ones show.
    lost = max(
        [losses.mean(), *(losses[exact.parts == part].mean() for part in np.flatnonzero(counts >= ENOUGH_HELD_OUT))]
    )
    if lost > MOST_LOST_POINTS:
        judge = "" if exact.is_labelled.all() else ", as judged by the float model"
        damage = f"loses {lost:.1f} points of accuracy{judge}"
        raise UserError(f"int8 {damage}, which is over the limit of {MOST_LOST_POINTS}. Export without --int8.")
    changed = 1 - are_equal(rounded.answers, exact.answers).mean()
    if not exact.is_labelled.all() and changed > MOST_CHANGED_SHARE:
        raise UserError(f"int8 changes {changed:.0%} of the answers, and no label shows that to be safe. Drop --int8.")
    for label in thresholded:
        before, after = (has_label(result.answers, label)[has_label(exact.labels, label)] for result in results)
        missed = int(before.sum() - after.sum())
        if 100 * (missed - 1) > MOST_LOST_POINTS * len(before):  # a threshold lies right beside one of these images
            raise UserError(
                f"int8 misses {missed} of the {before.sum()} images that the threshold catches. Drop --int8."
            )
        name, is_labelled = classifier.classes[label], exact.is_labelled[has_label(exact.labels, label)]
        if is_labelled.any():
            found = f"float32 finds {before[is_labelled].sum()} and int8 finds {after[is_labelled].sum()}"
            print(f"Of {is_labelled.sum()} images of {name}, {found}.")
        else:
            print(
                f"The recall of int8 is untested, as no image here is labelled {name}. Score the file on some with "
                "evaluate.py before you rely on it."
            )
    if counts.sum() < 2 * ENOUGH_HELD_OUT:
        log(f"Note: {counts.sum()} images can miss a loss of a few points. Add some with --quantization-path DIR.")


# Quantise a transformer's matrix products, with a scale for each token.
#
# Its activations have outliers that no fixed range suits. ONNX's own dynamic quantisation takes one scale for the
# whole batch, which would make an image's answer depend on the others.


WEIGHT_LEVELS = 63  # without VNNI, full 8-bit weights overflow the processor's 16-bit sums
CONSTANTS = {
    "int8_last_axis": np.array([-1]),
    "int8_step": np.array(1 / 127, np.float32),
    "int8_zero": np.array(128, np.uint8),
    "int8_least": np.array(1e-12, np.float32),
}


def product(onnx: Any, node: Any, weight: np.ndarray) -> tuple[list, dict[str, np.ndarray]]:
    """The nodes and constants that take the place of one MatMul."""
    (rows, _), (result,) = node.input, node.output
    nodes: list = []

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [f"{result}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    column_scales = np.maximum(np.abs(weight).max(0), 1e-12) / WEIGHT_LEVELS
    constants = {
        f"{result}_weight": np.rint(weight / column_scales).astype(np.int8),
        f"{result}_scales": column_scales * CONSTANTS["int8_step"],
    }
    row_scales = add("Add", add("ReduceMax", add("Abs", rows), "int8_last_axis"), "int8_least")
    whole_numbers = add("QuantizeLinear", add("Div", rows, row_scales), "int8_step", "int8_zero")
    sums = add("Cast", add("MatMulInteger", whole_numbers, f"{result}_weight", "int8_zero"), to=onnx.TensorProto.FLOAT)
    add("Mul", add("Mul", sums, f"{result}_scales"), row_scales)
    nodes[-1].output[0] = result
    return nodes, constants


def quantise_by_token(float_path: Path, path: Path) -> None:
    onnx = optional_import("onnx", ONNX_PACKAGES)
    model = onnx.load(float_path)
    graph, nodes, constants = model.graph, [], dict(CONSTANTS)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights and len(weights[node.input[1]].dims) == 2:
            own_nodes, own_constants = product(onnx, node, onnx.numpy_helper.to_array(weights[node.input[1]]))
            nodes += own_nodes
            constants |= own_constants
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    tensors = [*weights.values(), *(onnx.numpy_helper.from_array(values, name) for name, values in constants.items())]
    tensors = [tensor for tensor in tensors if tensor.name in used]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    onnx.save(model, path)
