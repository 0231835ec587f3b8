"""Work in threads, for decoding and models, which release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

T = TypeVar("T")


def batched(keys: Iterable, size: int) -> Iterator[list]:
    keys = iter(keys)
    while batch := list(islice(keys, size)):
        yield batch


def in_threads(work: Callable[[Any], T], items: Iterable, threads: int, begin: Callable | None = None) -> Iterator[T]:
    """In order, and only a few ahead. Each thread calls `begin` first."""
    with ThreadPoolExecutor(threads, initializer=begin) as pool:
        pending: deque[Future] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def in_chunks(work: Callable[[Any], T], items: Iterable, threads: int) -> Iterator[T]:
    """Likewise, for items that are too quick to be worth a hand-over each."""
    return chain.from_iterable(in_threads(lambda chunk: list(map(work, chunk)), batched(items, 32), threads))


def in_passing_thread(work: Callable[[], T]) -> T:
    """OpenMP keeps its team for as long as the thread that started it lives. A forked process inherits the team
    without its threads, and waits for them for ever. So an application's own threads never start one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
