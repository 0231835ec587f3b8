"""Zero-shot: for images without labels, the model comes from the class names alone."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from plainfit.data import layouts, sources
from plainfit.data.cache import Pixels
from plainfit.data.image_set import Source, fingerprint, refuse_other_images, sample_rows
from plainfit.data.image_table import TRAIN, ImageTable
from plainfit.data.layouts import in_classes
from plainfit.data.sources import Exclusion
from plainfit.errors import UserError, abbreviate, quoted
from plainfit.features import class_names, unfamiliar
from plainfit.features.extraction import features_of
from plainfit.files import remove_output
from plainfit.imaging import folders
from plainfit.job import ranks
from plainfit.logs import log
from plainfit.models import checkpoint, hub, inference, loading, models
from plainfit.models.backbones import traits_of
from plainfit.models.models import Classifier
from plainfit.names import LEAVE_OUT, NO_LABEL, SET_APART, SPLIT_NAMES, loosely
from plainfit.options import options as config
from plainfit.options.moved_paths import relocated
from plainfit.options.options import DEFAULTS, Config, updated
from plainfit.recipes.views import with_pixel_range
from plainfit.runs import ending, resuming, run_folder, run_table
from plainfit.runs.run_report import Outcome
from plainfit.runs.run_state import Progress
from plainfit.splits.splits import Splits
from plainfit.tables import label_tables
from plainfit.tables.class_lists import class_lines, read_class_map
from plainfit.tables.table_cells import read_table

NAME_WEIGHT = 100  # on the cosine, as SigLIP was trained
# Some names fit every image a little better than others, and the set's mean shows which. Taking all of it away
# would also hide that a set is mostly of one class.
MEAN_REMOVED = 0.5
MOST_IMAGES = 10_000  # for that mean. Their features are kept, so predict.py need not compute them again.
MOST_FAMILIAR = 1000
NEGATION = re.compile(r"\b(not|non|without|except|no(?![.\s]*\d))\b|n['\u2019]t\b", re.IGNORECASE)
OWN_OPTIONS = {
    "data",
    "output_dir",
    "model",
    "class_map",
    "exclude",
    "test_path",
    "seed",
    "device",
    "cache",
    "cache_dir",
}


def is_unlabelled(cfg: Config) -> bool:
    """A folder with nothing that labels its images. Given class names, its folders may have any other names."""
    if cfg.label_pattern or cfg.train_split or not os.path.isdir(cfg.data):
        return False
    lists = [read_class_map(cfg.class_map), read_class_map(cfg.class_map, known=[])] if cfg.class_map else []
    classes = {loosely(name) for names in lists for name in names}
    if (table := sources.own_table(cfg.data, cfg)) and (not classes or may_label(table, classes, cfg)):
        return False
    below = folders.path_below([cfg.data])
    places = {tuple(below(path).split("/")[:-1]) for path in folders.walk(cfg.data, Counter())}
    if not classes:
        return places == {()}
    for place in places:
        below_split = place[1:] if place and loosely(place[0]) in SPLIT_NAMES else place
        if below_split and loosely(below_split[0]) in classes:
            return False
    refuse_hidden_labels(cfg, places, classes)
    return bool(places)


def may_label(table: str, classes: set[str], cfg: Config) -> bool:
    """A list of photographers does not."""
    if label_tables.holds_labels(table, cfg, by_name=True):
        return True
    return any(loosely(cell) in classes for row in read_table(table, cfg.path_column).rows for cell in row)


def refuse_hidden_labels(cfg: Config, places: set[tuple[str, ...]], classes: set[str]) -> None:
    """Class folders that lie further down, or whose names are in the plural, still give labels."""
    forms = {form: name for name in classes for form in (name, f"{name}s", f"{name}es", name.removesuffix("s"))}
    forms |= {f"{name[:-1]}ies": name for name in classes if name.endswith("y")}
    found = {
        forms[loosely(name)]: Path(cfg.data, *place[: depth + 1])
        for place in sorted(places)
        for depth, name in enumerate(place)
        if loosely(name) in forms
    }
    if len(found) > 1:
        raise UserError(
            f"folders such as {abbreviate(found.values(), 2)} seem to label the images. To train on them, give "
            f"--data {quoted(next(iter(found.values())).parent)}, and list their exact names in {cfg.class_map}. "
            "If they are no labels, rename them."
        )


def refuse_misreadable(class_map: str) -> None:
    for name, description in class_lines(class_map, known=[]):
        if re.search(r"[,;\t]", name):
            raise UserError(f"{class_map}: '{name}' may be several classes. Write one a line, as 'name: description'.")
        if name.lower() in (LEAVE_OUT, *SET_APART):
            raise UserError(f"{class_map}: '{name}' is kept for images without a class. Call that class 'other'.")
        if NEGATION.search(re.sub(r"[-_]", " ", description or name)):
            raise UserError(
                f"{class_map}: the model cannot read a negation, as in '{description or name}'. "
                "Call that class 'other', or describe what its images do show, as 'name: description'."
            )


def open_unlabelled(cfg: Config) -> ImageTable:
    below = folders.path_below([cfg.data])
    with Exclusion(cfg.exclude) as exclusion:
        paths = (path for path in folders.walk(cfg.data, Counter()) if not exclusion.leaves_out(path, below(path)))
        unlabelled = sources.from_pairs((path, NO_LABEL) for path in paths)
    if not len(unlabelled):
        raise UserError(f"--exclude leaves no image in {cfg.data}")
    excluded = ImageTable.of_unused(dict.fromkeys(sorted(exclusion.left_out), "left out by --exclude"))
    return layouts.joined({TRAIN: replace(unlabelled, locations={TRAIN: cfg.data})}).followed_by(excluded)


def starts_from_names(cfg: Config) -> bool:
    return cfg.model == "auto" and bool(cfg.class_map) and is_unlabelled(cfg)


def with_stored_options(cfg: Config) -> Config:
    """If the folder holds a zero-shot model, an option that is left out keeps that run's value."""

    def stored() -> dict | None:
        folder = Path(cfg.output_dir)
        if (folder / "best.pth").exists() and not (folder / "checkpoint.pth").exists() and os.path.isdir(cfg.data):
            with suppress(UserError):
                best = checkpoint.read(folder)
                return {key: best["config"][key] for key in OWN_OPTIONS} if "pile" in best else None
        return None

    options = ranks.on_rank_0(stored)
    return resuming.with_stored_options(cfg, options) if options else cfg


