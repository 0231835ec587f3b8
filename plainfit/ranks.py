"""What the processes of a job tell each other. Every rank must make the same calls, in the same order."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plainfit.errors import UserError
from plainfit.job import RANK, WORLD_SIZE

T = TypeVar("T")
SIGN_OF_LIFE_SECONDS = 60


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
    """Run `work` on rank 0 alone, for however long it takes. Every rank gets its result, or its error."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None]  # then (result, error)
    if RANK == 0:
        with keeping_others_waiting():
            try:
                outcome = [(work(), None)]
            except (UserError, OSError) as error:
                outcome = [(None, str(error))]
        dist.broadcast_object_list(outcome)
    while outcome[0] is None:
        dist.broadcast_object_list(outcome)
    result, message = outcome[0]
    if message is not None:
        raise UserError(message)
    return result


@contextmanager
def keeping_others_waiting() -> Iterator[None]:
    """A sign of life now and then, or a long search would look like a dead machine to them."""
    is_done = threading.Event()

    def send_signs() -> None:
        while not is_done.wait(SIGN_OF_LIFE_SECONDS):
            dist.broadcast_object_list([None])

    sender = threading.Thread(target=send_signs, daemon=True)
    sender.start()
    try:
        yield
    finally:
        is_done.set()
        sender.join()


def share_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    if dist.is_initialized():
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)
