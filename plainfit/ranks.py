"""What the processes of a job tell each other. Every rank must make the same calls, in the same order."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plainfit.errors import UserError
from plainfit.job import RANK, WORLD_SIZE

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * WORLD_SIZE
    dist.all_gather_object(values, value)
    return values


def largest(*values: int) -> list[int]:
    """Each value's maximum over the ranks."""
    if not dist.is_initialized():
        return list(values)
    shared = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def on_any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether it is true on at least one rank."""
    return [bool(value) for value in largest(*flags)]


def on_rank_0(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone. Every rank gets its result, or its error."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None, None]
    if RANK == 0:
        try:
            outcome[0] = work()
        except (UserError, OSError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


def share_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    if dist.is_initialized():
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)
