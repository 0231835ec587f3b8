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
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from plainfit import errors
from plainfit.errors import UserError, abbreviate
from plainfit.files import checksum
from plainfit.job.process import RANK, WORLD_SIZE
from plainfit.options.options import OPTIONS, Config, Stage, keys_of

T = TypeVar("T")
SIGN_OF_LIFE_SECONDS = 60


state = SimpleNamespace(is_alone=False, may_be_skipped=False)  # see `each_alone` and `best_effort`


class SkippedByPeer(Exception):
    pass


def has_peers() -> bool:
    return dist.is_initialized() and not state.is_alone


def meet() -> bool:
    """Comes before every exchange. Returns whether there is anyone to exchange with."""
    if has_peers() and state.may_be_skipped and is_true_anywhere(False):
        raise SkippedByPeer("another process could not do its part")
    return has_peers()


def is_true_anywhere(flag: bool) -> bool:
    dist.all_reduce(shared := torch.tensor([int(flag)]), dist.ReduceOp.MAX)
    return bool(shared)


@contextmanager
def best_effort(name: str) -> Iterator[None]:
    """For work of all ranks that a run can do without. If it fails on one, the others leave it too."""
    with errors.best_effort(name):
        state.may_be_skipped = True
        try:
            yield
            meet()
        except Exception as error:
            if has_peers() and not isinstance(error, SkippedByPeer):
                is_true_anywhere(True)
            raise
        finally:
            state.may_be_skipped = False


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if not meet():
        return [value]
    values: list[Any] = [None] * WORLD_SIZE
    dist.all_gather_object(values, value)
    return values


def largest_soon(*values: int) -> Callable[[], list[int]]:
    """Starts to find each value's maximum over the ranks. The function that it returns waits for those."""
    shared = torch.tensor(values, dtype=torch.int64)
    exchange = dist.all_reduce(shared, dist.ReduceOp.MAX, async_op=True) if meet() else None

    def result() -> list[int]:
        if exchange:
            exchange.wait()
        return shared.tolist()

    return result


def largest(*values: int) -> list[int]:
    return largest_soon(*values)()


def on_any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether it is true on at least one rank."""
    return [bool(value) for value in largest(*flags)]


def alone(work: Callable[[], T]) -> T:
    """As if there were no other ranks."""
    before, state.is_alone = state.is_alone, True
    try:
        return work()
    finally:
        state.is_alone = before


def each_alone(work: Callable[[], T]) -> T:
    """Every rank does its own `work`, `alone`, for however long that takes.
    They go on when all are done, or all raise the first one's error."""
    if not meet():
        return work()
    is_done, result, message = threading.Event(), None, None

    def give_signs_of_life() -> None:  # or long work would look like a dead machine
        while not is_done.wait(SIGN_OF_LIFE_SECONDS):
            is_true_anywhere(True)

    (signs := threading.Thread(target=give_signs_of_life, daemon=True)).start()
    try:
        result = alone(work)
    except Exception as error:
        if not (state.may_be_skipped or isinstance(error, UserError | OSError)):
            raise
        message = str(error)
    finally:
        is_done.set()
        signs.join()
    while is_true_anywhere(False):
        pass
    if is_true_anywhere(message is not None):
        raise UserError(next(text for text in gather(message) if text is not None))
    return cast(T, result)


def on_rank_0(work: Callable[[], T]) -> T:
    """Every rank gets the result of rank 0's `work`, or its error."""
    outcome = [each_alone(work if RANK == 0 else lambda: cast(T, None))]
    if has_peers():
        dist.broadcast_object_list(outcome)
    return outcome[0]


def share_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    if meet():
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)


# The machines of a job must have the same options, images and model, or they hang or give a false score.


# The scripts' own arguments that each machine may have its own of, and those that it may keep in another place
OWN_ARGUMENTS = {"output", "data_root", "ExtraPath", "ExtraEnv", "ExtraImport", "extra_import"}
PATH_ARGUMENTS = {"weights", "against", "paths", "explain", "embeddings", "sort_into", "review"}


def refuse_differences(facts: dict[str, Any]) -> None:
    """Call this on every rank."""
    first, *others = gather({key: in_short(value) for key, value in facts.items()})
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            each = (f"{key} ({first.get(key)} and {other.get(key)})" for key in differing)
            raise UserError(
                f"processes 0 and {rank} of this job differ in {abbreviate(each)}. Give every machine the same."
            )


def in_short(fact: Any) -> Any:
    """A list is compared whole, and shown by its start."""
    is_long = isinstance(fact, list) and len(fact) > 3
    return f"{abbreviate(fact, 3)}, with the checksum {digest_of(fact)}" if is_long else fact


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
