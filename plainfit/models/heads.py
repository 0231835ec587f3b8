"""A model's last layer, which turns features into a score for each class."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized


def last_layer(model: Any) -> Any:
    """timm's models name theirs. In any other, it is taken to be the last one with weights."""
    if hasattr(model, "get_classifier"):
        return model.get_classifier()
    layers = [module for name, module in model.named_modules() if "parametrizations" not in name.split(".")]
    return [model, *(layer for layer in layers if list(layer.parameters(recurse=False)) or is_parametrized(layer))][-1]


def linear_head(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer, if it is a linear one or the 1x1 convolution that some models use in its place."""
    head = last_layer(model)
    is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1) and head.groups == 1
    if not (isinstance(head, nn.Linear) or is_pointwise):
        return None
    is_plain = isinstance(head.weight, nn.Parameter) and head.bias is not None  # a normed weight cannot be set
    return head if is_plain else None


class HeadAlone(nn.Module):
    """A model's head, applied to stored features. It shares the model's weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.head: Any = linear_head(model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.linear(features, self.head.weight.flatten(1), self.head.bias)


def head_on_cpu(model: nn.Module, kept_outputs: list[int] | None = None) -> nn.Module:
    """A copy, for features that have left the device."""
    alone = copy.deepcopy(HeadAlone(model)).cpu()
    if kept_outputs is not None:
        alone.head.weight, alone.head.bias = (nn.Parameter(rows[kept_outputs]) for rows in alone.head.parameters())
    return alone.requires_grad_(False)


def head_parameters(model: Any) -> dict[str, nn.Parameter]:
    heads = last_layer(model)
    own = {id(weight) for head in (heads if isinstance(heads, tuple) else [heads]) for weight in head.parameters()}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in own}
