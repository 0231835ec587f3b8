"""The checks of audit.py: copies and leaks on pixels; suspect labels, odd images and a likely accuracy on features."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional

from plainfit.audit.findings import Findings, Suspect
from plainfit.data.image_set import label_array
from plainfit.data.image_table import TEST, TRAIN, USED, VAL, ImageTable, numbers_of
from plainfit.errors import UserError, abbreviate
from plainfit.features import head_fit
from plainfit.features.extraction import features_of
from plainfit.imaging.preprocess import Preprocess
from plainfit.logs import log
from plainfit.models import dinov2, inference, models
from plainfit.models.models import Classifier
from plainfit.options.options import Config, completed
from plainfit.similarity.copies import PLAIN_SHARE
from plainfit.similarity.search import Links, Similar, components, joined, sharing
from plainfit.similarity.thumbnails import Thumbnails
from plainfit.splits import leaks
from plainfit.splits.groups import evidence_of, links_of, with_subjects
from plainfit.splits.splits import open_search, scored_like_training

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
        is_blank = np.ptp(thumbnails.grey[[row]].numpy()) < 8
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
    with_fewer = [right_with_share(vectors, labels, len(classes), groups, parts)[counted] for parts in (4, 2)]
    findings.estimate |= learning_curve([*with_fewer, is_right], labels[counted], classes)
    findings.estimate["top1_by_split"] = {
        name: 100 * float(is_right[splits == name].mean()) for name in USED if name in splits
    }


# What frozen features say about a set: which labels are suspect, which images are odd, and what accuracy to expect.


PATCHES = {1500: 16, 8000: 9, 25_000: 6}  # up to this many images, this many patches along a side
FEWEST_PATCHES = 4
ENLARGED_PATCHES = 9  # smaller images are enlarged to this, and no further
MODEL = "grid_small_patch14_dinov2"
FOLDS = 50
MOST_FOR_ALL_PARTS = 3000  # images. A larger set is steady enough with one quarter and one half.
LEAST_GAIN = 2  # points
PENALTY = 1.0  # on the squared weights, for features of unit length
MOST_EMPHASIS = 5  # on an image of a rare class; its weight is the square
CONFIDENT_DOUBT = 0.7
# If the head half doubts a larger share of the labels, it is the head that is weak.
MOST_UNSURE, MOST_UNSURE_OF_CLASS = 0.15, 0.25
NEIGHBOURS, MOST_REFERENCES = 10, 8192
ODD_LIKENESS = 0.4  # the likeness of an odd image to its neighbours, as a share of the usual one in its class


def default_backbone(images: int, usual_side: int) -> Classifier:
    """More images are looked at more coarsely, so that any set takes minutes on a CPU."""
    patches = next((patches for most, patches in PATCHES.items() if images <= most), FEWEST_PATCHES)
    patches = min(patches, max(ENLARGED_PATCHES, usual_side // dinov2.PATCH))
    size = [patches * dinov2.PATCH] * 2
    model = models.build(MODEL, {"img_size": size, "grid": min(3, patches // 3)}, 0, pretrained=True)
    preprocess = Preprocess(size, list(IMAGENET_DEFAULT_MEAN), list(IMAGENET_DEFAULT_STD), 1.0, "squash", "bicubic")
    return Classifier(model, MODEL, {}, [], preprocess)


def held_out_scores(
    features: Tensor, labels: np.ndarray, classes: int, groups: np.ndarray, teaches: np.ndarray | None = None
) -> Tensor:
    """Near 1 for the class of an image and near 0 for the others, from a head that never saw the image's group.
    Least squares, unlike a logistic head, is little bent by wrong labels, and one fit serves any number of folds.
    Images of a rare class weigh more, or the head would seldom answer it, and all of them would be suspect.
    `teaches` marks the images that the head may learn from, if not all."""
    class_sizes = np.bincount(labels)[labels]
    rarity = torch.from_numpy(np.median(class_sizes) / class_sizes).float()
    emphasis = rarity.sqrt().clamp(1, MOST_EMPHASIS)[:, None]
    inputs = functional.pad(features, (0, 1))  # the only copy: these are the audit's largest tensors
    inputs -= inputs.mean(0)
    inputs /= inputs.norm().clamp(min=1e-12) / len(inputs) ** 0.5
    inputs[:, -1] = 1  # for the bias
    inputs *= emphasis
    targets = torch.zeros(len(labels), classes).scatter_(1, torch.from_numpy(labels)[:, None], 1) * emphasis
    fold_of = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
    if teaches is None:
        return head_fit.cross_validated(inputs, targets, fold_of, PENALTY) / emphasis
    kept = torch.from_numpy(teaches)[:, None]  # a row of zeros teaches nothing
    return head_fit.cross_validated(inputs * kept, targets * kept, fold_of, PENALTY, inputs) / emphasis


def right_with_share(features: Tensor, labels: np.ndarray, classes: int, groups: np.ndarray, parts: int) -> np.ndarray:
    """For each image, how often a head is right that has learnt from one of so many parts of the groups."""
    first_rows = np.unique(groups, return_index=True)[1]
    order = np.lexsort((np.random.default_rng(1).random(len(first_rows)), labels[first_rows]))
    part_of = np.argsort(order)[groups] % parts  # each class is shared evenly
    tried = range(parts if len(labels) <= MOST_FOR_ALL_PARTS else 1)
    return np.mean(
        [
            held_out_scores(features, labels, classes, groups, part_of == part).argmax(1).numpy() == labels
            for part in tried
        ],
        0,
    )


def learning_curve(is_right: list[np.ndarray], labels: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """From a quarter, a half and all of the images. A class is still gaining if the last doubling has helped it."""
    gained, sizes = np.bincount(labels, is_right[2] - is_right[1]), np.bincount(labels)
    gaining = np.flatnonzero((gained >= 2) & (100 * gained >= LEAST_GAIN * sizes)).tolist()
    return {
        "learning_curve": [
            {"images": round(share * len(labels)), "top1": 100 * float(right.mean())}
            for share, right in zip((0.25, 0.5, 1), is_right, strict=True)
        ],
        "still_gaining": [classes[label] for label in sorted(gaining, key=lambda label: -gained[label] / sizes[label])],
    }


def suspect_rows(scores: Tensor, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """(the rows whose label the head doubts, the most suspect first; the classes that it is too weak to judge).
    Of those classes, only the confident suspects are listed."""
    # An image with no other of its class to learn from is always taken for something else.
    groups_of_class = np.bincount(np.unique([labels, groups], axis=1)[0])
    is_suspect = (scores.argmax(1).numpy() != labels) & (groups_of_class[labels] > 1)
    doubt = doubts(scores, labels)
    is_unsure = is_suspect & (doubt < CONFIDENT_DOUBT)
    is_weak = np.bincount(labels, is_unsure) > MOST_UNSURE_OF_CLASS * np.bincount(labels)
    is_weak |= is_unsure.mean() > MOST_UNSURE
    is_suspect &= ~(is_unsure & is_weak[labels])
    ranked = np.argsort(-doubt, kind="stable")
    return ranked[is_suspect[ranked]], np.flatnonzero(is_weak).tolist()


def doubts(scores: Tensor, labels: np.ndarray) -> np.ndarray:
    """From about 0 to 1. That the label does not fit counts double: a hard image fits both its class and a rival."""
    given = torch.from_numpy(labels)[:, None]
    own, rival = scores.gather(1, given)[:, 0], scores.scatter(1, given, -torch.inf).amax(1)
    return ((2 * (1 - own) + rival) / 3).numpy()


def estimate(labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    counts = np.bincount(labels)
    recalls = np.bincount(labels, labels == predicted)[counts > 0] / counts[counts > 0]
    return {
        "count": len(labels),
        "top1": 100 * float(np.mean(labels == predicted)),
        "balanced_accuracy": 100 * float(recalls.mean()),
        "baseline_top1": 100 * int(counts.max()) / len(labels),
    }


def unlike_the_rest(features: Tensor, labels: np.ndarray) -> np.ndarray:
    """A mask. Sets differ too much for a fixed distance: hands are all alike, and photos of ants are not."""
    if len(features) <= 2 * NEIGHBOURS:
        return np.zeros(len(features), bool)
    step = len(features) // MOST_REFERENCES + 1
    references = functional.normalize(features[::step])
    cosines = (functional.normalize(few) @ references.T for few in features.split(256))
    likeness = np.concatenate([few.topk(NEIGHBOURS + 1).values[:, -1].numpy() for few in cosines])
    usual = {label: np.median(likeness[labels == label]) for label in np.unique(labels)}
    return likeness < ODD_LIKENESS * np.array([usual[label] for label in labels])
