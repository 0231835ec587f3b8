"""A pile of images without labels: its model comes from the class names alone."""

import os
from collections import Counter
from html import escape
from pathlib import Path

import numpy as np
import torch

import checkpoint
import classifiers
import config
import folders
import inference
import models
import report
import run_folder
import runtime
import scoring
import sources
import unfamiliar
from cache import Pixels
from config import Config
from errors import UserError, by_product, some
from extras.exclusion import Exclusion
from files import disown, write_output
from head_fit import feature_reader, sample_rows
from label_kinds import NO_LABEL, loosely
from layouts import open_for_evaluation
from models import Classifier
from runtime import log
from sources import Source
from splits import Splits, fingerprint

NAME_WEIGHT = 100  # on the cosine, as SigLIP was trained
# Some names fit every image a little better than others, and the pile's mean shows which. Taking all of it away
# would also hide that a pile is mostly of one class.
MEAN_REMOVED = 0.5
MOST_IMAGES = 1000  # for that mean
OWN_OPTIONS = {
    "data",
    "output_dir",
    "model",
    "class_map",
    "exclude",
    "test_path",
    "seed",
    "device",
    "amp",
    "cache",
    "cache_dir",
}
NO_SCORE = (
    "There is no score, as no image has a label. To get one, check the guesses with predict.py {run} {data} --review "
    "review.html, and give the labels.csv that it saves to evaluate.py or train.py."
)


def is_pile(cfg: Config) -> bool:
    """A folder with nothing that labels its images. Given class names, its folders may have any other names."""
    if cfg.label_pattern or cfg.train_split or not os.path.isdir(cfg.data) or sources.own_table(cfg.data, cfg):
        return False
    own = [entry for entry in folders.visible(cfg.data) if folders.is_folder(entry)]
    names = {loosely(entry.name) for entry in own if any(folders.walk(entry.path, Counter()))}
    if cfg.class_map:
        listed = [*sources.read_class_map(cfg.class_map), *sources.read_class_map(cfg.class_map, known=[])]
        names &= {*map(loosely, listed), *folders.SPLIT_NAMES}
    return not names and any(folders.walk(cfg.data, Counter()))


def open_pile(cfg: Config) -> Source:
    below = folders.path_below([cfg.data])
    with Exclusion(cfg) as exclusion:
        paths = (path for path in folders.walk(cfg.data, Counter()) if not exclusion.leaves_out(path, below(path)))
        pile = sources.from_files(cfg.data, ((path, NO_LABEL) for path in paths))
    if not len(pile):
        raise UserError(f"--exclude leaves no image in {cfg.data}")
    return pile


def with_amendment_as_data(cfg: Config) -> Config:
    log(f"Only the images that --amend labels can train, so {cfg.amend[0]} takes the place of {cfg.data}")
    changed = config.updated(cfg, data=cfg.amend[0], amend=cfg.amend[1:])
    changed.typed = getattr(cfg, "typed", set())
    return changed


def train(cfg: Config, device: torch.device) -> None:
    """Writes a run folder. Call this on every rank."""
    if cfg.multi_label:
        raise UserError("names alone give one label an image. Drop --multi-label, or label some images.")
    classes, pile, folder = sources.read_class_map(cfg.class_map, known=[]), open_pile(cfg), Path(cfg.output_dir)
    if len(classes) < 2:
        raise UserError(f"{cfg.class_map} lists one class, and two are needed. Give each a line of its own.")
    if idle := sorted(config.changed(cfg).keys() - OWN_OPTIONS):
        log(f"Note: without labels nothing is trained, so these have no effect: {some(idle)}")
    log(f"{len(pile)} images without labels in {cfg.data}, and {len(classes)} classes: {some(classes)}")
    options = {key: getattr(cfg, key) if key in OWN_OPTIONS else value for key, value in config.DEFAULTS.items()}
    made_from = {"images": fingerprint(pile), "names": sources.class_lines(cfg.class_map, [])}

    with run_folder.lock(folder):
        if runtime.on_rank_0(lambda: is_done(folder, made_from)):
            log(f"{folder} is finished")
        else:
            classifier = from_names(config.updated(cfg, **options), classes, pile, device)
            content = checkpoint.describe(classifier) | {"familiar": classifier.familiar, "pile": made_from}
            runtime.on_rank_0(lambda: checkpoint.save(content | {"epoch": 0, "config": options}, folder / "best.pth"))
        write_results(cfg, pile, classes, device)
    runtime.finish()


