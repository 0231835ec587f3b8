"""The process and its peers: device, ranks, seeds, messages and stop signals."""

import atexit
import ctypes
import gc
import math
import multiprocessing
import os
import platform
import random
import re
import shutil
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from itertools import chain
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from errors import LAUNCHER_PID, UserError

T = TypeVar("T")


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
PEER_TIMEOUT = timedelta(hours=1)  # another machine may be building its cache
LINE_SECONDS = 20  # between the lines that stand in for a progress bar
FITTING_TORCH = (
    "Install a torch that fits the driver and the GPU: pip install --force-reinstall torch torchvision --index-url "
    "https://download.pytorch.org/whl/cu130. For a GPU older than the RTX 20 series, or a driver older than 580, take "
    "cu126 instead. That has no kernels for the RTX 50 series, where the driver must be updated."
)
PROCESS_SETTINGS = threading.Lock()  # held while one is changed and put back


def log(message: str, every_rank: bool = False) -> None:
    if RANK == 0 or every_rank:
        # A closed pipe or terminal must not cost the run, least of all in the middle of its last save.
        with suppress(OSError), tqdm.external_write_mode(sys.stderr, nolock=True):
            line = message.encode(errors="backslashreplace").decode() + "\n"  # a file's name need not be valid text
            sys.stderr.write(line)  # one write, so that lines of several processes never interleave


class BarAsLines:
    """Where a bar cannot be redrawn, as in a file or a notebook, each drawing becomes a line of the log."""

    def write(self, drawing: str) -> None:
        if drawing.strip():
            log(drawing.strip())


def progress_bar(description: str, total: int | None, items: Iterable | None = None, **options: Any) -> tqdm:
    if sys.stderr.isatty():
        options |= {"dynamic_ncols": True}
    else:
        options |= {"file": BarAsLines(), "position": 0, "miniters": 1, "delay": 5, "mininterval": LINE_SECONDS}
    return tqdm(items, description, total, leave=False, disable=RANK != 0, **options)


