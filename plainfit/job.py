"""This process's place in its job: its rank, and its share of the machine's cores."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path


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


UNDER_TORCHRUN = all(name in os.environ for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if UNDER_TORCHRUN else 1
RANK = int(os.environ["RANK"]) if UNDER_TORCHRUN else 0
LOCAL_RANK = int(os.environ["LOCAL_RANK"]) if UNDER_TORCHRUN else 0
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
VISIBLE_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MACHINE_CORES = math.ceil(min(VISIBLE_CORES, cpu_quota()))
CORES = max(1, MACHINE_CORES // LOCAL_WORLD_SIZE)  # this process's share


BEGAN = time.monotonic()
