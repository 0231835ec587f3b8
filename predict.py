"""Label images: one row for each file, in sorted order. The exit status is 1 if any file could not be read.

python predict.py runs/pets new_photos/ one_more.jpg
python predict.py runs/pets new_photos/ --topk 3 --format jsonl -o labels.jsonl
"""

import gc
from collections.abc import Iterator, Sequence

import arguments
import config
from config import Config
from errors import UserError, explained


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files, and folders to search")
    parser.add_argument("--topk", type=config.as_argument(config.count), default=1, help="labels for each image")
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: csv, or jsonl for -o FILE.jsonl")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: stdout")
    unsure_help = "add the column `unsure`, true where the probability is below P"
    parser.add_argument("--min-probability", metavar="P", type=config.as_argument(config.share), help=unsure_help)
    arguments.add_inference_flags(parser)
    return arguments.parse(parser, argv)


if __name__ == "__main__":
    with explained():
        ARGS = parse_args()
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import csv
import heapq
import json
import os
import sys
from collections import Counter
from contextlib import nullcontext
from itertools import chain, groupby
from typing import Any, TextIO

import classifiers
import folders
import inference
import runtime
from models import Classifier
from tables import safe_path, safe_text


def image_paths(paths: Sequence[str], passed_over: Counter[str]) -> Iterator[str]:
    """Sorted, each once, and without ever holding them all."""
    if missing := [path for path in paths if not os.path.lexists(path)]:
        raise UserError(f"{missing[0]} does not exist")
    found = [folders.walk(path, passed_over) if os.path.isdir(path) else iter([path]) for path in paths]
    return (path for path, _ in groupby(heapq.merge(*found)))


def predict(
    classifier: Classifier,
    paths: Iterator[str],
    settings: inference.Settings,
    topk: int = 1,
    min_probability: float | None = None,
) -> Iterator[dict[str, Any]]:
    """One row for each path, all with the same keys."""
    names, topk = classifier.descriptions or classifier.classes, min(topk, len(classifier.classes))
    batches = inference.batched(paths, settings.batch_size)
    for result in inference.run(classifier, batches, classifier.preprocess.evaluation_view, settings):
        top = (result.logits / classifier.temperature).softmax(1).topk(topk)
        ranked = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        for path in result.keys:
            error = result.errors.get(path)
            labels, probabilities = ([], []) if error else next(ranked)
            row: dict[str, Any] = {"path": path}
            for rank in range(topk):
                suffix = f"_{rank + 1}" if rank else ""
                row["label" + suffix] = None if error else names[labels[rank]]
                row["probability" + suffix] = None if error else round(probabilities[rank], 6)
            if min_probability is not None:
                row["unsure"] = None if error else row["probability"] < min_probability
            yield row | {"error": error}


def csv_cell(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return safe_path(value) if key == "path" else safe_text(value)
    return str(value).lower() if isinstance(value, bool) else value


def write_rows(rows: Iterator[dict[str, Any]], out: TextIO, as_jsonl: bool) -> int:
    """Returns the number of rows with an error."""
    writer, errors = csv.writer(out, lineterminator="\n"), 0
    for number, row in enumerate(rows if out.isatty() else runtime.progress_bar("Labelling", None, rows, unit="img")):
        if as_jsonl:
            out.write(json.dumps(row) + "\n")
        else:
            writer.writerows([list(row)] * (number == 0) + [[csv_cell(key, value) for key, value in row.items()]])
        out.flush()
        errors += row["error"] is not None
    return errors


def main(args: Config) -> int:
    if runtime.WORLD_SIZE > 1:
        raise UserError("predict.py runs as one process, on all cores or one GPU. Start it with python.")
    if args.output and (folders.is_image(args.output) or args.output.endswith((".pth", ".onnx", ".safetensors"))):
        raise UserError(f"-o {args.output} would write rows over an image or a model. Name a .csv or .jsonl file.")
    passed_over: Counter[str] = Counter()
    paths = image_paths(args.paths, passed_over)
    if (first := next(paths, None)) is None:
        raise UserError(f"found no images in {', '.join(args.paths)}")
    classifier, settings = inference.prepare(classifiers.for_inference(args), args, "predict")
    rows = predict(classifier, chain([first], paths), settings, args.topk, args.min_probability)
    as_jsonl = args.format == "jsonl" if args.format else (args.output or "").endswith(".jsonl")
    file = open(args.output, "w", encoding="utf-8", errors="surrogateescape", newline="") if args.output else None  # noqa: SIM115
    with file or nullcontext(sys.stdout) as out:
        errors = write_rows(rows, out, as_jsonl)
    if passed_over:
        runtime.log(folders.passed_over_note(passed_over))
    if errors:
        runtime.log(f"{errors} files could not be read; their rows say why, under `error`")
    return 1 if errors else 0


if __name__ == "__main__":
    with explained():
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
        sys.exit(main(ARGS))
