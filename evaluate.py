"""Score a model on a labelled set: class folders, a CSV file, tar shards or torch/<name>.

python evaluate.py runs/pets photos/val
python evaluate.py runs/pets photos/val --json --output-dir scores
python evaluate.py runs/pets photos/test --against runs/pets_earlier
torchrun --nproc-per-node 2 evaluate.py resnet18.a1_in1k imagenet/val
"""

import gc
from collections.abc import Sequence

from plainfit.errors import UserError, optional_import, reporting_errors
from plainfit.options import arguments, rules
from plainfit.options.options import Config, completed, input_files, updated


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = arguments.model_parser(__doc__)
    parser.add_argument("data", metavar="DIR", help="the labelled images")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument(
        "--output-dir", metavar="DIR", help="write metrics.json, confusion.csv, mistakes.csv, report.html"
    )
    parser.add_argument(
        "--target-recall",
        metavar="CLASS=PERCENT",
        type=arguments.class_and_number(rules.number(float, 1, 100, above=True)),
        help="find the threshold that catches this share of a class, and say what it costs",
    )
    arguments.add_threshold(parser)
    against_help = "also score these models, and compare each with the first, image by image"
    parser.add_argument("--against", metavar="OTHER", nargs="+", action="extend", default=[], help=against_help)
    arguments.add_inference_flags(parser)
    arguments.add_flags(parser.add_argument_group("the data"), arguments.SOURCE_OPTIONS)
    return arguments.parse(parser, argv)


if __name__ == "__main__":
    with reporting_errors():
        ARGS = parse_args()
        gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage
        optional_import("timm", "torch torchvision timm")

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.data import shards
from plainfit.data.cache_folder import entry_path
from plainfit.data.checks import refuse_if_many_are_lost
from plainfit.data.image_set import Source, fingerprint, refuse_other_images
from plainfit.data.image_table import TEST, ImageTable
from plainfit.data.layouts import (
    TRAIN_NAMES,
    as_one_class,
    in_classes,
    listed_classes,
    read_for_evaluation,
    with_classes,
)
from plainfit.data.sources import own_table
from plainfit.errors import abbreviate
from plainfit.features.prediction import evaluate_set
from plainfit.files import forget_outputs, remove_output, write_output
from plainfit.imaging import folders
from plainfit.imaging.images import configure_process, refuse_other_range
from plainfit.job import ranks, runtime
from plainfit.job.process import RANK
from plainfit.logs import log
from plainfit.models import checkpoint, loading
from plainfit.models.models import Classifier
from plainfit.names import JOINER, loosely
from plainfit.pages import report
from plainfit.recipes.views import spread_sample
from plainfit.scores import answers, comparison, metrics, thresholds
from plainfit.scores.exclusions import AGREEMENT, exclusions_in_words
from plainfit.scores.label_kinds import AnyScores
from plainfit.similarity.search import sharing
from plainfit.splits.new_images import groups_of, standing_before
from plainfit.tables import label_tables
from plainfit.tables.table_cells import csv_bytes, safe_path, safe_text

COLUMNS = ["precision", "recall", "f1", "support", "specificity", "auc", "recall_interval"]
COLUMNS += ["average_precision", "threshold"]
CHECKED = "Within this set, only identical files were looked for. audit.py checks for more."
TITLES = {"support": "images", "recall_interval": "recall, 95% interval", "average_precision": "average precision"}


def grouping_of(run: dict[str, Any]) -> dict[str, Any]:
    return {key: run.get(key) for key in ("group_column", "group_pattern")}


def open_set(args: Config, own: Classifier | None) -> ImageTable:
    run = own.trained_with if own else {}
    args = updated(args, multi_label=own.multi_label if own else args.multi_label, **grouping_of(run))
    if inherited := options_of_run_that_fit(args, run, own.classes if own else []):
        log(f"As in the run: {', '.join(f'{key} {value}' for key, value in inherited.items())}")
    table = read_for_evaluation(args.data, updated(args, **inherited))
    if args.class_map:
        table = in_classes(table, listed_classes(args.class_map, table), drop_others=True)
    return table.take(table.rows(TEST))


