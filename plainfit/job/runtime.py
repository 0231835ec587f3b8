"""Start and end a script's process: its device, its seeds, its connection to the other ranks, and stop signals.

A signal is held back until the loop can save, kept from loader workers, and obeyed at once when the loop is stuck.
"""

import atexit
import ctypes
import gc
import math
import multiprocessing
import os
import platform
import random
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing import resource_tracker

import numpy as np
import torch
import torch.distributed as dist

from plainfit.errors import LAUNCHER_PID, UserError
from plainfit.job import devices
from plainfit.job.process import CORES, IS_IN_JOB, LOCAL_WORLD_SIZE, RANK, UNDER_TORCHRUN, WORLD_SIZE
from plainfit.job.ranks import gather
from plainfit.logs import log

PEER_TIMEOUT = timedelta(hours=1)  # of silence. A rank that is at work says so every minute.


def refuse_half_a_job() -> None:
    """Processes that were started together, and cannot find each other, would each do all the work alone."""
    if WORLD_SIZE > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(f"WORLD_SIZE is {WORLD_SIZE}, but MASTER_ADDR and MASTER_PORT do not say where rank 0 is")
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if not IS_IN_JOB and (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            raise UserError(
                f"this is one of {count} processes ({name}) that do not form a job. Start one task on each machine, "
                "and let that run torchrun: see 'Several machines' in docs/reliability.md. "
                "If each is to work by itself, set RANK=0 and WORLD_SIZE=1."
            )


def start(device_name: str, deterministic: bool = False) -> torch.device:
    """Choose the device, tune the process for it and join the other ranks."""
    if not gc.isenabled():
        gc.freeze()  # no collection needs to visit what the imports made
        if torch.__version__ >= "2.15":  # this costs a second, but a newer Triton lists frozen objects as leaks
            atexit.register(gc.unfreeze)
        gc.enable()
    refuse_half_a_job()
    device = devices.pick_device(device_name)
    # With several processes torchrun allows each one thread, which leaves a many-core CPU idle.
    limited_by_torchrun = LOCAL_WORLD_SIZE > 1 and os.environ.get("OMP_NUM_THREADS") == "1"
    torch.set_num_threads(CORES if limited_by_torchrun else min(CORES, torch.get_num_threads()))
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if UNDER_TORCHRUN:
        threading.Thread(target=stop_when_orphaned, args=(LAUNCHER_PID,), daemon=True).start()
    if WORLD_SIZE > 1 and not dist.is_initialized():
        waiting = (
            f"Waiting for the {WORLD_SIZE} processes of this job to meet. To run alone, set RANK=0 and WORLD_SIZE=1."
        )
        note = threading.Timer(20, log, (waiting, True))
        note.daemon = True
        note.start()
        store = fresh_store()
        note.cancel()
        store.set(f"device/{RANK}", device.type)  # ranks with different backends would never connect
        if len(kinds := {store.get(f"device/{rank}").decode() for rank in range(WORLD_SIZE)}) > 1:
            store.add("refused", 1)
            while RANK == 0 and store.add("refused", 0) < WORLD_SIZE:  # the store may live in this process
                time.sleep(0.05)
            raise UserError(
                f"the processes of this job differ in their device: {' and '.join(sorted(kinds))}. This one has "
                f"{device.type}. Mend the machine that lacks its GPU, or give all the same --device."
            )
        # Flags and counts travel on gloo also beside NCCL, so exchanging them never waits for the GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=RANK, world_size=WORLD_SIZE, timeout=PEER_TIMEOUT)
    return device


def shared_amp_dtype(amp: str | bool, device: torch.device) -> torch.dtype | None:
    """One that suits the devices of all ranks. Only float16 scales its gradients, so two kinds cannot be summed."""
    each = set(gather(devices.amp_dtype(amp, device)))
    return None if None in each else torch.float16 if torch.float16 in each else torch.bfloat16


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


def seed_all(*keys: int, device: torch.device | None = None) -> None:
    """Make the global generators, which timm and dropout draw from, a function of `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


# Stop signals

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
