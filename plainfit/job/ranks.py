"""What the processes of a job tell each other, and what they must agree on: options, images and model.

Every rank must make the same calls, in the same order.
"""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plainfit.errors import UserError, abbreviate
from plainfit.files import checksum
from plainfit.job.process import RANK, WORLD_SIZE
from plainfit.options.options import OPTIONS, Config, Stage, keys_of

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


# The machines of a job must have the same options, images and model, or they hang or give a false score.


# The scripts' own arguments that each machine may have its own of, and those that it may keep in another place
OWN_ARGUMENTS = {"output", "data_root", "ExtraPath", "ExtraEnv", "ExtraImport", "extra_import"}
PATH_ARGUMENTS = {"weights", "against", "paths", "explain", "embeddings", "sort_into", "review"}


def refuse_differences(facts: dict[str, Any]) -> None:
    """Call this on every rank."""
    first, *others = gather(facts)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            each = (f"{key} ({first.get(key)} and {other.get(key)})" for key in differing)
            raise UserError(
                f"processes 0 and {rank} of this job differ in {abbreviate(each)}. Give every machine the same."
            )


def refuse_other_options(cfg: Config) -> None:
    """Paths may differ, since what they hold is compared, as images or as a model."""
    own, paths = {*keys_of(Stage.MACHINE), *OWN_ARGUMENTS}, {key for key in OPTIONS if OPTIONS[key].is_path}
    shared = {key: value for key, value in vars(cfg).items() if key not in own}
    is_given = {key: "given" if shared[key] else "not given" for key in (paths | PATH_ARGUMENTS) & shared.keys()}
    refuse_differences(shared | is_given)


def digest_of(items: Iterable[object]) -> str:
    hashed = hashlib.sha1()
    for item in items:
        hashed.update(item if isinstance(item, bytes) else ascii(item).encode())
    return hashed.hexdigest()[:12]


def digest_of_files(paths: Iterable[str]) -> str:
    """Of every name and size, and of the content of a thinning sample."""

    def facts(number: int, path: str) -> tuple:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return (os.path.basename(path),)
        is_sampled = number % (1 + math.isqrt(number)) == 0
        return os.path.basename(path), os.path.getsize(path), is_sampled and checksum(Path(path))

    return digest_of(facts(number, path) for number, path in enumerate(paths))
