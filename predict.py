"""Label images: one row for each file, in sorted order. The exit status is 1 if any file could not be read.

python predict.py runs/pets new_photos/ one_more.jpg
python predict.py runs/pets new_photos/ --topk 3 --format jsonl -o labels.jsonl
python predict.py runs/pets new_photos/ --unfamiliar --min-probability 0.8 --sort-into sorted
torchrun --nproc-per-node gpu predict.py runs/pets paths.csv -o labels.csv
"""

import gc
from collections.abc import Iterator, Sequence

from plainfit import arguments, rules
from plainfit.downloads import conversion_advice
from plainfit.errors import UserError, explained
from plainfit.options import Config, input_files


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files, folders to search, and tables of paths")
    parser.add_argument("--topk", type=arguments.as_argument(rules.count), default=1, help="labels for each image")
    parser.add_argument("--format", choices=["csv", "jsonl", "json"], help="default: by the ending of FILE, or csv")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: stdout")
    unsure_help = "add the column `unsure`, true where the probability is below P"
    parser.add_argument("--min-probability", metavar="P", type=arguments.as_argument(rules.share), help=unsure_help)
    parser.add_argument(
        "--threshold",
        metavar="CLASS=P",
        type=arguments.class_and_number(rules.share),
        action="append",
        help="answer CLASS exactly where its probability reaches P; evaluate.py --target-recall finds P",
    )
    parser.add_argument("--all-probabilities", action="store_true", help="add a column p_<class> for each class")
    parser.add_argument(
        "--unfamiliar", action="store_true", help="add the column `unfamiliar`: unlike any training image"
    )
    parser.add_argument("--explain", metavar="DIR", help="save each image with a heat map of what decided it")
    parser.add_argument("--embeddings", metavar="FILE.npz", help="save `paths` and their `features`")
    parser.add_argument("--sort-into", metavar="DIR", help="copy the images into a folder for each label")
    parser.add_argument("--review", metavar="FILE.html", help="write a page on which to check and correct the guesses")
    arguments.add_inference_flags(parser)
    arguments.add_flags(parser.add_argument_group("a table of paths"), ["path_column", "image_dir"])
    return arguments.parse(parser, argv)


if __name__ == "__main__":
    with explained():
        ARGS = parse_args()
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import csv
import heapq
import io
import json
import os
import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TextIO

import torch

from plainfit import agreement, ranks, runtime
from plainfit.errors import quoted
from plainfit.features import known_features
from plainfit.files import disown, writing_output
from plainfit.imaging import folders, images
from plainfit.imaging.images import configure_process
from plainfit.job import RANK, WORLD_SIZE
from plainfit.logs import log, progress_bar
from plainfit.models import classifiers, explain, inference, models
from plainfit.models.models import Classifier
from plainfit.outputs import prediction_files
from plainfit.pages import review_page
from plainfit.scores import label_kinds
from plainfit.tables import label_tables
from plainfit.tables.writing import safe_path, safe_text

Row = dict[str, Any]

FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
BATCHES_AT_A_TIME = 16  # under torchrun, from each rank


@dataclass(kw_only=True)
class Columns:
    """What a row holds."""

    topk: int = 1
    thresholds: dict[int, float] = field(default_factory=dict)  # by class number
    min_probability: float | None = None  # adds `unsure`
    all_probabilities: bool = False
    unfamiliar: bool = False
    features: bool = False
    heat_map: bool = False
    chances: bool = False  # of every class, for the review page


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


def ranked_labels(probabilities: torch.Tensor, topk: int, thresholds: dict[int, float]) -> torch.Tensor:
    """By probability; but a class with a threshold comes first if it reaches that, and otherwise never first."""
    if not thresholds:
        return probabilities.topk(topk).indices
    claim = probabilities.clone()
    for label, threshold in thresholds.items():
        claim[:, label] += torch.where(probabilities[:, label] >= threshold, 2, -2)
    return probabilities.scatter(1, claim.argmax(1, keepdim=True), 2).topk(topk).indices


