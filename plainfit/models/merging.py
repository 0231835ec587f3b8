"""A model whose answers are merged as --amend merges a set's classes, so that it is judged on the same question."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import nn

from plainfit.errors import UserError, abbreviate
from plainfit.logs import log
from plainfit.models.models import Classifier
from plainfit.names import loosely


class Merged(nn.Module):
    """A merged class gets the sum of its parts' probabilities."""

    def __init__(self, classifier: Classifier, members: list[list[int]]) -> None:
        super().__init__()
        self.model, self.members, self.temperature = classifier.model, members, classifier.temperature
        self.takes_pixels = classifier.is_exported

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = self.model(inputs) / self.temperature
        return torch.stack([scaled[:, labels].logsumexp(1) for labels in self.members], 1) * self.temperature


def with_merged_classes(classifier: Classifier, merged: dict[str, str], remaining: list[str]) -> Classifier:
    """`merged` gives the new name of each class that has one, and `remaining` are the set's classes after that."""
    new_names = {loosely(old): new for old, new in merged.items()}
    members: dict[str, list[int]] = defaultdict(list)
    spelling = {loosely(name): name for name in classifier.classes}
    for label, name in enumerate(classifier.classes):
        new_name = new_names.get(loosely(name))
        members[spelling.get(loosely(new_name), new_name) if new_name else name].append(label)
    if list(members) == classifier.classes:
        return classifier
    if partly := [name for name in remaining if name in classifier.classes and name not in members]:
        raise UserError(
            f"--amend merges {abbreviate(partly)} but for some images, and a model's answers can only be merged for "
            "all. Relabel the images one by one, in place of the class."
        )
    if classifier.set_thresholds:
        raise UserError(
            "--amend merges classes, and this file's threshold was chosen before that. Score the checkpoint."
        )
    if classifier.multi_label:
        raise UserError("--amend merges labels that this model gives apart, each by its own threshold. Train it again.")
    log(f"The model's answers are merged as the labels are. Its classes are now {abbreviate(members)}.")
    model = Merged(classifier, list(members.values()))
    return replace(classifier, model=model, classes=list(members), descriptions=None, trained_with={})
