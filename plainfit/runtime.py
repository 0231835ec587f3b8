"""Start and end a script's process: its device, its threads, its seeds and its connection to the other ranks."""

import atexit
import ctypes
import gc
import os
import platform
import random
import threading
import time
import uuid
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from plainfit.devices import pick_device
from plainfit.errors import LAUNCHER_PID
from plainfit.job import CORES, LOCAL_WORLD_SIZE, RANK, UNDER_TORCHRUN, WORLD_SIZE
from plainfit.ranks import gather
from plainfit.stopping import stop_when_orphaned

PEER_TIMEOUT = timedelta(hours=1)  # another machine may be building its cache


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


def seed_all(*keys: int, device: torch.device | None = None) -> None:
    """Make the global generators, which timm and dropout draw from, a function of `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