def options_of_run_that_fit(args: Config, run: dict[str, Any], classes: list[str]) -> dict[str, Any]:
    """A table is read by the run's columns if it has them. The run's label pattern serves if the set has no labels of
    its own. Its image folder serves only if the images are not found without, since a test table's ids may well fit
    the training images too."""
    keys = ("path_column", "label_column", "label_pattern", "image_dir")
    offered = {key: run[key] for key in keys if run.get(key) and not getattr(args, key)}
    if shards.is_shards(args.data):
        return {key: value for key, value in offered.items() if key.endswith("_column")}
    if offered and os.path.isdir(args.data):
        names = {loosely(entry.name) for entry in folders.visible(args.data)}
        is_labelled = names & set(map(loosely, classes)) or own_table(args.data, completed(args))
        return {} if is_labelled or "label_pattern" not in offered else {"label_pattern": offered["label_pattern"]}
    if not (offered and folders.is_table(args.data) and os.path.isfile(args.data)):
        return {}
    table, fitting = label_tables.open_with_fitting_options(args.data, completed(args, **offered))
    with suppress(UserError):
        label_tables.images_of(table, completed(args), excluded=None)
        offered.pop("image_dir", None)
    return {key: value for key, value in offered.items() if getattr(fitting, key)}


def aligned(rows: list[list[str]], text_columns: list[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padders = [str.ljust if column in text_columns else str.rjust for column in range(len(widths))]
    padded = ([pad(cell, width) for pad, cell, width in zip(padders, row, widths, strict=True)] for row in rows)
    return ["  ".join(cells).rstrip() for cells in padded]


def as_comparison(compared: list[comparison.ComparedModel], differences: list[dict[str, Any]]) -> str:
    lines = aligned(comparison.table_rows(compared, differences), text_columns=[0, 1, 5])
    lines += comparison.findings(compared, differences)
    first = compared[0].scores
    lines += [AGREEMENT] if first.exclusions.is_agreement else []
    return "\n".join(lines + thresholds.advice(first))


def as_table(scores: AnyScores) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, list):
            return "{:.1f} to {:.1f}".format(*value)
        if isinstance(value, float):
            return f"{value:.2f}"
        return "-" if value is None else str(value)

    keys = [key for key in COLUMNS if key in scores.per_class[scores.classes[0]]]
    rows = [["class", *(TITLES.get(key, key) for key in keys)]]
    rows += [[name, *(cell(row[key]) for key in keys)] for name, row in scores.per_class.items() if row["support"]]
    lines = aligned(rows, text_columns=[0])
    lines.append(f"\n{scores.count} images" + (f", and {len(scores.skipped)} skipped" if scores.skipped else ""))
    lines += summary(scores)
    if words := exclusions_in_words(scores.as_json()):
        lines.append(words)
    return "\n".join(lines + thresholds.advice(scores))


def summary(scores: AnyScores) -> list[str]:
    if not isinstance(scores, metrics.Scores):
        return [
            f"mean average precision {scores.map:.2f}%; guessing gives {scores.baseline_map:.2f}%",
            f"micro F1 {scores.micro_f1:.2f}%, macro F1 {scores.macro_f1:.2f}%, loss {scores.loss:.4f}",
        ]
    low, high = metrics.interval_of(vars(scores))
    top5 = f", top-5 {scores.top5:.2f}%" if scores.top5 is not None else ""
    auc = f", AUC {scores.auc:.2f}%" if scores.auc is not None else ""
    title = "training top-1" if scores.exclusions.is_training_score else "top-1"
    return [
        f"{title} {scores.top1:.2f}% (95% interval {low:.1f} to {high:.1f}){top5}",
        f"always guessing the commonest class gives {scores.baseline_top1:.2f}%",
        f"balanced accuracy {scores.balanced_accuracy:.2f}%, macro F1 {scores.macro_f1:.2f}%{auc}",
        f"loss {scores.loss:.4f}, calibration error {scores.ece:.2f} points at temperature {scores.temperature:.2f}",
    ]


def confusion_rows(scores: metrics.Scores) -> list[list]:
    names = [safe_text(name) for name in scores.classes]
    if len(names) > metrics.MOST_DENSE_CLASSES:
        return [["true", "predicted", "images"], *([names[a], names[b], n] for a, b, n in scores.confused_pairs())]
    return [["true \\ predicted", *names], *([name, *row] for name, row in zip(names, scores.confusion(), strict=True))]


def write_outputs(
    folder: Path, scores: AnyScores, title: str, options: dict, copies: list[tuple[str, str]], heat_maps: Sequence
) -> None:
    mistakes: list[list] = [["path", "label", "predicted", "probability"]]
    mistakes += [
        [safe_path(wrong.path), safe_text(wrong.label), safe_text(wrong.predicted), f"{wrong.probability:.6f}"]
        for wrong in scores.mistakes
    ]
    page = report.page(title, report.scores_sections(scores, heat_maps), scores.skipped, options, (), copies, CHECKED)
    if isinstance(scores, metrics.Scores):
        write_output(folder / "confusion.csv", csv_bytes(confusion_rows(scores)))
    write_output(folder / "mistakes.csv", csv_bytes(mistakes))
    write_output(folder / "report.html", page)


def make_folder(output_dir: str | None) -> None:
    if output_dir and Path(output_dir, "checkpoint.pth").exists():
        raise UserError(f"{output_dir} is a run folder with its own report. Choose another --output-dir.")
    if output_dir:
        Path(output_dir).mkdir(parents=True, exist_ok=True)


def write_folder(args: Config, classifier: Classifier, source: Source, scores: AnyScores) -> None:
    defaults = vars(parse_args(["MODEL", "DIR"]))
    options = {key: value for key, value in vars(args).items() if value != defaults[key]}
    identical = sharing((content, row) for row, content in enumerate(source.content_hashes.tolist()) if content)
    conflicts = [rows for rows in identical if len(set(map(source.label_names, rows))) > 1]
    copies = [(" = ".join(source.names[row] for row in rows[:4]), "one file under two labels") for rows in conflicts]
    heat_maps = report.heat_maps_of_mistakes(classifier, scores)
    forget_outputs(input_files(args), Path(args.output_dir))
    write_outputs(Path(args.output_dir), scores, f"{args.weights} on {source.location}", options, copies, heat_maps)
    log(f"Wrote {Path(args.output_dir, 'report.html')}, with the metrics and mistakes beside it")


def is_training_part(source: Source, trained_with: dict[str, Any]) -> bool:
    """For a model that does not remember its images, but knows where they were."""
    data, place = trained_with.get("data"), Path(source.location).absolute()
    return bool(data) and (str(place) == data or (str(place.parent) == data and place.name.lower() in TRAIN_NAMES))


def list_of_lost(args: Config, source: Source) -> Path:
    return Path(args.output_dir, "unreadable.csv") if args.output_dir else entry_path(args, fingerprint(source), ".csv")


def watched_class(name: str, classifier: Classifier) -> int:
    """The promise of --target-recall is for that one threshold, on the model as predict.py runs it."""
    label = arguments.class_number(name, classifier.classes)
    if isinstance(classifier.model, loading.Merged):
        raise UserError(
            "--target-recall needs the model's own classes, and --amend merges them. Train on the merged ones."
        )
    if others := classifier.set_thresholds.keys() - {classifier.classes[label]}:
        raise UserError(
            f"the threshold for {abbreviate(others)} could take images of {name} away. Choose one threshold alone."
        )
    return label


def in_like_terms(args: Config, location: str, classifier: Classifier, table: ImageTable) -> tuple[Classifier, Source]:
    """So that the model's classes and the set's can be matched by name. Each image gets its standing."""
    run, good = classifier.trained_with, classifier.good_class
    table = as_one_class(table, good, *set(classifier.classes) - {good}) if good else table
    cfg, file = completed(args, **grouping_of(run)), str(checkpoint.file_of_model(Path(location)))
    standing, knows_leaks = ranks.on_rank_0(lambda: standing_before(table, classifier.trained_on, file, run, cfg))
    groups = ranks.on_rank_0(lambda: groups_of(table, file, run, cfg))
    source = replace(table.source(table.rows(TEST)), standing=standing, knows_leaks=knows_leaks, groups=groups)
    if good:
        return classifier, source
    source = replace(source, classes=loading.imagenet_ids(source.classes, classifier))
    return loading.with_merged_classes(classifier, table.merged, source.classes), source


def among(classifier: Classifier, other: Classifier) -> Classifier:
    """The model, held to the classes that the other knows too."""
    known = set(map(loosely, other.classes))
    kept = [at for at, name in enumerate(classifier.classes) if loosely(name) in known]
    if len(kept) == len(classifier.classes) or len(kept) < 2:
        return classifier
    lists = {key: getattr(classifier, key) for key in ("classes", "descriptions", "thresholds")}
    lists["kept_outputs"] = classifier.kept_outputs or list(range(len(classifier.classes)))
    shared: dict[str, Any] = {key: values and [values[at] for at in kept] for key, values in lists.items()}
    held = replace(classifier, **shared)
    held.set_thresholds = {name: p for name, p in classifier.set_thresholds.items() if name in held.classes}
    return held


def compare_with(
    args: Config, location: str, table: ImageTable, first: Classifier, source: Source, first_scores: AnyScores
) -> tuple[comparison.ComparedModel, dict[str, Any], list[comparison.Outcome]]:
    """Both models get the images of the classes that both know, and choose among those classes."""
    own = loading.saved_by_us(updated(args, weights=location, model=None, model_kwargs={}))
    other = own or loading.from_elsewhere(updated(args, weights=location), table.classes)
    if other.multi_label != table.multi_label:
        raise UserError(f"of {args.weights} and {location}, only one gives several labels an image")
    trained_with = other.trained_with
    other, settings = loading.prepare(other, args, "evaluate")
    other, other_source = in_like_terms(args, location, other, table)
    good_classes = [model.good_class for model in (first, other) if model.good_class]

    def answers_of(model: Classifier, images: Source) -> tuple[AnyScores, dict[str, str | None]]:
        try:
            known = with_classes(images, model.classes, drop_others=True)
        except UserError as error:
            raise UserError(f"--against {location}: {error}") from None
        scores = first_scores if model is first else evaluate_set(model, known, settings, cache_dir=args.cache_dir)
        return scores, comparison.wrong_answers(scores, known.names)

    held = first if good_classes else among(first, other)
    ours = answers_of(held, source)[1]
    other_scores, theirs = answers_of(other if good_classes else among(other, first), other_source)
    groups = next((own.groups for own in (source, other_source) if own.groups is not None), np.arange(len(source)))

    def is_wrong(answer: str | None, label: str) -> bool:
        """Beside a model of good parts, the question is only whether a part is good."""
        return answer is not None and (not good_classes or loosely(good_classes[0]) in map(loosely, (answer, label)))

    outcomes = []
    for row, name in enumerate(source.names):
        if name in ours and name in theirs:
            label = JOINER.join(source.label_names(row))
            answer = ours[name] if is_wrong(ours[name], label) else None
            outcomes.append(
                comparison.Outcome(name, label, int(groups[row]), answer, not is_wrong(theirs[name], label))
            )
    figures = comparison.difference(location, outcomes)
    if held is not first:  # in use, a new class may take the images of an old one
        in_use = comparison.wrong_answers(first_scores, source.names)
        outcomes = [each._replace(wrong_answer=in_use.get(each.path)) for each in outcomes]
        figures["with_new_classes"] = comparison.figures_of(outcomes)
        figures["worse_classes"] = comparison.difference(location, outcomes)["worse_classes"]
    known = set(map(loosely, first.classes))
    figures["missing_classes"] = [] if good_classes else [name for name in other.classes if loosely(name) not in known]
    lost = [each for each in outcomes if each.wrong_answer is not None and each.other_is_right]
    return comparison.ComparedModel(location, trained_with, other.set_thresholds, other_scores), figures, lost


def main(args: Config) -> None:
    configure_process()
    own = loading.saved_by_us(args)
    table = open_set(args, own)
    classifier, settings = loading.prepare(own or loading.from_elsewhere(args, table.classes), args, "evaluate")
    if args.multi_label and not classifier.multi_label:
        raise UserError(f"{args.weights} gives one label an image. Drop --multi-label, or train a model with it.")
    if args.target_recall and classifier.multi_label:
        raise UserError(
            "--target-recall does not work with several labels an image. The table has each label's threshold."
        )
    refuse_other_images({"scored": table.source(table.rows(TEST))})
    classifier, source = in_like_terms(args, args.weights, classifier, table)
    classifier = answers.with_thresholds(classifier, args.threshold)
    source = with_classes(source, classifier.classes)
    if not args.pixel_range:
        sample = map(source.read, spread_sample(source, 32, seed=0))
        ranks.on_rank_0(lambda: refuse_other_range(classifier.preprocess.pixel_range, sample))
    if os.path.basename(args.data) == "val_split.csv" and own and own.trained_with.get("split", {}).get("guesses"):
        source.has_only_guesses = not table.is_corrected
    watched = watched_class(args.target_recall[0], classifier) if args.target_recall else None
    ranks.on_rank_0(lambda: make_folder(args.output_dir))
    scores = evaluate_set(classifier, source, settings, watched=watched, cache_dir=args.cache_dir)
    if scores.exclusions.trained_on is None and is_training_part(source, classifier.trained_with):
        scores.exclusions.is_training_score = True
    others = [other for other in args.against if os.path.realpath(other) != os.path.realpath(args.weights)]
    about = own.trained_with if own else {}
    compared = [comparison.ComparedModel(args.weights, about, classifier.set_thresholds, scores)]
    differences, lost_images = [], [["path", "label", "predicted", "against"]]
    for other in others:
        if os.path.isdir(other) and not checkpoint.file_of_model(Path(other)).exists():
            log(f"Note: {other} holds no model yet, so it is not compared")
        else:
            model, figures, outcomes = compare_with(args, other, table, classifier, source, scores)
            compared.append(model)
            differences.append(figures)
            lost_images += [
                [safe_path(each.path), *map(safe_text, (each.label, each.wrong_answer or "", other))]
                for each in outcomes
            ]
    runtime.finish()
    if RANK != 0:
        return
    for name, reason in scores.skipped.items():
        log(f"Skipped {name}: {reason}")
    lost = {row: scores.skipped[name] for row, name in enumerate(source.names) if name in scores.skipped}
    if lost:
        refuse_if_many_are_lost(source, lost, list_of_lost(args, source))
    if args.json and (words := exclusions_in_words(scores.as_json())):
        log(words)
    if isinstance(scores, metrics.Scores) and watched is not None:
        scores.target_recall = thresholds.at_recall(scores, args.target_recall[1]) | {"flip": args.flip}
    figures = scores.as_json()
    if classifier.set_thresholds:
        figures["thresholds"] = classifier.set_thresholds
        log(
            "The answers follow the threshold "
            f"{abbreviate(f'{name}={p:g}' for name, p in classifier.set_thresholds.items())}"
        )
    if args.against:
        figures["against"] = differences
    print(
        json.dumps(figures) if args.json else as_comparison(compared, differences) if args.against else as_table(scores)
    )
    if args.output_dir:
        write_folder(args, classifier, source, scores)
        write_output(Path(args.output_dir, "metrics.json"), json.dumps(figures).encode())
        if args.against:
            write_output(Path(args.output_dir, "lost.csv"), csv_bytes(lost_images))
        else:
            remove_output(Path(args.output_dir, "lost.csv"))


if __name__ == "__main__":
    with reporting_errors():
        main(ARGS)
