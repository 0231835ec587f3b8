"""With --profile: what a step costs beside its spans. These trials leave the run as it is."""

import math
import os
from contextlib import nullcontext, suppress
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from plainfit.job import devices, ranks
from plainfit.job.process import LOCAL_WORLD_SIZE, WORLD_SIZE
from plainfit.models.models import head_parameters
from plainfit.runs.run_state import Run

TRIALS = 3


def rehearsal(network: nn.Module, inputs: Tensor) -> Tensor:
    """A loss that changes no statistics. Each weight is added, so that DDP also sees those that only training uses."""
    outputs = [output for output in tree_leaves(network.eval()(inputs)) if torch.is_tensor(output)]
    return torch.stack([tensor.float().sum() for tensor in (*outputs, *network.parameters())]).sum()


def exchange(run: Run, network: Any, inputs: Tensor) -> dict[str, float]:
    """The backward pass by itself, and what the exchange of gradients adds to it. Call this on every rank."""

    def backward_ms(is_shared: bool) -> float:
        with nullcontext() if is_shared else network.no_sync():
            with run.autocast():
                loss = rehearsal(network, inputs)
            devices.seconds_of(lambda: None, run.device)
            ranks.gather(None)  # so that no rank waits for a later one
            seconds = devices.seconds_of(loss.backward, run.device)
        network.zero_grad()
        return 1000 * seconds

    alone, shared = (median(backward_ms(is_shared) for _ in range(TRIALS)) for is_shared in (False, True))
    slowest_alone = max(ranks.gather(alone))
    return {"backward_alone_ms": alone, "exchange_ms": max(0.0, shared - slowest_alone)}


def image_flops(run: Run, network: nn.Module, inputs: Tensor) -> float:
    """A backward pass counts as two forward ones, since torch overcounts that of a grouped convolution."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network.eval()(inputs[:1])
    head = set(head_parameters(run.model).values())
    learns = {weight.requires_grad for weight in run.model.parameters() if weight not in head}
    passes = 0 if len(learns) > 1 else 3 if any(learns) else 1  # unknown if only some layers learn
    return float(counter.get_total_flops() * passes)


def memory(run: Run) -> dict[str, float]:
    """MiB: what does not grow with the batch (the weights' gradients and two moments included), and all there is."""
    learning = sum(weight.nbytes for weight in run.model.parameters() if weight.requires_grad)
    found = {"fixed_mib": devices.peak_memory_mib(run.device) + 3 * learning / 2**20}
    if run.device.type == "cuda":
        return found | {"memory_mib": torch.cuda.mem_get_info(run.device)[1] / 2**20}
    with suppress(AttributeError, ValueError):  # Windows does not say
        found["memory_mib"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20 / LOCAL_WORLD_SIZE
    return found


def batch_mib(run: Run, network: nn.Module, inputs: Tensor) -> float:
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), run.autocast():
        network.eval()(inputs)
    weights = {weight.untyped_storage().data_ptr() for weight in network.parameters()}
    return max(inputs.nbytes, sum(size for place, size in kept.items() if place not in weights)) / 2**20


def measure(run: Run, network: nn.Module, example: Tensor, steps: int) -> dict[str, float]:
    """`network` is inside DDP if there are other ranks. Call this on every rank."""
    cfg, found = run.epoch_cfg, memory(run)
    images, views = math.ceil(len(run.splits.train) / WORLD_SIZE), max(1, cfg.aug_splits)
    inputs = example[[0] * min(cfg.batch_size, images) * views]
    # The analyzer leaves out each epoch's first batch, and the last one may be short.
    later = (images - cfg.batch_size) / (steps - 1) if steps > 1 and images > cfg.batch_size else images
    found["batch_images"] = float(min(cfg.batch_size, later))
    bare: Any = network.module if WORLD_SIZE > 1 else network
    found |= {
        "batch_gflops": image_flops(run, bare, inputs) * found["batch_images"] * views / 1e9,
        "matrix_gflops": devices.matrix_flops(run.device, run.dtype) / 1e9,
    }
    found |= {"batch_mib": batch_mib(run, bare, inputs) * cfg.batch_size * views / len(inputs)}
    return found | (exchange(run, network, inputs) if WORLD_SIZE > 1 else {})
