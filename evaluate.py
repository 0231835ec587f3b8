"""Score a model on a labelled set: class folders, a CSV file, tar shards or torch/<name>.

python evaluate.py runs/pets photos/val
python evaluate.py runs/pets photos/val --json --output-dir scores
torchrun --nproc-per-node 2 evaluate.py resnet18.a1_in1k imagenet/val
"""

import gc
from collections.abc import Sequence

import arguments
import config
from config import Config
from errors import explained


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("data", metavar="DIR", help="the labelled images")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument(
        "--output-dir", metavar="DIR", help="write metrics.json, confusion.csv, mistakes.csv, report.html"
    )
    arguments.add_inference_flags(parser)
    config.add_flags(parser.add_argument_group("the data"), arguments.SOURCE_OPTIONS)
    return arguments.parse(parser, argv)


if __name__ == "__main__":
    with explained():
        ARGS = parse_args()
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import json
import os
from itertools import takewhile
from pathlib import Path

import classifiers
import inference
import metrics
import report
import runtime
from cache import Pixels
from checkpoint import write_atomically
from duplicates import identical_images, report_duplicates
from errors import UserError
from models import Classifier
from sources import read_class_map, with_classes
from splits import open_for_evaluation
from tables import csv_bytes, safe_path, safe_text


def evaluate(
    classifier: Classifier,
    pixels: Pixels,
    settings: inference.Settings,
    temperatures: Sequence[float] | None = None,
    signals: Sequence[int] = (),
) -> metrics.Scores:
    """Every rank scores its share and gets the whole result. Given `temperatures`, the best of them is fitted.
    If `signals` fills meanwhile, all ranks raise InterruptedError."""
    source = pixels.source
    tally = metrics.Tally(temperatures or [classifier.temperature])
    batches = takewhile(lambda _: not signals, inference.own_batches(len(source), settings.batch_size))
    with runtime.progress_bar("Evaluating", len(source) // runtime.WORLD_SIZE, unit="img") as bar:
        for result in inference.run(classifier, batches, pixels.__getitem__, settings):
            tally.skipped |= {source.names[row]: reason for row, reason in result.errors.items()}
            if rows := [row for row in result.keys if row not in result.errors]:
                tally.add(rows, source.labels[rows], result.logits, result.pixels)
            bar.update(len(result.keys))
    if runtime.largest(bool(signals))[0]:
        raise InterruptedError
    return metrics.combine(runtime.gather(tally), source.names, source.labels, classifier.classes)


def as_table(scores: metrics.Scores) -> str:
    present = {name: row for name, row in scores.per_class.items() if row["support"]}
    width = max(len("class"), *map(len, present))
    lines = [f"{'class':{width}}  precision  recall      f1  images"]
    for name, row in present.items():
        lines.append(
            f"{name:{width}}  {row['precision']:9.2f}  {row['recall']:6.2f}  {row['f1']:6.2f}  {row['support']:6}"
        )
    low, high = metrics.interval(scores.top1, scores.count)
    top5 = f", top-5 {scores.top5:.2f}%" if scores.top5 is not None else ""
    lines += [
        f"\n{scores.count} images" + (f", and {len(scores.skipped)} skipped" if scores.skipped else ""),
        f"top-1 {scores.top1:.2f}% (95% interval {low:.1f} to {high:.1f}){top5}",
        f"balanced accuracy {scores.balanced_accuracy:.2f}%, macro F1 {scores.macro_f1:.2f}%, loss {scores.loss:.4f}",
        f"expected calibration error {scores.ece:.2f} points at temperature {scores.temperature:.2f}",
    ]
    return "\n".join(lines)


def write_outputs(folder: Path, scores: metrics.Scores, title: str, options: dict, duplicates: list[list[str]]) -> None:
    names = [safe_text(name) for name in scores.classes]
    confusion: list[list] = [
        ["true \\ predicted", *names],
        *([name, *row] for name, row in zip(names, scores.confusion(), strict=True)),
    ]
    mistakes = [
        [safe_path(wrong.path), safe_text(wrong.label), safe_text(wrong.predicted), f"{wrong.probability:.6f}"]
        for wrong in scores.mistakes
    ]
    page = report.page(title, report.scores_sections(scores), scores.skipped, options, duplicates=duplicates)
    write_atomically(folder / "metrics.json", json.dumps(scores.as_json()).encode())
    write_atomically(folder / "confusion.csv", csv_bytes(confusion))
    write_atomically(folder / "mistakes.csv", csv_bytes([["path", "label", "predicted", "probability"], *mistakes]))
    write_atomically(folder / "report.html", page)


def main(args: Config) -> None:
    source = open_for_evaluation(args.data, args)
    if args.class_map:
        source = with_classes(source, read_class_map(args.class_map), drop_others=True)
    classifier, settings = inference.prepare(classifiers.for_inference(args, source.classes), args, "evaluate")
    source = with_classes(source, classifier.classes)
    if os.path.abspath(source.location) == classifier.trained_with.get("data"):
        runtime.log("Warning: the model was trained on these images. Its held-out ones are in the run's val_split.csv.")
    if args.output_dir:
        if Path(args.output_dir, "checkpoint.pth").exists():
            raise UserError(f"{args.output_dir} is a run folder with its own report. Choose another --output-dir.")
        runtime.on_rank_0(lambda: Path(args.output_dir).mkdir(parents=True, exist_ok=True))
    scores = evaluate(classifier, Pixels(source, classifier.preprocess.evaluation_view), settings)
    runtime.finish()
    if runtime.RANK == 0:
        for name, reason in scores.skipped.items():
            runtime.log(f"Skipped {name}: {reason}")
        print(json.dumps(scores.as_json()) if args.json else as_table(scores))
        if args.output_dir:
            defaults = vars(parse_args(["MODEL", "DIR"]))
            options = {key: value for key, value in vars(args).items() if value != defaults[key]}
            duplicates = report_duplicates([source], identical_images([source]))
            title = f"{args.weights} on {source.location}"
            write_outputs(Path(args.output_dir), scores, title, options, duplicates)
            runtime.log(f"Wrote {Path(args.output_dir, 'report.html')}, with the metrics and mistakes beside it")


if __name__ == "__main__":
    with explained():
        main(ARGS)