def thresholds_of(classifier: Classifier, wanted: Columns) -> list[float] | None:
    """One for each class, if an image can have several labels."""
    return [wanted.thresholds.get(label, stored) for label, stored in enumerate(classifier.thresholds or [])] or None


def label_columns(classifier: Classifier, probabilities: torch.Tensor, wanted: Columns) -> dict[str, list]:
    names = classifier.label_names
    if thresholds := thresholds_of(classifier, wanted):
        answers = label_kinds.answers(probabilities, names, thresholds)
        return {"labels": [labels for labels, _ in answers], "probabilities": [rounded(each) for _, each in answers]}
    ranked = ranked_labels(probabilities, min(wanted.topk, len(names)), wanted.thresholds)
    columns: dict[str, list] = {}
    for rank, (labels, chances) in enumerate(zip(ranked.T, probabilities.gather(1, ranked).T, strict=True), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        columns["label" + suffix] = [names[label] for label in labels.tolist()]
        columns["probability" + suffix] = rounded(chances.tolist())
    return columns


def rounded(probabilities: list[float]) -> list[float]:
    return [round(probability, 6) for probability in probabilities]


def predict(
    classifier: Classifier, paths: Iterator[str], settings: inference.Settings, wanted: Columns
) -> Iterator[Row]:
    """One row for each path, all with the same keys."""
    entry = None if wanted.heat_map else known_features.entry_of(classifier, settings)
    needs_features = wanted.unfamiliar or wanted.features or entry
    network, head = classifier.in_two_parts if needs_features else (classifier, None)
    if wanted.heat_map:  # a copy, since heat maps put hooks on the model while other threads run it
        explained_model = models.optimized(classifier, settings.device, share_weights=True)
    batches = inference.batched(paths, settings.batch_size)
    if entry:
        results = known_features.run(network, batches, settings, entry)
    else:
        results = inference.run(network, batches, classifier.preprocess.evaluation_view, settings)
    for result in results:
        vectors = logits = result.logits
        if head and result.readable:
            logits = head(vectors)
        probabilities = classifier.calibrated(logits)
        columns = label_columns(classifier, probabilities, wanted)  # each has a value for every readable image
        if wanted.min_probability is not None:
            columns["unsure"] = [probability < wanted.min_probability for probability in columns["probability"]]
        if wanted.unfamiliar and classifier.familiar:
            columns["unfamiliar"] = classifier.is_unfamiliar(vectors) if result.readable else []
        if wanted.all_probabilities:  # in significant digits, so that unlikely classes can still be ranked
            for name, chances in zip(classifier.classes, probabilities.T.tolist(), strict=True):
                columns[f"p_{name}"] = [float(f"{chance:.6g}") for chance in chances]
        if wanted.chances:
            columns["chances"] = list(probabilities.numpy())
        if wanted.features:
            columns["features"] = list(vectors.numpy())
        if wanted.heat_map:
            answered = ranked_labels(probabilities, 1, wanted.thresholds)[:, 0].tolist()
            columns["heat_map"] = explain.overlays(explained_model, result.pixels, answered) if result.pixels else []
        values = zip(*columns.values(), strict=True)
        for path in result.keys:
            error = result.errors.get(path)
            own = dict.fromkeys(columns) if error else dict(zip(columns, next(values), strict=True))
            yield {"path": path, **own, "error": error}


def own_share(paths: Iterator[str], block: int) -> Iterator[str]:
    """The ranks take turns, a block at a time."""
    return (path for number, path in enumerate(paths) if number // block % WORLD_SIZE == RANK)


def from_all_ranks(rows: Iterator[Row], block: int) -> Iterator[Row]:
    """Undoes `own_share`."""
    while any(blocks := ranks.gather(list(islice(rows, block)))):
        yield from chain.from_iterable(blocks)


def csv_cell(key: str, value: Any) -> Any:
    if isinstance(value, list):
        value = "|".join(map(str, value))
    if isinstance(value, str):
        return safe_path(value) if key == "path" else safe_text(value)
    return str(value).lower() if isinstance(value, bool) else value


def write_rows(rows: Iterator[Row], out: TextIO, form: str) -> int:
    """Returns the number of rows with an error."""
    writer, errors = csv.writer(out, lineterminator="\n"), 0
    for number, row in enumerate(rows if out.isatty() else progress_bar("Labelling", None, rows, unit="img")):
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


def columns_for(args: Config, classifier: Classifier) -> Columns:
    if classifier.multi_label and (args.topk > 1 or args.min_probability is not None):
        raise UserError(
            "--topk and --min-probability do not work with several labels an image. "
            "Use --all-probabilities, or --threshold CLASS=P."
        )
    if (args.unfamiliar or args.embeddings or args.explain) and args.weights.lower().endswith(".onnx"):
        raise UserError("--unfamiliar, --embeddings and --explain need the run's checkpoint, and not its ONNX file")
    if args.unfamiliar and not classifier.familiar:
        raise UserError(
            "--unfamiliar needs the features of the model's training images, at the preprocessing that it was trained "
            f"with. To store them with it, run: python unfamiliar.py {quoted(args.weights)}"
        )
    thresholds = {arguments.class_number(name, classifier.classes): value for name, value in args.threshold or []}
    return Columns(
        topk=args.topk,
        thresholds=thresholds,
        min_probability=args.min_probability,
        all_probabilities=args.all_probabilities,
        unfamiliar=args.unfamiliar,
        features=bool(args.embeddings),
        heat_map=bool(args.explain),
        chances=bool(args.review),
    )


def write_all(rows: Iterator[Row], args: Config, labels: list[str]) -> int:
    """Returns the number of rows with an error."""
    if args.embeddings or args.explain or args.sort_into:
        rows = prediction_files.saving(rows, labels, args.paths, args.embeddings, args.explain, args.sort_into)
    form = args.format or FORMATS.get(Path(args.output or "rows.csv").suffix.lower())
    if not form:
        log(f"Writing {args.output} as CSV. --format chooses another form.")
    if not args.output:
        return write_rows(rows, sys.stdout, form or "csv")
    is_pipe = os.path.exists(args.output) and not os.path.isfile(args.output)
    is_stream = is_pipe or args.output.startswith(("/dev/std", "/dev/fd/"))
    path = Path(args.output if is_stream else os.path.realpath(args.output))
    disown(input_files(args), path.parent)
    with path.open("ab") if is_stream else writing_output(path) as file:
        out = io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape", newline="")
        errors = write_rows(rows, out, form or "csv")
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
    classifier, settings = classifiers.prepare(classifiers.for_inference(args), args, "predict")
    if WORLD_SIZE > 1:  # the ranks take turns along one list
        agreement.refuse_differences({"images": agreement.digest_of_files(image_paths(args, Counter()))})
    if args.sort_into:
        every_path = image_paths(args, Counter())
        ranks.on_rank_0(lambda: prediction_files.refuse_mixing(every_path, Path(args.sort_into), args.paths))
    block = BATCHES_AT_A_TIME * settings.batch_size
    paths = own_share(chain([first], paths), block)
    wanted = columns_for(args, classifier)
    rows = predict(classifier, paths, settings, wanted)
    rows = from_all_ranks(rows, block) if WORLD_SIZE > 1 else rows
    if RANK > 0:
        deque(rows, maxlen=0)  # works through them, and keeps none
    elif args.review:
        rows = review_page.saving(rows, Path(args.review), classifier.label_names, thresholds_of(classifier, wanted))
    errors = write_all(rows, args, classifier.label_names) if RANK == 0 else 0
    runtime.finish()
    if passed_over:
        log(folders.passed_over_note(passed_over))
    if errors:
        log(f"{errors} files could not be read; their rows say why, under `error`")
    return 1 if errors else 0


if __name__ == "__main__":
    with explained():
        if hasattr(sys.stdout, "reconfigure"):  # a notebook's has none
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        sys.exit(main(ARGS))
