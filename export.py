"""Export a model to ONNX, perhaps quantised to int8, or to a folder in timm's hub format.

    python export.py runs/pets pets.onnx
    python export.py runs/pets pets.onnx --int8 --quantization-path photos/train
    python export.py runs/pets pets_folder

The graph takes uint8 `pixels` (batch, height, width, channels) and gives `logits` and calibrated `probabilities`.
With --threshold it also gives each `label`, as a number, and a model of good parts gives `label` and `patch_scores`.
pets.json gets the classes and the preprocessing.
"""

import os
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # it works alone, also in a pod of a job
    os.environ.update(RANK="0", WORLD_SIZE="1")

from plainfit.errors import UserError, optional_import, reporting_errors
from plainfit.options import arguments, rules
from plainfit.options.options import Config, input_files


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("output", metavar="OUT", help="a file that ends in .onnx, or a folder")
    parser.add_argument("--int8", action="store_true", help="quantise: smaller, and quicker on a CPU")
    arguments.add_threshold(parser)
    calibration = parser.add_mutually_exclusive_group()
    calibration.add_argument(
        "--quantization-path", metavar="DIR", help="images to calibrate and check on; labels are optional"
    )
    calibration.add_argument(
        "--quantization-split",
        metavar="SHARE",
        type=arguments.as_argument(rules.positive_share),
        help="or this share of the run's training images (default: a tenth, and at least 128)",
    )
    args = arguments.parse(parser, argv)
    if not args.int8 and (args.quantization_path or args.quantization_split):
        raise UserError("the --quantization options need --int8")
    if args.weights.lower().endswith(".onnx"):
        raise UserError("export.py takes a checkpoint or a model name first, and then a file name that ends in .onnx")
    if not args.output.lower().endswith(".onnx"):
        output = Path(args.output)
        if args.int8 or "://" in args.output or output.is_file() or any(output.glob("*.pth")):
            raise UserError("give a file name that ends in .onnx, or without --int8 a folder that holds no run")
    return args


if __name__ == "__main__":
    with reporting_errors():
        ARGS = parse_args()
        optional_import("timm", "torch torchvision timm")

import json
import logging
import tempfile
import warnings
from typing import Any

import torch
from torch import nn

from plainfit.export import hub_folder, int8
from plainfit.files import forget_outputs, is_output, remove_output, write_output
from plainfit.imaging.images import configure_process
from plainfit.job import runtime
from plainfit.logs import log
from plainfit.models import checkpoint, loading
from plainfit.models.models import Classifier
from plainfit.models.patch_maps import threshold_level
from plainfit.scores import answers, label_kinds

OPSET, OLDEST_RUNTIME = 18, "1.14"  # the oldest that torch's exporter writes, and the first release that runs it
MOST_BYTES = 2 * 10**9  # of weights; an ONNX file ends at 2 GiB
TOLERANCE = 1e-3  # of the largest logit


