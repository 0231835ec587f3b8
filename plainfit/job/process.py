"""This process's place in its job: its rank, its share of the machine's cores, and its threads."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that `docker --cpus`, Kubernetes or systemd allows: the least of our cgroups'."""
    quotas = [math.inf]
    lines = membership.read_text().splitlines() if membership.exists() else []
    own_groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines]
    for group in {Path(), *own_groups, *(parent for own in own_groups for parent in own.parents)}:
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # no such file, or "max"
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                quotas.append(allowed / period if allowed > 0 else math.inf)
    return min(quotas)


# Kubeflow and Volcano start one process in each pod, and name no LOCAL_RANK.
IS_IN_JOB = all(os.environ.get(name, "").isdecimal() for name in ("WORLD_SIZE", "RANK"))
UNDER_TORCHRUN = IS_IN_JOB and "LOCAL_RANK" in os.environ
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if IS_IN_JOB else 1
RANK = int(os.environ["RANK"]) if IS_IN_JOB else 0
LOCAL_RANK = int(os.environ["LOCAL_RANK"]) if UNDER_TORCHRUN else 0
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
VISIBLE_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MACHINE_CORES = math.ceil(min(VISIBLE_CORES, cpu_quota()))
CORES = max(1, MACHINE_CORES // LOCAL_WORLD_SIZE)  # this process's share


BEGAN = time.monotonic()


# Work in threads, for decoding and models, which release the GIL.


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
