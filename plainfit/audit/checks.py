"""The checks of audit.py, on pixels and on features."""

from collections import defaultdict

import numpy as np
import torch

from plainfit.audit.features import default_backbone, doubts, estimate, held_out_scores, suspect_rows, unlike_the_rest
from plainfit.audit.findings import Findings, Suspect
from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Place, Thumbnails, read_thumbnails
from plainfit.errors import UserError, some
from plainfit.features.reader import FeatureReader
from plainfit.logs import log
from plainfit.models import inference
from plainfit.models.models import Classifier
from plainfit.options import Config
from plainfit.splits import near_copies
from plainfit.splits.duplicates import joined_groups

MOST_SCORES = 50_000_000  # images times classes, for the check of the labels
MASK_SHARE = 0.97  # of an image, that two tones cover
USUAL_SHARE = 0.75  # a class with so many plain images is one of drawings, and they are not odd in it


def column(parts: list[Source], places: list[Place], name: str) -> np.ndarray:
    return np.array([getattr(parts[part], name)[row] for part, row in places])


def kinds_of(parts: list[Source], places: list[Place]) -> np.ndarray:
    """Within what an image is odd or usual: its class, or with several labels the whole set."""
    return np.zeros(len(places), np.int64) if parts[0].multi_label else column(parts, places, "labels")


def blanks_and_masks(parts: list[Source], thumbnails: Thumbnails) -> dict[Place, str]:
    kinds, plainness = kinds_of(parts, thumbnails.places), thumbnails.plainness.numpy()
    is_usual = np.bincount(kinds, plainness >= near_copies.PLAIN_SHARE) > USUAL_SHARE * np.bincount(kinds)
    odd = {}
    for row in np.flatnonzero((plainness >= MASK_SHARE) & ~is_usual[kinds]):
        is_blank = thumbnails.grey[row].max() - thumbnails.grey[row].min() < 8
        odd[thumbnails.places[row]] = "blank" if is_blank else "two tones, like a mask"
    return odd


def rows_by_group(parts: list[Source], places: list[Place]) -> list[list[Place]]:
    members = defaultdict(list)
    for part, row in places:
        if (groups := parts[part].groups) is not None:
            members[groups[row]].append((part, row))
    return list(members.values())


def check_pixels(named_parts: dict[str, Source]) -> Findings:
    parts = list(named_parts.values())
    thumbnails = read_thumbnails(parts)
    if not thumbnails.places:
        (part, row), reason = next(iter(thumbnails.skipped.items()))
        raise UserError(f"no image can be read. The first is {parts[part].names[row]}: {reason}")
    alike = near_copies.by_kind(parts[0], *near_copies.near_and_equal(thumbnails))
    copies = joined_groups(alike.copies + alike.frames)
    fixed_view = "many images look alike, as from a fixed view or a template, so only exact copies count as copies."
    return Findings(
        parts=named_parts,
        readable=thumbnails.places,
        sizes=thumbnails.sizes.numpy(),
        skipped=thumbnails.skipped,
        copies=copies,
        conflicts=[group for group in copies if len(np.unique(column(parts, group, "labels"), axis=0)) > 1],
        straddling=[group for group in rows_by_group(parts, thumbnails.places) if len({part for part, _ in group}) > 1],
        odd=blanks_and_masks(parts, thumbnails),
        notes=[fixed_view] if alike.is_fixed_view else [],
    )


def read_features(
    parts: list[Source], places: list[Place], backbone: Classifier, device: torch.device, args: Config
) -> tuple[list[Place], torch.Tensor]:
    settings, read, vectors = inference.default_settings(backbone, device), [], []
    for number, part in enumerate(parts):
        if len(rows := np.array([row for of_part, row in places if of_part == number])):
            kept, found = FeatureReader(args).read(backbone, part.subset(rows), settings).readable()
            read += [(number, row) for row in rows[kept].tolist()]
            vectors.append(found)
    return read, torch.cat(vectors)


def why_labels_cannot_be_checked(findings: Findings, labels: np.ndarray, groups: np.ndarray) -> str | None:
    train = findings.parts["train"]
    if not findings.has_labels:
        return "the images have no labels"
    if train.multi_label:
        return "an image can have several labels"
    if len(set(labels)) < 2 or groups.max() < 4:
        return "that needs two classes and five different images or groups"
    if len(labels) * len(train.classes) > MOST_SCORES:
        return f"images times classes is over {MOST_SCORES:,}"
    return None


def check_features(findings: Findings, backbone: Classifier | None, device: torch.device, args: Config) -> None:
    """Adds the images that are unlike the rest, the suspect labels and the estimate, or why it cannot."""
    parts = list(findings.parts.values())
    places = [place for place in findings.readable if place not in findings.odd]
    if not places:
        findings.not_checked = "labels and the accuracy to expect, as every image is a blank or a mask."
        return
    try:
        backbone = backbone or default_backbone(len(places), int(np.median(findings.sizes.min(1))))
    except UserError as error:
        cause = str(error).splitlines()[0]
        findings.not_checked = f"labels, the accuracy to expect, and images of something else ({cause}). See --model."
        return
    findings.features_from = f"{backbone.name} at {'x'.join(map(str, backbone.preprocess.img_size))}"
    log(f"Reading the features of {len(places):,} images with {findings.features_from}")
    places, vectors = read_features(parts, places, backbone, device, args)
    labels, classes = kinds_of(parts, places), parts[0].classes
    contents = vectors[:, : getattr(backbone.model, "content_values", None)]
    for row in np.flatnonzero(unlike_the_rest(contents, labels)):
        findings.odd[places[row]] = "unlike the rest"

    # A head that has seen a copy, or another image of the same patient, would only repeat its label.
    together = joined_groups([*findings.copies, *rows_by_group(parts, places)])
    first_of = {place: group[0] for group in together for place in group}
    groups = np.unique([first_of.get(place, place) for place in places], axis=0, return_inverse=True)[1].ravel()
    if obstacle := why_labels_cannot_be_checked(findings, labels, groups):
        findings.not_checked = f"labels and the accuracy to expect, as {obstacle}."
        return
    scores = held_out_scores(vectors, labels, len(classes), groups)
    likeliest, doubt = scores.argmax(1).numpy(), doubts(scores, labels)
    suspects, weak_classes = suspect_rows(scores, labels, groups)
    findings.suspects = [Suspect(places[row], classes[likeliest[row]], min(1, float(doubt[row]))) for row in suspects]
    if weak_classes:
        weak = "this set" if len(weak_classes) >= len(set(labels)) else some(classes[label] for label in weak_classes)
        findings.notes.append(
            f"the features are too weak to judge {weak}, so there only confident suspects are listed."
        )
    repeats = {place for group in findings.copies for place in group[1:]}
    counted = np.array([place not in repeats for place in places])
    findings.estimate = estimate(labels[counted], likeliest[counted])
    splits = np.array([findings.split(place) for place in places])[counted]
    is_right = (labels == likeliest)[counted]
    findings.estimate["top1_by_split"] = {
        name: 100 * float(is_right[splits == name].mean()) for name in findings.parts if name in splits
    }
