"""Label images: one row for each file, in sorted order. The exit status is 1 if any file could not be read.

python predict.py runs/pets new_photos/ one_more.jpg
python predict.py runs/pets new_photos/ --topk 3 --format jsonl -o labels.jsonl
python predict.py runs/pets new_photos/ --unfamiliar --min-probability 0.8 --sort-into sorted
torchrun --nproc-per-node gpu predict.py runs/pets paths.csv -o labels.csv

An ONNX file is run without torch.
"""

import csv
import gc
import heapq
import io
import json
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from plainfit.downloads import conversion_advice
from plainfit.errors import UserError, optional_import, reporting_errors
from plainfit.files import forget_outputs, writing_output
from plainfit.imaging import folders, images
from plainfit.imaging.images import configure_process
from plainfit.job.process import CORES, RANK, WORLD_SIZE
from plainfit.logs import log, progress_bar
from plainfit.models import exported, patch_maps, prediction_files
from plainfit.options import arguments, rules
from plainfit.options.options import Config, input_files
from plainfit.pages import decisions
from plainfit.scores import answers
from plainfit.scores.answers import Answering
from plainfit.tables import label_tables
from plainfit.tables.table_cells import safe_path, safe_text

Row = dict[str, Any]

MOST_COUNTED = 100_000  # images; the progress bar of more has no total
FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files, folders to search, and tables of paths")
    parser.add_argument("--topk", type=arguments.as_argument(rules.count), default=1, help="labels for each image")
    parser.add_argument("--format", choices=["csv", "jsonl", "json"], help="default: by the ending of FILE, or csv")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: stdout")
    unsure_help = "add the column `unsure`, true where the probability is below P"
    parser.add_argument("--min-probability", metavar="P", type=arguments.as_argument(rules.share), help=unsure_help)
    arguments.add_threshold(parser)
    parser.add_argument("--all-probabilities", action="store_true", help="add a column p_<class> for each class")
    parser.add_argument(
        "--unfamiliar", action="store_true", help="add the column `unfamiliar`: unlike any training image"
    )
    parser.add_argument("--explain", metavar="DIR", help="save each image with a heat map of what decided it")
    parser.add_argument("--embeddings", metavar="FILE.npz", help="save `paths` and their `features`")
    parser.add_argument("--sort-into", metavar="DIR", help="copy the images into a folder for each label")
    parser.add_argument("--review", metavar="FILE.html", help="write a page on which to check and correct the guesses")
    arguments.add_inference_flags(parser)
    arguments.add_flags(parser, ["cache_dir"])
    arguments.add_flags(parser.add_argument_group("a table of paths"), ["path_column", "image_dir"])
    return arguments.parse(parser, argv)


def image_paths(args: Config, passed_over: Counter[str]) -> Iterator[str]:
    """Sorted, each once, and without ever holding all of a folder's."""

    def paths_in(path: str) -> Iterator[str]:
        if os.path.isdir(path):
            outputs = [folder for folder in (args.explain, args.sort_into) if folder]
            return outside_of(outputs, path, folders.walk(path, passed_over))
        if folders.is_table(path):
            return iter(sorted(label_tables.listed_paths(path, args), key=folders.sort_key))
        return iter([path])

    if missing := [path for path in args.paths if not os.path.lexists(path)]:
        raise UserError(f"{missing[0]} does not exist")
    return (path for path, _ in groupby(heapq.merge(*map(paths_in, args.paths), key=folders.sort_key)))


def outside_of(outputs: list[str], folder: str, paths: Iterator[str]) -> Iterator[str]:
    """A folder's `paths`, without those in a folder below it that this command writes to."""
    inside = []
    for output in outputs:
        real_output, real_folder = Path(output).resolve(), Path(folder).resolve()
        if real_output == real_folder:
            raise UserError(
                f"{output} cannot both be searched for images and receive the results. Name another folder."
            )
        if real_output.is_relative_to(real_folder):
            inside.append(os.path.join(folder, real_output.relative_to(real_folder), ""))
            if real_output.exists():
                log(f"Note: the images in {output} are not labelled, as this command writes there")
    return (path for path in paths if not path.startswith(tuple(inside)))


