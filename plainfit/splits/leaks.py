"""Find the training images that would give a scored image away."""

import numpy as np

from plainfit.data.image_set import Source
from plainfit.errors import UserError, some
from plainfit.logs import log
from plainfit.scores import label_kinds
from plainfit.splits.together import Clue, Trust, groups_of

REMEDY = "Put all images in one folder or table, so that the split is cut around the groups."


def linked_to(evidence: list[Clue], is_scored: np.ndarray) -> np.ndarray:
    """A mask, over all the parts, of the images that belong together with a scored one."""
    groups = groups_of(evidence, len(is_scored))
    return np.isin(groups, groups[is_scored])


def giving_away(
    train: Source, evidence: list[Clue], is_scored: np.ndarray, may_go: np.ndarray, fold: int = 0
) -> np.ndarray:
    """A mask of the training rows to leave out, among those that `may_go`. A guess never starves a class."""
    strata = label_kinds.strata(train.labels)
    class_sizes = np.bincount(strata)
    evidence = [clue for clue in evidence if clue.trust > Trust.HINT]
    goes = np.zeros(len(train), bool)
    for count, clue in enumerate(evidence, 1):
        others = [earlier for earlier in evidence[: count - 1] if earlier.trust > Trust.GUESS]
        found = linked_to([*others, clue], is_scored)[: len(train)] & may_go
        lost = np.bincount(strata[goes | found], minlength=len(class_sizes))
        if clue.trust == Trust.GUESS:
            is_spared = found & ~goes & (lost > class_sizes / 2)[strata]
            found &= ~is_spared
            if is_spared.any():
                log(
                    f"Note: {is_spared.sum()} training images may belong with scored ones, by {clue.name}. They train, "
                    f"as too few would be left. If that guess is right, the score is too high. {REMEDY}"
                )
        elif not train.multi_label:
            refuse_starving(train, clue, lost, class_sizes)
        if further := int((found & ~goes).sum()):
            examples = some((train.names[row] for row in np.flatnonzero(found & ~goes).tolist()), 2)
            verb = f"The model of fold {fold} leaves out" if fold else "Left out"
            log(f"{verb} {further} training images that would give scored ones away, by {clue.name}: {examples}")
        goes |= found
    if goes.all():
        raise UserError(f"every image of {train.location} would give a validation or test image away. {REMEDY}")
    return goes


def refuse_starving(train: Source, clue: Clue, lost: np.ndarray, class_sizes: np.ndarray) -> None:
    emptied = [train.classes[label] for label in np.flatnonzero((lost == class_sizes) & (lost > 0))]
    is_mostly_lost = lost.sum() > len(train) / 2 and clue.trust == Trust.NAMED
    if emptied or is_mostly_lost:
        whole_classes = f", among them all of {some(emptied)}," if emptied else ""
        confirm = "" if clue.name == "identical files" else " To train on them as they are, use --group-column none"
        raise UserError(
            f"{lost.sum()} of the {len(train)} training images{whole_classes} belong with validation or test images, "
            f"by {clue.name}. {REMEDY}{confirm}"
        )
