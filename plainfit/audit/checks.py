"""The checks of audit.py, on pixels and on features."""

from itertools import chain

import numpy as np
import torch

from plainfit.audit.features import default_backbone, doubts, estimate, held_out_scores, suspect_rows, unlike_the_rest
from plainfit.audit.findings import Findings, Suspect
from plainfit.data.image_set import label_array
from plainfit.data.image_table import TEST, TRAIN, USED, VAL, ImageTable, numbers_of
from plainfit.errors import UserError, abbreviate
from plainfit.features.reader import features_of
from plainfit.logs import log
from plainfit.models import inference
from plainfit.models.models import Classifier
from plainfit.options import Config, completed
from plainfit.similarity.copies import PLAIN_SHARE
from plainfit.similarity.search import Links, Similar, components, joined, sharing
from plainfit.similarity.thumbnails import Thumbnails
from plainfit.splits import leaks
from plainfit.splits.groups import evidence_of, links_of
from plainfit.splits.splits import open_search, scored_like_training
from plainfit.splits.subjects import with_subjects

MOST_SCORES = 50_000_000  # images times classes, for the check of the labels
MASK_SHARE = 0.97  # of an image, that two tones cover
USUAL_SHARE = 0.75  # a class with so many plain images is one of drawings, and they are not odd in it
MOST_VERSIONS = 8  # a larger group is not the copies of one picture, but frames of a film or of a fixed camera
MOST_DOUBTFUL_SHARE = 0.1  # of a set, in look-alikes with several labels
FIXED_VIEW = "many images look alike, as from a fixed view or a template, so only exact copies count as copies."


def kinds_of(table: ImageTable, rows: np.ndarray | list[int]) -> np.ndarray:
    """Within what an image is odd or usual: its class, or with several labels the whole set."""
    return np.zeros(len(rows), np.int64) if table.multi_label else label_array(table.label[rows], table.classes, False)


def blanks_and_masks(table: ImageTable, rows: np.ndarray, thumbnails: Thumbnails) -> dict[int, str]:
    kinds, plainness = kinds_of(table, rows), thumbnails.plainness.numpy()[rows]
    is_usual = np.bincount(kinds, plainness >= PLAIN_SHARE) > USUAL_SHARE * np.bincount(kinds)
    odd = {}
    for row in rows[(plainness >= MASK_SHARE) & ~is_usual[kinds]].tolist():
        is_blank = thumbnails.grey[row].max() - thumbnails.grey[row].min() < 8
        odd[row] = "blank" if is_blank else "two tones, like a mask"
    return odd


def by_subject(table: ImageTable) -> Links:
    return sharing((subject, row) for row, subject in enumerate(table.subject) if subject)


def has_several_labels(table: ImageTable, rows: list[int]) -> bool:
    return len(set(map(frozenset, table.label[rows]))) > 1


def groups_of_copies(table: ImageTable, similar: Similar) -> tuple[Links, bool]:
    """(the groups, whether the set is of a fixed view). Edited copies count, unless a small difference is the point."""
    exact, alike = (
        links_of(components(links, len(table))) for links in (similar.copies, similar.copies + similar.lookalikes)
    )
    edited = set(chain(*similar.lookalikes))
    doubtful = [rows for rows in alike if edited.intersection(rows) and has_several_labels(table, rows)]
    if sum(map(len, doubtful)) > max(MOST_VERSIONS, MOST_DOUBTFUL_SHARE * len(table)):
        return exact, True
    views = [rows for rows in doubtful if len(rows) > MOST_VERSIONS]
    return links_of(components(exact + [rows for rows in alike if rows not in views], len(table))), False