def with_amendment_as_data(cfg: Config) -> Config:
    """Of an unlabelled set, only the images that --amend labels can train."""
    if not (cfg.amend and starts_from_names(cfg)):
        return cfg
    log(f"Only the images that --amend labels can train, so {cfg.amend[0]} takes the place of {cfg.data}")
    return updated(cfg, data=cfg.amend[0], amend=cfg.amend[1:])


def make_model(cfg: Config, device: torch.device) -> None:
    """Writes a run folder. Call this on every rank."""
    if cfg.multi_label:
        raise UserError("names alone give one label an image. Drop --multi-label, or label some images.")
    classes, table, folder = read_class_map(cfg.class_map, known=[]), open_unlabelled(cfg), Path(cfg.output_dir)
    unlabelled = table.source(table.rows(TRAIN))
    refuse_misreadable(cfg.class_map)
    if len(classes) < 2:
        raise UserError(f"{cfg.class_map} lists one class, and two are needed. Give each a line of its own.")
    if idle := sorted(config.changed(cfg).keys() - OWN_OPTIONS - {"amp"} - ({"epochs"} if not cfg.epochs else set())):
        log(f"Note: without labels nothing is trained, so these have no effect: {abbreviate(idle)}")
    log(f"{len(unlabelled)} images without labels in {cfg.data}, and {len(classes)} classes: {abbreviate(classes)}")
    options = {key: getattr(cfg, key) if key in OWN_OPTIONS else value for key, value in DEFAULTS.items()}
    made_from = {"images": fingerprint(unlabelled), "names": class_lines(cfg.class_map, [])}

    with run_folder.lock(folder):
        is_finished, splits = (
            ranks.on_rank_0(lambda: is_done(folder, made_from, cfg.seed)),
            splits_of(table, classes, cfg),
        )
        refuse_other_images({"unlabelled": unlabelled} | ({} if splits.test is None else {"test": splits.test}))
        ranks.refuse_differences({"class_map": made_from["names"]})
        ranks.on_rank_0(lambda: run_table.write(splits, folder))
        if not cfg.epochs:
            return log(f"Wrote {folder / 'images.csv'}. The same command without --epochs 0 makes the model.")
        if is_finished:
            log(f"{folder} is finished")
            ranks.on_rank_0(lambda: store_test_path(folder, cfg.data, cfg.test_path))
        else:
            ranks.on_rank_0(lambda: remove_output(folder / "test.json"))  # it describes a model that is gone
            classifier = from_names(updated(cfg, **options), classes, unlabelled, device)
            content = checkpoint.describe(classifier) | {"familiar": classifier.familiar, "pile": made_from}
            ranks.on_rank_0(lambda: checkpoint.save(content | {"epoch": 0, "config": options}, folder / "best.pth"))
        ranks.on_rank_0(lambda: run_folder.write_config(cfg))
        ending.finish(outcome_of_names(updated(cfg, **options), splits, device))
    log(f"The model is in {folder / 'best.pth'}. {'' if cfg.test_path else no_score(cfg)}")


