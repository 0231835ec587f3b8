"""Choose a device and a precision, and use them well."""

import ctypes
import os
import re
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch

from plainfit.errors import UserError
from plainfit.job.process import LOCAL_RANK, LOCAL_WORLD_SIZE, WORLD_SIZE
from plainfit.logs import log

FITTING_TORCH = (
    "Install a torch that fits the driver and the GPU: pip install --force-reinstall torch torchvision --index-url "
    "https://download.pytorch.org/whl/cu130. For a GPU older than the RTX 20 series, or a driver older than 580, take "
    "cu126 instead. That has no kernels for the RTX 50 series, where the driver must be updated."
)
PROCESS_SETTINGS = threading.Lock()  # held while one is changed and put back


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
    # Newer versions of torch also know the exceptions, such as Jetson's GPUs.
    runs_on = getattr(torch.cuda, "_code_compatible_with_device", lambda gpu, code: code <= gpu < (code // 10 + 1) * 10)
    gpu = 10 * major + minor
    fits = (int(code) <= gpu if kind == "compute" else runs_on(gpu, int(code)) for kind, code in builds)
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


def can_compile(device: torch.device) -> bool:
    """torch.compile needs a compiler, and on CUDA also Triton."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type == "cuda":
        return find_spec("triton") is not None and any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang", "cl"]))
    return any(map(shutil.which, compilers))


def amp_dtype(amp: str | bool, device: torch.device) -> torch.dtype | None:
    if amp == "bf16" or (amp in ("auto", True) and has_fast_bf16(device)):
        return torch.bfloat16
    if amp == "fp16" or (amp in ("auto", True) and device.type == "cuda"):
        return torch.float16
    if amp is True:
        log(f"amp: this {device.type} gains nothing from mixed precision, so float32 is used; --amp bf16 forces it")
    return None


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - began


def matrix_flops(device: torch.device, dtype: torch.dtype | None) -> float:
    """Each second, from a short measurement."""
    is_emulated = device.type == "cpu" and not (dtype == torch.bfloat16 and has_fast_bf16(device))
    side = 4096 if device.type == "cuda" else 1024
    matrix = torch.ones(side, side, dtype=None if is_emulated else dtype, device=device)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(4))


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