def check_pixels(table: ImageTable, args: Config) -> Findings:
    """The leaks are those that train.py finds, also where an images.csv says otherwise."""
    cfg, rows = completed(args), np.concatenate([table.rows(split) for split in USED])
    table = with_subjects(table.take(rows).changed(slice(None), is_decided=False, leak="", lookalike=""), cfg)
    search = open_search(table, cfg)
    assert search is not None
    thumbnails = search.thumbnails
    if not len(readable := thumbnails.readable(np.arange(len(table)))):
        raise UserError(f"no image can be read. The first is {table.path[0]}: {thumbnails.errors[0]}")
    similar = joined(search.among(table.rows(TRAIN)), scored_like_training(table, search))
    table = leaks.with_leaks(table, evidence_of(table, table.label, similar, cfg))
    copies, is_fixed_view = groups_of_copies(table, joined(similar, search.among(table.rows(VAL, TEST))))
    return Findings(
        table=table,
        readable=readable.tolist(),
        sizes=thumbnails.sizes.numpy()[readable],
        skipped=thumbnails.errors,
        copies=copies,
        conflicts=[rows for rows in copies if has_several_labels(table, rows)],
        straddling=[rows for rows in by_subject(table) if len(set(table.split[rows])) > 1],
        odd=blanks_and_masks(table, readable, thumbnails),
        notes=[FIXED_VIEW] * is_fixed_view,
    )


def read_features(
    table: ImageTable, rows: list[int], backbone: Classifier, device: torch.device, args: Config
) -> tuple[list[int], torch.Tensor]:
    settings, read, vectors = inference.default_settings(backbone, device), [], []
    for split in USED:
        if len(own := np.intersect1d(table.rows(split), rows)):
            kept, found = features_of(backbone, table.images(own), settings, args).readable()
            read += own[kept].tolist()
            vectors.append(found)
    return read, torch.cat(vectors)


def why_labels_cannot_be_checked(findings: Findings, labels: np.ndarray, groups: np.ndarray) -> str | None:
    if not findings.has_labels:
        return "the images have no labels"
    if findings.table.multi_label:
        return "an image can have several labels"
    if len(set(labels)) < 2 or groups.max() < 4:
        return "that needs two classes and five different images or groups"
    if len(labels) * len(findings.table.classes) > MOST_SCORES:
        return f"images times classes is over {MOST_SCORES:,}"
    return None


def check_features(findings: Findings, backbone: Classifier | None, device: torch.device, args: Config) -> None:
    """Adds the images that are unlike the rest, the suspect labels and the estimate, or why it cannot."""
    table = findings.table
    rows = [row for row in findings.readable if row not in findings.odd]
    if not rows:
        findings.not_checked = "labels and the accuracy to expect, as every image is a blank or a mask."
        return
    try:
        backbone = backbone or default_backbone(len(rows), int(np.median(findings.sizes.min(1))))
    except UserError as error:
        cause = str(error).splitlines()[0]
        findings.not_checked = f"labels, the accuracy to expect, and images of something else ({cause}). See --model."
        return
    findings.features_from = f"{backbone.name} at {'x'.join(map(str, backbone.preprocess.img_size))}"
    log(f"Reading the features of {len(rows):,} images with {findings.features_from}")
    rows, vectors = read_features(table, rows, backbone, device, args)
    labels, classes = kinds_of(table, rows), table.classes
    contents = vectors[:, : getattr(backbone.model, "content_values", None)]
    for at in np.flatnonzero(unlike_the_rest(contents, labels)):
        findings.odd[rows[at]] = "unlike the rest"

    # A head that has seen a copy, or another image of the same patient, would only repeat its label.
    groups = numbers_of(components(findings.copies + by_subject(table), len(table))[rows].tolist())
    if obstacle := why_labels_cannot_be_checked(findings, labels, groups):
        findings.not_checked = f"labels and the accuracy to expect, as {obstacle}."
        return
    scores = held_out_scores(vectors, labels, len(classes), groups)
    likeliest, doubt = scores.argmax(1).numpy(), doubts(scores, labels)
    suspects, weak_classes = suspect_rows(scores, labels, groups)
    findings.suspects = [Suspect(rows[at], classes[likeliest[at]], min(1, float(doubt[at]))) for at in suspects]
    if weak_classes:
        weak = (
            "this set"
            if len(weak_classes) >= len(set(labels))
            else abbreviate(classes[label] for label in weak_classes)
        )
        findings.notes.append(
            f"the features are too weak to judge {weak}, so there only confident suspects are listed."
        )
    repeats = {row for group in findings.copies for row in group[1:]}
    counted = np.array([row not in repeats for row in rows])
    findings.estimate = estimate(labels[counted], likeliest[counted])
    splits = np.array([findings.split(row) for row in rows])[counted]
    is_right = (labels == likeliest)[counted]
    findings.estimate["top1_by_split"] = {
        name: 100 * float(is_right[splits == name].mean()) for name in USED if name in splits
    }
