"""Export a model to ONNX, check it in ONNX Runtime, and optionally quantise it to int8.

    python export.py runs/pets pets.onnx
    python export.py runs/pets pets.onnx --int8 --quantization-path photos/train

The graph takes uint8 `pixels` (batch, height, width, channels) and gives `logits` and calibrated `probabilities`.
"""

from collections.abc import Sequence

from plainfit import arguments, rules
from plainfit.errors import UserError, explained, optional_import
from plainfit.options import Config, input_files


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("output", metavar="OUT.onnx")
    parser.add_argument("--int8", action="store_true", help="quantise: smaller, and quicker on a CPU")
    calibration = parser.add_mutually_exclusive_group()
    calibration.add_argument("--quantization-path", metavar="DIR", help="images to calibrate on; labels are optional")
    calibration.add_argument(
        "--quantization-split",
        metavar="SHARE",
        type=arguments.as_argument(rules.positive_share),
        help="or this share of the run's training images (default: a tenth, and at least 128)",
    )
    args = arguments.parse(parser, argv)
    if not args.int8 and (args.quantization_path or args.quantization_split):
        raise UserError("the --quantization options need --int8")
    if not args.output.lower().endswith(".onnx") or args.weights.lower().endswith(".onnx"):
        raise UserError("export.py takes a checkpoint or a model name first, and then a file name that ends in .onnx")
    return args


if __name__ == "__main__":
    with explained():
        ARGS = parse_args()

import logging
import os
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

from plainfit import runtime
from plainfit.files import disown, write_output
from plainfit.imaging.images import configure_process
from plainfit.logs import log
from plainfit.models import classifiers, onnx_model
from plainfit.models.models import Classifier
from plainfit.outputs import int8
from plainfit.scores import label_kinds

OPSET, OLDEST_RUNTIME = 18, "1.14"  # the oldest that torch's exporter writes, and the first release that runs it
TOLERANCE = 1e-3  # of the largest logit


class Deployed(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model, self.temperature = classifier.model, classifier.temperature
        self.multi_label = classifier.multi_label
        self.mean = nn.Buffer(255 * torch.tensor(classifier.preprocess.mean).view(-1, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(classifier.preprocess.std).view(-1, 1, 1))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        channels_first = pixels.float().permute(0, 3, 1, 2).contiguous()  # TensorRT takes uint8 only as an input
        logits = self.model((channels_first - self.mean) / self.std)
        return logits, label_kinds.probabilities(logits / self.temperature, self.multi_label)


def random_pixels(classifier: Classifier, count: int) -> torch.Tensor:
    shape = (count, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(count))


def export_float(classifier: Classifier, path: Path) -> None:
    try:
        program = torch.onnx.export(
            Deployed(classifier).eval(),
            (random_pixels(classifier, 2),),  # torch would take a batch of 1 for a constant
            input_names=["pixels"],
            output_names=["logits", "probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            opset_version=OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"torch cannot export {classifier.name}: {str(error.__cause__ or error)[:500]}") from None
    assert program is not None
    program.model.metadata_props.update(onnx_model.metadata(classifier))
    program.save(path, external_data=False)


def mark_oldest_version(path: Path) -> str:
    """torch marks every file as IR 10, which older runtimes refuse. Returns what the file needs, in words."""
    onnx = optional_import("onnx", onnx_model.PACKAGES)
    model = onnx.load(path)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # the exporter's notes, and all that it uses of IR 10
    opset = next(entry for entry in model.opset_import if not entry.domain)
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])
    onnx.save(model, path)
    runtime_needed = f"ONNX Runtime {OLDEST_RUNTIME} or later" if opset.version <= OPSET else "a runtime that has it"
    return f"It is ONNX IR {model.ir_version} with opset {opset.version}, and needs {runtime_needed}."


@torch.no_grad()
def check_agreement(classifier: Classifier, path: Path) -> float:
    """At batch sizes other than the example's. Returns the largest difference of a logit."""
    exported, largest = onnx_model.load(str(path)), 0.0
    for pixels in (random_pixels(classifier, 1), random_pixels(classifier, 3)):
        expected = classifier.logits(pixels)
        difference = float((exported.logits(pixels) - expected).abs().max())
        if not difference <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(f"ONNX Runtime and PyTorch disagree by {difference:.3g} in a logit, so nothing was written")
        largest = max(largest, difference)
    return largest


def main(args: Config) -> None:
    configure_process()
    for package in onnx_model.PACKAGES.split():
        optional_import(package, onnx_model.PACKAGES)
    if not Path(args.output).parent.is_dir():
        raise UserError(f"the folder of {args.output} does not exist")
    runtime.start("cpu")
    classifier = classifiers.for_inference(args)
    if args.int8:
        write_int8 = int8.quantiser(args, classifier)
    with tempfile.TemporaryDirectory() as scratch:
        float_path = Path(scratch, "float32.onnx")
        final_path = Path(scratch, "int8.onnx") if args.int8 else float_path
        export_float(classifier, float_path)
        log(f"ONNX Runtime agrees with PyTorch: logits differ by at most {check_agreement(classifier, float_path):.1e}")
        if args.int8:
            write_int8(float_path, final_path)
        needs = mark_oldest_version(final_path)
        disown(input_files(args), Path(args.output).parent)
        write_output(Path(args.output), final_path.read_bytes())
    print(f"Wrote {args.output} ({os.path.getsize(args.output) / 1e6:.1f} MB). {needs}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the exporter and the quantiser chatter about their own workings
    warnings.simplefilter("ignore", FutureWarning)
    with explained():
        main(ARGS)
