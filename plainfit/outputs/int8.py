"""export.py --int8: quantise an exported model, and compare it with the float one."""

import io
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from plainfit.data.cache import Pixels
from plainfit.data.class_maps import with_classes
from plainfit.data.image_set import Source, from_files
from plainfit.errors import UnreadableImage, UserError, optional_import
from plainfit.features import scoring
from plainfit.imaging import folders
from plainfit.logs import log
from plainfit.models import inference, onnx_model
from plainfit.models.models import Classifier
from plainfit.names import composed
from plainfit.options import Config
from plainfit.scores import label_kinds
from plainfit.splits.splits import splits_of_run
from plainfit.training import run_folder

FEWEST_CALIBRATION_IMAGES, MOST_CALIBRATION_IMAGES = 128, 512  # between these, the ranges settle
MOST_PERCENTILE_IMAGES = 32  # that method holds every activation of every image
MOST_COMPARED_IMAGES = 1000
MOST_LOST_POINTS = 2
CPU = torch.device("cpu")


def at_most(source: Source, count: int, seed: int) -> Source:
    return source.subset(np.sort(np.random.default_rng(seed).permutation(len(source))[:count]))


def calibration_and_comparison(args: Config, classifier: Classifier) -> tuple[Source, Source, bool]:
    """Images to calibrate on, images to compare the two files on, and whether those have labels."""
    seed = classifier.trained_with.get("seed", 0)
    try:
        fingerprints = run_folder.fingerprints_of_run(args.weights) if classifier.trained_with else None
        splits = splits_of_run(classifier.trained_with, args.weights, fingerprints)
    except UserError as error:
        if not args.quantization_path:
            raise UserError(f"--int8 needs images to calibrate on: give --quantization-path DIR ({error})") from None
        splits = None
    if args.quantization_path:
        paths = folders.walk(args.quantization_path, Counter())
        images = from_files(args.quantization_path, ((path, composed(Path(path).parent.name)) for path in paths))
        calibration = at_most(images, MOST_CALIBRATION_IMAGES, seed)
    else:
        assert splits is not None
        count = max(FEWEST_CALIBRATION_IMAGES, len(splits.train) // 10)
        if args.quantization_split:
            count = max(1, round(len(splits.train) * args.quantization_split))
        calibration = at_most(splits.train, min(count, MOST_CALIBRATION_IMAGES), seed)
    comparison = at_most((splits.val or splits.train) if splits else images, MOST_COMPARED_IMAGES, seed)
    labelled = len(comparison) > 0 and set(comparison.classes) <= set(classifier.classes)
    labelled &= classifier.multi_label == (comparison.labels.ndim == 2)
    return calibration, with_classes(comparison, classifier.classes) if labelled else comparison, labelled


def outer_layers(float_path: Path) -> list[str]:
    """The names of the first and the last layer. Faint detail is lost in the one, and close calls in the other."""
    nodes = optional_import("onnx", onnx_model.PACKAGES).load(float_path).graph.node
    layers = [node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    first_activation = [node for node in nodes if layers[0].output[0] in node.input]
    return [node.name for node in (layers[0], *first_activation, layers[-1])]


def quantise(
    classifier: Classifier,
    source: Source,
    float_path: Path,
    path: Path,
    method: str = "MinMax",
    spared: Sequence[str] = (),
) -> None:
    """The `spared` layers stay in float."""
    quantization = optional_import("onnxruntime.quantization", onnx_model.PACKAGES)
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


def quantise_gently(
    classifier: Classifier, calibration: Source, comparison: Source, float_path: Path, path: Path
) -> None:
    """Tries slower ways until few answers change. No label is used, so the accuracy that is printed stays honest."""
    outer, few = outer_layers(float_path), at_most(calibration, MOST_PERCENTILE_IMAGES, seed=0)
    attempts = {
        "all layers in int8": (calibration, "MinMax", []),
        "the first and last layer in float": (calibration, "MinMax", outer),
        "the first and last layer in float, and ranges without outliers": (few, "Percentile", outer),
    }
    expected, fewest_changed, attempt_path = measure(float_path, comparison)[0], math.inf, path.with_stem("attempt")
    for name, (source, method, spared) in attempts.items():
        quantise(classifier, source, float_path, attempt_path, method, spared)
        changed = 100 - agreement(measure(attempt_path, comparison)[0], expected)
        log(f"With {name}, {changed:.1f}% of the answers change")
        if changed < fewest_changed:
            fewest_changed = changed
            attempt_path.replace(path)
        if changed <= MOST_LOST_POINTS:
            break


def is_transformer(classifier: Classifier) -> bool:
    """Whether most of its weights are in linear layers."""
    weights = [layer.weight for layer in classifier.model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    linear = [weight.numel() for weight in weights[:-1] if weight.ndim == 2]  # the last is the head
    return len(linear) > 2 and sum(linear) > 0.5 * sum(weight.numel() for weight in weights[:-1])


def quantise_dynamically(float_path: Path, path: Path) -> None:
    """A transformer's activations have outliers that no fixed range suits. This finds the ranges for each batch."""
    onnx = optional_import("onnx", onnx_model.PACKAGES)
    quantization = optional_import("onnxruntime.quantization", onnx_model.PACKAGES)
    log("Quantising the matrix products dynamically, which needs no calibration")
    model = onnx.load(float_path)
    model.graph.ClearField("value_info")  # the quantiser transposes the head, and would stumble over its noted shape
    quantization.quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)


def measure(path: Path, source: Source) -> tuple[np.ndarray, np.ndarray, float]:
    """(predictions, labels, images a second) of an ONNX file, decoding included."""
    classifier, began = onnx_model.load(str(path)), time.perf_counter()
    pixels = Pixels(source, classifier.preprocess.evaluation_view)
    rows, logits = scoring.outputs_of(classifier, pixels, inference.default_settings(classifier, CPU), "Comparing")
    if not len(rows):
        raise UserError(f"{source.location} holds no readable images to compare the two files on")
    predicted = label_kinds.decided(classifier.calibrated(logits), classifier.thresholds)
    return predicted.numpy(), source.labels[rows], len(rows) / (time.perf_counter() - began)


def agreement(answers: np.ndarray, others: np.ndarray) -> float:
    """In percent. With several labels an image, all of them must agree."""
    return 100 * float((answers == others).reshape(len(answers), -1).all(1).mean())


def print_comparison(float_path: Path, int8_path: Path, source: Source, labelled: bool) -> None:
    results = {"float32": measure(float_path, source), "int8": measure(int8_path, source)}
    (exact, labels, _), (rounded, _, _) = results.values()
    print(f"On {len(labels)} images from {source.location}:")
    print("         size, MB   img/s   right, %   same answer as float32, %")
    for (name, (predicted, _, speed)), path in zip(results.items(), (float_path, int8_path), strict=True):
        right = f"{agreement(predicted, labels):.2f}" if labelled else "no labels"
        print(f"{name:8} {path.stat().st_size / 1e6:8.1f} {speed:7.0f} {right:>10}   {agreement(predicted, exact):.2f}")
    changed = 100 - agreement(rounded, exact)
    lost = agreement(exact, labels) - agreement(rounded, labels) if labelled else changed
    if lost > MOST_LOST_POINTS:
        damage = f"loses {lost:.1f} points of accuracy" if labelled else f"changes {changed:.1f}% of the answers"
        log(f"Warning: int8 {damage} on these images. Unless speed matters more, export without --int8.")


def quantiser(args: Config, classifier: Classifier) -> Callable[[Path, Path], None]:
    """Finds the images at once, so that a mistake comes before the slow export. The result takes the float file and
    the path of the int8 one."""
    is_dynamic = is_transformer(classifier) and not (args.quantization_path or args.quantization_split)
    images = None
    try:
        images = calibration_and_comparison(args, classifier)
    except UserError as error:
        if not is_dynamic:
            raise
        log(f"Note: the int8 file is not compared with the float one, for lack of images: {error.__context__ or error}")

    def write(float_path: Path, path: Path) -> None:
        if is_dynamic:
            quantise_dynamically(float_path, path)
        if images:
            calibration, comparison, labelled = images
            if not is_dynamic:
                quantise_gently(classifier, calibration, comparison, float_path, path)
            print_comparison(float_path, path, comparison, labelled)

    return write