class Deployed(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        model: Any = classifier.model
        self.model, self.temperature = model, classifier.temperature
        self.multi_label, self.kept_outputs = classifier.multi_label, classifier.kept_outputs
        thresholds = {} if classifier.multi_label else answers.numbered_thresholds(classifier)
        self.output_names = ["logits", "probabilities", *["label"] * bool(thresholds or classifier.good_class)]
        if classifier.good_class:
            self.output_names.append("patch_scores")
            self.level = threshold_level(classifier, model.steepness)
        labels = range(len(classifier.classes))
        self.thresholds = nn.Buffer(torch.tensor([thresholds.get(label, 0.0) for label in labels]))
        self.has_threshold = nn.Buffer(torch.tensor([float(label in thresholds) for label in labels]))
        self.mean = nn.Buffer(255 * torch.tensor(classifier.preprocess.mean).view(-1, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(classifier.preprocess.std).view(-1, 1, 1))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        channels_first = pixels.float().permute(0, 3, 1, 2).contiguous()  # TensorRT takes uint8 only as an input
        inputs, maps = (channels_first - self.mean) / self.std, []
        if "patch_scores" in self.output_names:
            logits, patch_scores = self.model.logits_and_patch_scores(inputs)
            maps = [patch_scores / self.level]
        else:
            logits = self.model(inputs)
        logits = logits if self.kept_outputs is None else logits[:, self.kept_outputs]
        probabilities = label_kinds.probabilities(logits / self.temperature, self.multi_label)
        if "label" not in self.output_names:
            return logits, probabilities
        lead = torch.where(probabilities >= self.thresholds, 2.0, -2.0) * self.has_threshold  # as in answers.py
        return logits, probabilities, (probabilities + lead).argmax(1), *maps


def random_pixels(classifier: Classifier, count: int) -> torch.Tensor:
    shape = (count, *classifier.preprocess.img_size, len(classifier.preprocess.mean))
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(count))


def export_float(classifier: Classifier, path: Path) -> None:
    deployed = Deployed(classifier).eval()
    try:
        program = torch.onnx.export(
            deployed,
            (random_pixels(classifier, 2),),  # torch would take a batch of 1 for a constant
            input_names=["pixels"],
            output_names=deployed.output_names,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            opset_version=OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"torch cannot export {classifier.name}: {str(error.__cause__ or error)[:500]}") from None
    assert program is not None
    program.model.metadata_props.update(checkpoint.onnx_metadata(classifier))
    program.save(path, external_data=False)


def mark_oldest_version(path: Path) -> str:
    """torch marks every file as IR 10, which older runtimes refuse. Returns what the file needs, in words."""
    onnx = optional_import("onnx", checkpoint.ONNX_PACKAGES)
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
    file, largest = checkpoint.load_onnx(str(path)), 0.0
    for pixels in (random_pixels(classifier, 1), random_pixels(classifier, 3)):
        expected = classifier.logits(pixels)
        difference = float((file.logits(pixels) - expected).abs().max())
        if not difference <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(f"ONNX Runtime and PyTorch disagree by {difference:.3g} in a logit, so nothing was written")
        largest = max(largest, difference)
    return largest


def main(args: Config) -> None:
    configure_process()
    if not args.output.lower().endswith(".onnx"):
        runtime.start("cpu")
        classifier = loading.for_inference(args)
        forget_outputs(input_files(args), Path(args.output))
        hub_folder.write(classifier, random_pixels(classifier, 2), Path(args.output))
        return print(f"Wrote {args.output}. timm.create_model('local-dir:{args.output}', pretrained=True) loads it.")
    for package in checkpoint.ONNX_PACKAGES.split():
        optional_import(package, checkpoint.ONNX_PACKAGES)
    if not Path(args.output).parent.is_dir():
        raise UserError(f"the folder of {args.output} does not exist")
    beside = Path(args.output).with_suffix(".json")
    if beside.is_file() and is_output(beside, beside.parent) and b'"preprocess"' not in beside.read_bytes():
        raise UserError(f"the model's description would replace the scores in {beside}. Choose another name.")
    runtime.start("cpu")
    classifier = loading.for_inference(args)
    if (size := sum(tensor.nbytes for tensor in classifier.model.state_dict().values())) > MOST_BYTES:
        raise UserError(f"{classifier.name} has {size / 1e9:.1f} GB of weights, and one ONNX file holds at most 2 GB")
    samples = int8.samples_for(args, classifier) if args.int8 else None  # first, since the export is slow
    with tempfile.TemporaryDirectory() as scratch:
        float_path = Path(scratch, "float32.onnx")
        final_path = Path(scratch, "int8.onnx") if args.int8 else float_path
        export_float(classifier, float_path)
        log(f"ONNX Runtime agrees with PyTorch: logits differ by at most {check_agreement(classifier, float_path):.1e}")
        needs = mark_oldest_version(float_path)
        if samples:
            results = int8.quantise(classifier, samples, float_path, final_path)
            needs = mark_oldest_version(final_path)
            int8.report(results, [float_path, final_path], samples, classifier)
        output, description = Path(args.output), json.dumps(checkpoint.onnx_description(classifier), indent=2)
        forget_outputs(input_files(args), output.parent)
        remove_output(beside)  # so that a stop never leaves another model's beside the file
        write_output(output, final_path.read_bytes())
        write_output(beside, description.encode())
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB) and {beside.name}. {needs}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the exporter and the quantiser chatter about their own workings
    warnings.simplefilter("ignore", FutureWarning)
    with reporting_errors():
        main(ARGS)