def label_columns(model: Answering, probabilities: np.ndarray, topk: int) -> dict[str, list]:
    if model.thresholds is not None:
        found = answers.answers(probabilities, model)
        return {"labels": [labels for labels, _ in found], "probabilities": [rounded(each) for _, each in found]}
    names, ranked = (
        answers.label_names(model),
        answers.ranked_labels(probabilities, topk, answers.numbered_thresholds(model)),
    )
    columns: dict[str, list] = {}
    for rank, (labels, chances) in enumerate(
        zip(ranked.T, np.take_along_axis(probabilities, ranked, 1).T, strict=True), 1
    ):
        suffix = f"_{rank}" if rank > 1 else ""
        columns["label" + suffix] = [names[label] for label in labels.tolist()]
        columns["probability" + suffix] = rounded(chances.tolist())
    return columns


def rounded(probabilities: list[float]) -> list[float]:
    return [round(probability, 6) for probability in probabilities]


def open_model(args: Config, paths: Iterator[str]) -> tuple[Answering, Iterator[tuple]]:
    """The model, and its batches: (paths, why some were unreadable, the others' probabilities, further columns)."""
    if exported.is_onnx(args.weights) and (args.unfamiliar or args.embeddings):
        raise UserError("--unfamiliar and --embeddings need the run's checkpoint, and not its ONNX file")
    if exported.is_onnx(args.weights) and WORLD_SIZE == 1 and not args.profile:
        model = answers.as_asked(exported.load(args.weights, args, args.device), args)
        threads = CORES if args.workers is None else max(1, args.workers)
        batches = model.run(paths, str, args.batch_size, threads, args.flip)
        return model, ((*batch, patch_maps.column(model, *batch) if args.explain else {}) for batch in batches)

    if "torch" not in sys.modules:
        gc.disable()  # until runtime.start: these imports make a million objects, and no garbage
    optional_import("timm", "torch torchvision timm")
    from plainfit.features import prediction

    classifier, settings = prediction.start(args, image_paths(args, Counter()))
    return classifier, prediction.batches_of(classifier, paths, settings, args)


def rows_of(model: Answering, batches: Iterator[tuple], args: Config) -> Iterator[Row]:
    """One for each path, all with the same keys."""
    for paths, errors, probabilities, extras in batches:
        columns = label_columns(model, probabilities, args.topk)  # each has a value for every readable image
        if args.min_probability is not None:
            columns["unsure"] = [probability < args.min_probability for probability in columns["probability"]]
        columns |= extras
        if args.all_probabilities:  # in significant digits, so that unlikely classes can still be ranked
            for name, chances in zip(model.classes, probabilities.T.tolist(), strict=True):
                columns[f"p_{name}"] = [float(f"{chance:.6g}") for chance in chances]
        if args.review:
            columns["chances"] = list(probabilities)
        values = zip(*columns.values(), strict=True)
        for path in paths:
            own = dict.fromkeys(columns) if path in errors else dict(zip(columns, next(values), strict=True))
            yield {"path": path, **own, "error": errors.get(path)}


def csv_cell(key: str, value: Any) -> Any:
    if isinstance(value, list):
        value = "|".join(map(str, value))
    if isinstance(value, str):
        return safe_path(value) if key == "path" else safe_text(value)
    return str(value).lower() if isinstance(value, bool) else value


def write_rows(rows: Iterator[Row], out: TextIO, form: str, total: int | None) -> int:
    """Returns the number of rows with an error."""
    writer, errors = csv.writer(out, lineterminator="\n"), 0
    for number, row in enumerate(rows if out.isatty() else progress_bar("Labelling", total, rows, unit="img")):
        is_first = number == 0
        if form == "json":
            out.write(("[\n" if is_first else ",\n") + json.dumps(row))
        elif form == "jsonl":
            out.write(json.dumps(row) + "\n")
        else:
            if is_first:
                writer.writerow(row.keys())
            writer.writerow(csv_cell(key, value) for key, value in row.items())
        out.flush()
        errors += row["error"] is not None
    out.write("\n]\n" if form == "json" else "")
    return errors