@cache
def cuda_problem() -> str | None:
    """Why this torch cannot use the machine's NVIDIA GPU, if it has one."""
    with PROCESS_SETTINGS, warnings.catch_warnings(record=True) as caught:  # torch only warns of an old driver
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    complaints = [str(warning.message).split(". ")[0] for warning in caught if "CUDA" in str(warning.message)]
    about = f"torch {torch.__version__}"
    if not is_available:
        if complaints:
            return f"{about} needs a driver for CUDA {torch.version.cuda}: {complaints[0]}"
        return f"{about} was built without CUDA" if not torch.version.cuda and shutil.which("nvidia-smi") else None
    major, minor = torch.cuda.get_device_capability(min(LOCAL_RANK, torch.cuda.device_count() - 1))
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later GPUs of its own generation, and PTX (compute_) on all later ones.
    fits = (
        int(arch) <= 10 * major + minor and (kind == "compute" or int(arch) // 10 == major) for kind, arch in builds
    )
    if builds and not any(fits):
        return f"{about} has kernels for {', '.join(torch.cuda.get_arch_list())}, and this one is sm_{major}{minor}"
    return None


def pick_device(name: str) -> torch.device:
    name = name.lower()
    problem = cuda_problem() if name == "auto" or name.startswith("cuda") else None
    if problem and name != "auto":
        raise UserError(f"{problem}. {FITTING_TORCH}")
    if problem:
        log(f"Warning: the GPU is not used. {problem}. {FITTING_TORCH}")
    if name == "auto":
        name = "cpu"
        if torch.cuda.is_available() and not problem:
            name = "cuda"
        elif torch.backends.mps.is_available() and WORLD_SIZE == 1:
            name = "mps"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not '{name}'")
    if name == "mps" and (not torch.backends.mps.is_available() or WORLD_SIZE > 1):
        raise UserError("device mps needs an Apple GPU and a single process. Use --device cpu.")
    if name.startswith("cuda:") and LOCAL_WORLD_SIZE > 1:
        raise UserError("each process needs its own GPU: use --device cuda, and choose with CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", LOCAL_RANK) if name == "cuda" else torch.device(name)
    if device.type == "cuda":
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if device.index >= gpus:
            raise UserError(
                f"{device} is not there: torch sees {gpus} GPUs. Use --device cpu, another GPU or fewer processes."
            )
    return device


def start(device_name: str, deterministic: bool = False) -> torch.device:
    """Choose the device, tune the process for it and join the other ranks."""
    if not gc.isenabled():
        gc.freeze()  # no collection needs to visit what the imports made
        if torch.__version__ >= "2.15":  # this costs a second, but a newer Triton lists frozen objects as leaks
            atexit.register(gc.unfreeze)
        gc.enable()
    device = pick_device(device_name)
    # With several processes torchrun allows each one thread, which leaves a many-core CPU idle.
    limited_by_torchrun = LOCAL_WORLD_SIZE > 1 and os.environ.get("OMP_NUM_THREADS") == "1"
    torch.set_num_threads(CORES if limited_by_torchrun else min(CORES, torch.get_num_threads()))
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if UNDER_TORCHRUN:
        threading.Thread(target=stop_when_orphaned, args=(LAUNCHER_PID,), daemon=True).start()
    if WORLD_SIZE > 1 and not dist.is_initialized():
        # Flags and counts travel on gloo also beside NCCL, so exchanging them never waits for the GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=fresh_store(), rank=RANK, world_size=WORLD_SIZE, timeout=PEER_TIMEOUT)
    return device


def fresh_store() -> dist.Store:
    """torchrun's store outlives a restart, and new ranks would find the dead ones' addresses in it. So each rank
    asks rank 0, under a name of its own, for a prefix that no earlier start has used."""
    store, name = next(dist.rendezvous("env://", timeout=PEER_TIMEOUT))[0], uuid.uuid4().hex
    if RANK > 0:
        store.set(f"asking/{RANK}", name)
        name = store.get(f"answer/{name}").decode()
    deadline = time.monotonic() + PEER_TIMEOUT.total_seconds()
    store.add(f"joined/{name}", 1)
    while RANK == 0 and store.add(f"joined/{name}", 0) < WORLD_SIZE and time.monotonic() < deadline:
        for rank in range(1, WORLD_SIZE):
            store.set(f"answer/{store.get(f'asking/{rank}').decode()}", name)
        time.sleep(0.05)
    return dist.PrefixStore(name, store)


def finish() -> None:
    if dist.is_initialized():
        gather(None)  # no rank hangs up while another still reads from it
        dist.destroy_process_group()


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, and the next step pays page faults to get it again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def compute_on_one_core() -> int:
    """For the calling thread alone. Returns the number that it had. torch also makes a new number that of every
    later thread, which may be an application's, so another thread sets that back."""
    with PROCESS_SETTINGS:
        before = torch.get_num_threads()
        if before > 1:
            torch.set_num_threads(1)
            setting_back = threading.Thread(target=torch.set_num_threads, args=(before,))
            setting_back.start()
            setting_back.join()
    return before


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def amp_dtype(amp: str | bool, device: torch.device) -> torch.dtype | None:
    if amp == "bf16" or (amp in ("auto", True) and has_fast_bf16(device)):
        return torch.bfloat16
    if amp == "fp16" or (amp in ("auto", True) and device.type == "cuda"):
        return torch.float16
    if amp is True:
        log(f"amp: this {device.type} gains nothing from mixed precision, so float32 is used; --amp bf16 forces it")
    return None


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    """Mixed precision, if there is a `dtype`."""
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def copied_ahead(copies: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """`copies` moves a batch, a tuple with tensors, to the GPU as it is taken. The next one is taken on a stream of
    its own while the GPU computes on this one."""
    copy_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    on_device, ready = chain(copies, [None]), None
    while True:
        with torch.cuda.stream(copy_stream):
            upcoming = next(on_device)
        if ready is not None:
            yield ready
        if upcoming is None:
            return
        compute_stream.wait_stream(copy_stream)
        for tensor in (value for value in upcoming if isinstance(value, torch.Tensor)):
            tensor.record_stream(compute_stream)  # or the next copy could reuse its memory too early
        ready = upcoming


def peak_memory_mib(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) // 2**20
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS; the second is the peak working set
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1] // 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)


def seed_all(*keys: int, device: torch.device | None = None) -> None:
    """Make the global generators, which timm and dropout draw from, a function of `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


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


# Stop signals are held back until the loop can save, kept from loader workers, and obeyed at once when it is stuck.

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
PATIENCE_SECONDS = 10  # torchrun and Slurm kill after 30
input_waits: list[float] = []  # when each wait for images that is now under way began


@contextmanager
def waiting_for_input() -> Iterator[None]:
    """Marks a wait that may never end, as on a dead network disk. A signal ends the process there without a save."""
    input_waits.append(time.monotonic())
    try:
        yield
    finally:
        input_waits.pop()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect stop signals in a list instead of dying, so that the loop can save first."""
    received: list[int] = []
    first_at, ended = math.inf, threading.Event()

    def collect(number: int, _frame: object) -> None:
        nonlocal first_at
        if number == signal.SIGINT and time.monotonic() > first_at + PATIENCE_SECONDS:
            raise KeyboardInterrupt  # the loop is stuck. An immediate repeat is only torchrun passing the first one on.
        first_at = min(first_at, time.monotonic())
        received.append(number)

    def leave_if_stuck() -> None:
        while not ended.wait(0.2):
            if any(time.monotonic() > max(began, first_at) + PATIENCE_SECONDS for began in list(input_waits)):
                with suppress(OSError):
                    os.write(2, b"Stopped while no images were arriving. The same command resumes the last save.\n")
                os._exit(128 + received[0])

    under_nohup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
    watched = [number for number in STOP_SIGNALS if not (under_nohup and number.name == "SIGHUP")]
    before = [signal.signal(number, collect) for number in watched]
    threading.Thread(target=leave_if_stuck, daemon=True).start()
    try:
        yield received
    finally:
        ended.set()
        for number, handler in zip(watched, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def starting_workers() -> Iterator[None]:
    """A signal goes to any thread that does not block it. Only a block that a worker inherits covers all of its
    threads, including those that libraries start before `shelter_worker` runs."""
    if sys.platform != "linux":
        yield
        return
    if multiprocessing.get_start_method() != "fork":
        resource_tracker.ensure_running()  # starting it later would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shelter_worker(_worker: int) -> None:
    """Keep a loader worker alive through a signal meant for the job: its death would abort the last save."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    os.setpgid(0, 0)  # torchrun and terminals signal the whole group
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # outside the terminal's group, writing to it could stop us
    if sys.platform == "linux":  # Slurm signals every process, whatever its group
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=obey_parent_only, args=(os.getppid(),), daemon=True).start()


def obey_parent_only(parent: int) -> None:
    owner = multiprocessing.parent_process()  # with a fork server, that is not the parent
    # If the owner died before this worker asked for its parent, `parent` is whoever adopted it, and never changes.
    while os.getppid() == parent and (owner is None or owner.is_alive()):
        received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
        if received and received.si_pid == (owner.pid if owner else parent):
            break
    os._exit(0)


def stop_when_orphaned(parent: int) -> None:
    """A killed torchrun leaves its ranks running, and they would hold the run folder."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
