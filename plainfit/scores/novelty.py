"""What a score is worth: how many of the images were new to the model, and whether their labels are real."""

from dataclasses import dataclass
from typing import Any

AGREEMENT = (
    "The labels are unchecked guesses of predict.py, so a score measures agreement with those, and not accuracy."
)


@dataclass
class Novelty:
    trained_on: int | None = None  # None if the model cannot tell
    leaks: int = 0  # further images that share a group or a picture with a training image
    is_training_score: bool = False  # no image was new, so all of them count
    is_agreement: bool = False  # the labels are a model's guesses
    seen: frozenset[str] = frozenset()  # the images that `trained_on` counts

    def as_json(self, scores: Any) -> dict[str, Any]:
        metric = "map" if hasattr(scores, "map") else "top1"
        of_new_images = {"count": scores.count, metric: getattr(scores, metric)}
        if self.is_training_score:
            of_new_images = {"count": 0, metric: None}
        figures = {"trained_on": self.trained_on, "training_score": self.is_training_score}
        figures |= {"agreement": True} if self.is_agreement else {}
        left_out = {"without_trained_on": self.trained_on, "without_leaks": self.leaks}
        return figures | {key: of_new_images for key, count in left_out.items() if count}


def novelty_in_words(figures: dict[str, Any]) -> str:
    """From those of evaluate.py --json. Empty if every image was new, and its label real."""
    return " ".join(filter(None, [left_out_in_words(figures), AGREEMENT if figures.get("agreement") else ""]))


def left_out_in_words(figures: dict[str, Any]) -> str:
    if figures.get("training_score"):
        return "This is a training score: none of these images is new to the model, so it says nothing about new ones."
    if "training_score" not in figures:  # an earlier release's, which counted every image
        return ""
    reasons = []
    if figures["trained_on"]:
        reasons.append(f"the {figures['trained_on']:,} images that the model has trained on")
    if "without_leaks" in figures:
        reasons.append("those that share a picture or a group with a training or validation image")
    return f"The score leaves out {' and '.join(reasons)}." if reasons else ""
