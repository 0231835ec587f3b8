"""Fold BatchNorm into the convolutions before it, which makes inference quicker and changes only the rounding."""

from collections import Counter, defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

FOLDABLE: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()  # found once for a model


@torch.enable_grad()
def conv_bn_pairs(model: nn.Module, example: torch.Tensor) -> list[tuple[str, str]]:
    """The names of each convolution, and of the BatchNorm that alone reads its output. This runs the model, which
    must be the caller's own, and looks at autograd's graph: torch.fx would patch every module of the process."""
    calls: dict[nn.Module, list] = defaultdict(list)  # autograd's node for each output of a conv, or input of a norm

    def note(module: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        calls[module].append((output if type(module) is nn.Conv2d else inputs[0]).grad_fn)

    names = {module: name for name, module in model.named_modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d)}
    hooks = [module.register_forward_hook(note) for module in names]
    try:
        readers = readers_of_nodes(model(example.requires_grad_()).grad_fn)
    except Exception:  # a model that autograd cannot follow runs as it is
        return []
    finally:
        for hook in hooks:
            hook.remove()
    node_of = {module: nodes[0] for module, nodes in calls.items() if len(nodes) == 1 and readers[nodes[0]] == 1}
    convs = [module for module in node_of if type(module) is nn.Conv2d and isinstance(module.weight, nn.Parameter)]
    conv_of = {node_of[conv]: conv for conv in convs}  # not those whose weight is computed, as by weight_norm
    norms = [module for module in node_of if type(module) is nn.BatchNorm2d and module.track_running_stats]
    return [(names[conv_of[node_of[norm]]], names[norm]) for norm in norms if node_of[norm] in conv_of]


def readers_of_nodes(last: Any) -> Counter:
    """For each node of an autograd graph, how many others take its output."""
    readers: Counter = Counter()
    unvisited = [last]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                readers[node] += 1
                if readers[node] == 1:
                    unvisited.append(node)
    return readers


def fold(model: Any, original: nn.Module, example: torch.Tensor) -> None:
    """`model` is a copy of `original`, for inference alone, and `example` an input for it."""
    if original not in FOLDABLE:
        has_norms = any(type(module) is nn.BatchNorm2d for module in model.modules())
        FOLDABLE[original] = conv_bn_pairs(model, example) if has_norms else []
    for conv_name, norm_name in FOLDABLE[original]:
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        model.set_submodule(norm_name, nn.Identity())