def is_done(folder: Path, made_from: dict) -> bool:
    if not any(folder.glob("*.pth")) and not (folder / "log.txt").exists():
        return False
    if not (folder / "best.pth").exists() or checkpoint.read(folder).get("pile") != made_from:
        raise UserError(f"{folder} holds a run of other images or names. {run_folder.start_afresh(folder)}")
    return True


def from_names(cfg: Config, classes: list[str], pile: Source, device: torch.device) -> Classifier:
    from extras import auto, class_names

    auto.announce_downloads([models.SIGLIP])
    cfg = config.updated(cfg, model=models.SIGLIP, crop_mode="squash", freeze_backbone=True)
    texts = runtime.on_rank_0(lambda: class_names.text_vectors(cfg, classes))  # first, since it may lack a package
    if alike := [name for name, twins in zip(classes, (texts @ texts.T > 0.9999).sum(1), strict=True) if twins > 1]:
        log(f"Warning: the model reads these alike: {some(alike)}. Describe each in English, as 'name: description'.")
    classifier = classifiers.for_training(cfg, classes)[0]
    sample = pile.subset(sample_rows(pile, MOST_IMAGES, cfg.seed))
    read_features, settings = feature_reader(cfg), inference.default_settings(classifier, device)
    settings.dtype = scoring.training_features_dtype(cfg, device)  # so the next round finds these in the cache
    backbone, head = classifier.in_two_parts[0], models.linear_head(classifier.model)
    pixels = read_features(backbone, Pixels(sample, classifier.preprocess.evaluation_view), settings)
    for row in np.flatnonzero(pixels.feature_rows < 0).tolist():
        log(f"Skipped {sample.names[row]}: {pixels.why_unreadable(row)}")
    assert head is not None and pixels.features is not None
    if not len(pixels.features):
        raise UserError(f"no image in {cfg.data} could be read")

    weight = NAME_WEIGHT * class_names.as_head(texts, pixels.features)
    head.load_state_dict({"weight": weight, "bias": -MEAN_REMOVED * weight @ pixels.features.mean(0)})
    as_splits = Splits(sample, sample.subset(np.arange(0)), None, False, [])
    classifier.familiar = unfamiliar.measure(classifier, as_splits, len(sample), device, lambda *_: pixels)
    guesses = Counter(classes[label] for label in head(pixels.features).argmax(1).tolist())
    log(
        f"Guesses for {len(pixels.features)} images: {some(f'{name} {count}' for name, count in guesses.most_common())}"
    )
    if unseen := [name for name in classes if name not in guesses]:
        log(f"Note: no image was taken for {some(unseen)}. If some should be, add a line 'name: description'.")
    return classifier


def write_results(cfg: Config, pile: Source, classes: list[str], device: torch.device) -> None:
    folder, no_score = Path(cfg.output_dir), NO_SCORE.format(run=cfg.output_dir, data=cfg.data)
    sections = {"headline": f"<p>This model was made from the class names alone. {escape(no_score)}</p>"}
    if cfg.test_path:
        test = sources.with_classes(open_for_evaluation(cfg.test_path, cfg), classes, drop_others=True)
        splits = Splits(pile, pile.subset(np.arange(0)), test, False, [])
        scores = scoring.score_test_set(cfg, splits, device)
        if scores is None:  # it was scored before, and is in the report
            return
        sections = report.scores_sections(
            scores, "From the class names alone, on the test set:", (), ", on the test set"
        )
    if runtime.RANK == 0:
        disown(config.input_files(cfg), folder)
        write_output(folder / "config.yaml", config.to_yaml(cfg).encode())
        with by_product("the report"):
            title, checked = f"{models.SIGLIP} on {os.path.basename(cfg.data)}", "audit.py checks a pile for copies."
            write_output(folder / "report.html", report.page(title, sections, {}, config.changed(cfg), checked=checked))
    log(f"The model is in {folder / 'best.pth'}. {'' if cfg.test_path else no_score}")