def write_all(rows: Iterator[Row], args: Config, labels: list[str], total: int | None) -> int:
    """Returns the number of rows with an error."""
    if args.embeddings or args.explain or args.sort_into:
        rows = prediction_files.saving(rows, labels, args.paths, args.embeddings, args.explain, args.sort_into)
    form = args.format or FORMATS.get(Path(args.output or "rows.csv").suffix.lower())
    if not form:
        log(f"Writing {args.output} as CSV. --format chooses another form.")
    if not args.output:
        return write_rows(rows, sys.stdout, form or "csv", total)
    is_pipe = os.path.exists(args.output) and not os.path.isfile(args.output)
    is_stream = is_pipe or args.output.startswith(("/dev/std", "/dev/fd/"))
    path = Path(args.output if is_stream else os.path.realpath(args.output))
    forget_outputs(input_files(args), path.parent)
    with path.open("ab") if is_stream else writing_output(path) as file:
        out = io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape", newline="")
        errors = write_rows(rows, out, form or "csv", total)
        out.detach()
    return errors


def main(args: Config) -> int:
    configure_process()
    if args.output and (images.is_image(args.output) or args.output.endswith((".pth", ".onnx", ".safetensors"))):
        raise UserError(f"-o {args.output} would write rows over an image or a model. Name a .csv or .jsonl file.")
    if args.output and not Path(args.output).parent.is_dir():
        raise UserError(f"the folder of {args.output} does not exist")
    for flag, file, ending in (("--embeddings", args.embeddings, ".npz"), ("--review", args.review, ".html")):
        if file and not (file.lower().endswith(ending) and Path(file).parent.is_dir()):
            raise UserError(f"{flag} must name an {ending} file in a folder that exists, not {file}")
    passed_over: Counter[str] = Counter()
    paths = image_paths(args, passed_over)
    if (first := next(paths, None)) is None:
        outside = " outside the folders that this command writes to" if args.explain or args.sort_into else ""
        raise UserError(f"found no images in {', '.join(args.paths)}{outside}. {conversion_advice(args.paths[0])}")
    if args.sort_into and RANK == 0:
        prediction_files.refuse_mixing(image_paths(args, Counter()), Path(args.sort_into), args.paths)
    listed = [first, *islice(paths, MOST_COUNTED)]
    model, batches = open_model(args, chain(listed, paths))
    if args.explain and exported.is_onnx(args.weights) and not model.good_class:
        raise UserError("--explain needs the run's checkpoint, or a model of good parts that this release has exported")
    if not args.pixel_range:
        images.refuse_other_range(model.preprocess.pixel_range, listed[:: len(listed) // 32 + 1])
    if model.thresholds is not None and (args.topk > 1 or args.min_probability is not None):
        raise UserError(
            "--topk and --min-probability do not work with several labels an image. "
            "Use --all-probabilities, or --threshold CLASS=P."
        )
    if RANK > 0:
        deque(batches, maxlen=0)  # works through them, and keeps none
        return 0
    rows, names = rows_of(model, batches, args), answers.label_names(model)
    if args.review:
        rows = decisions.saving_review(rows, Path(args.review), names, model.thresholds)
    errors = write_all(rows, args, names, len(listed) if len(listed) <= MOST_COUNTED else None)
    if passed_over:
        log(folders.passed_over_note(passed_over))
    if errors:
        log(f"{errors} files could not be read; their rows say why, under `error`")
    return 1 if errors else 0


if __name__ == "__main__":
    with reporting_errors():
        if hasattr(sys.stdout, "reconfigure"):  # a notebook's has none
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        sys.exit(main(parse_args()))