def is_done(folder: Path, made_from: dict, seed: int) -> bool:
    if not any(folder.glob("*.pth")) and not (folder / "log.txt").exists():
        return False
    best = checkpoint.read(folder) if (folder / "best.pth").exists() else {}
    if best.get("pile") != made_from or best["config"]["seed"] != seed:
        raise UserError(f"{folder} holds a run of other images, names or seed. {resuming.start_afresh(folder)}")
    return True


def store_test_path(folder: Path, data: str, test_path: str | None) -> None:
    best = checkpoint.read(folder)
    if relocated(best["config"], str(folder), data)["test_path"] != test_path:
        remove_output(folder / "test.json")
        checkpoint.save(best | {"config": best["config"] | {"test_path": test_path}}, folder / "best.pth")


def from_names(cfg: Config, classes: list[str], unlabelled: Source, device: torch.device) -> Classifier:
    traits = traits_of(models.SIGLIP)
    hub.announce_downloads([traits.name])
    cfg = updated(cfg, model=traits.name, crop_mode=traits.crop_mode, freeze_backbone=True)
    texts = ranks.on_rank_0(lambda: class_names.text_vectors(cfg, traits, classes))  # first, as it may lack a package
    if alike := [name for name, twins in zip(classes, (texts @ texts.T > 0.9999).sum(1), strict=True) if twins > 1]:
        raise UserError(
            f"the model reads these classes alike: {abbreviate(alike)}. "
            f"Describe each in English in {cfg.class_map}, as 'name: description'."
        )

    classifier = loading.for_training(with_pixel_range(cfg, unlabelled), classes)[0]
    vectors = features_of_sample(cfg, classifier, unlabelled, device)
    head, weight = models.linear_head(classifier.model), NAME_WEIGHT * class_names.as_head(texts, vectors)
    assert head is not None
    head.load_state_dict({"weight": weight, "bias": -MEAN_REMOVED * weight @ vectors.mean(0)})
    some_vectors = vectors[:: (len(vectors) - 1) // MOST_FAMILIAR + 1]
    classifier.familiar = unfamiliar.among(some_vectors, groups=np.arange(len(some_vectors)))

    guesses = Counter(classes[label] for label in head(vectors).argmax(1).tolist())
    log(f"Guesses for {len(vectors)} images: {abbreviate(f'{name} {count}' for name, count in guesses.most_common())}")
    if unseen := [name for name in classes if name not in guesses]:
        log(f"Note: no image was taken for {abbreviate(unseen)}. If some should be, add a line 'name: description'.")
    return classifier


def features_of_sample(cfg: Config, classifier: Classifier, unlabelled: Source, device: torch.device) -> torch.Tensor:
    sample, backbone = unlabelled.subset(sample_rows(unlabelled, MOST_IMAGES, cfg.seed)), classifier.in_two_parts[0]
    settings = inference.default_settings(classifier, device)
    features = features_of(backbone, sample, settings, cfg)  # in float32, so that predict.py can use them
    pixels = Pixels(sample, classifier.preprocess.evaluation_view)
    for row in np.flatnonzero(~features.is_readable).tolist():
        log(f"Skipped {sample.names[row]}: {pixels.why_unreadable(row)}")
    if not features.is_readable.any():
        raise UserError(f"no image in {cfg.data} could be read")
    return features.readable()[1]


def no_score(cfg: Config) -> str:
    return (
        f"There is no score, as no image has a label. To get one, check the guesses with predict.py "
        f"{quoted(cfg.output_dir)} {quoted(cfg.data)} --review review.html, "
        "and give the labels.csv that it saves to evaluate.py or train.py."
    )


def splits_of(unlabelled: ImageTable, classes: list[str], cfg: Config) -> Splits:
    """No label is learnt, so no test image can leak."""
    table = unlabelled.changed(slice(None), label=()).without(unlabelled.rows(TRAIN), "no label")
    if cfg.test_path:
        test = layouts.read_for_evaluation(cfg.test_path, cfg)
        table = replace(table.followed_by(test), locations=table.locations | test.locations)
    return Splits(in_classes(table, classes, drop_others=True))


def outcome_of_names(cfg: Config, splits: Splits, device: torch.device) -> Outcome:
    about = f"This model was made from the class names alone. {'' if splits.test else no_score(cfg)}"
    return Outcome(cfg, device, splits, models.SIGLIP, Progress(data=[]), scores=None, why_unscored=about)
