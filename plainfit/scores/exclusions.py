"""Which images a score leaves out because they are not new to the model, and whether its labels are real."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

AGREEMENT = (
    "The labels are unchecked guesses of predict.py, so a score measures agreement with those, and not accuracy."
)
CANNOT_TELL = "It is not known whether the model has trained on some of these images, or on their subjects."


class Standing(IntEnum):
    """Of an image before a model. From LEAK on, it does not count in a score."""

    NEW = 0
    LOOKALIKE = 1  # a guess links it to a training image
    LEAK = 2  # it is proven to belong with one
    TRAINED_ON = 3  # it is one, or a copy of one


@dataclass
class Exclusions:
    trained_on: int | None = 0  # None if that cannot be told
    is_training_score: bool = False  # no image was new, so all of them count
    is_agreement: bool = False  # the labels are a model's guesses
    left_out: frozenset[str] = frozenset()  # the images that are not new
    other_figures: dict[str, dict[str, Any]] = field(default_factory=dict)  # `as_given` and `without_lookalikes`

    def as_json(self) -> dict[str, Any]:
        figures = {"trained_on": self.trained_on, "training_score": self.is_training_score}
        return figures | ({"agreement": True} if self.is_agreement else {}) | self.other_figures


def exclusions_in_words(figures: dict[str, Any]) -> str:
    """From those of evaluate.py --json. Empty if every image was new, and its label real."""

    def score(other: dict[str, Any]) -> str:
        return f"mAP is {other['map']:.2f}%" if "map" in other else f"top-1 is {other['top1']:.2f}%"

    sentences, trained_on = [], figures.get("trained_on", 0)
    if figures.get("training_score"):
        sentences = [
            "This is a training score: none of these images is new to the model, so it says nothing about new ones."
        ]
    elif trained_on is None:
        sentences = [CANNOT_TELL]
    if given := figures.get("as_given"):
        related = given["count"] - figures["count"] - (trained_on or 0)
        reasons = [f"the {trained_on:,} images that the model has trained on"] if trained_on else []
        reasons += [f"{related:,} images that share a subject or a picture with the training part"] * (related > 0)
        sentences.append(f"The score leaves out {' and '.join(reasons)}. Over all {given['count']:,}, {score(given)}.")
    if (rest := figures.get("without_lookalikes")) and not rest["count"]:
        sentences.append("Every image looks like a training image, so the score may be too high for other subjects.")
    elif rest:
        lookalikes = figures["count"] - rest["count"]
        sentences.append(f"Without the {lookalikes:,} images that look like training images, {score(rest)}.")
    return " ".join(sentences + [AGREEMENT] * bool(figures.get("agreement")))
