"""Timing for analyze_profile.py: PROFILE lines on stderr, and windows of torch.profiler."""

import json
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from plainfit.errors import quoted
from plainfit.job import devices
from plainfit.job.process import BEGAN, CORES, RANK, WORLD_SIZE
from plainfit.logs import log


def announce(script: str, batch_size: int, workers: int, device: torch.device, **about: object) -> None:
    """Tell the analyzer what it needs to turn spans into images a second, and into advice that applies to this run.
    Its `Info` lists the fields of `about` that it reads."""
    sizes = {"world_size": WORLD_SIZE, "batch_size": batch_size, "workers": workers, "cores": CORES}
    abilities = {
        "fast_amp": device.type == "cuda" or devices.has_fast_bf16(device),
        "can_compile": devices.can_compile(device),
    }
    tell(script, **sizes, device=device.type, host=socket.gethostname(), **abilities, **about)


def tell(script: str, **fields: object) -> None:
    """Adds to what `announce` has said."""
    inside = json.dumps({"script": script, "rank": RANK, "pid": os.getpid(), **fields})[1:-1]
    inside = inside.replace("{", "\\u007b").replace("}", "\\u007d")  # a brace would end the line's object
    log(f"profile-info {{{inside}}}", every_rank=True)


def now_us() -> int:
    return time.time_ns() // 1000


class CudaSpan(NamedTuple):
    name: str
    begin: torch.cuda.Event
    end: torch.cuda.Event
    begin_us: int | None  # known if the device was idle, and so began at once
    launched_us: int  # when the host had queued all of its work


class Spans:
    """The spans of one thread: `with spans("forward", on_device=True): ...`."""

    def __init__(self, enabled: bool, op: str, worker: int | None = None, device: torch.device | None = None) -> None:
        self.enabled, self.began_us = enabled, 0
        self.track = f"[{op}|{RANK}]" if worker is None else f"[{op}|{RANK}.{worker}]"
        self.device_type = device.type if device else "cpu"
        self.pending: deque[CudaSpan] = deque()
        if enabled and self.device_type == "cuda":
            self.origin = self.mark()  # ties the device's clock to the wall clock
            self.origin.synchronize()
            self.origin_us: float = now_us()

    @contextmanager
    def __call__(self, name: str, on_device: bool = False) -> Iterator[None]:
        if not self.enabled:
            yield
        elif on_device and self.device_type == "cuda":
            is_idle = torch.cuda.current_stream().query()  # asks without waiting
            begin, idle_at_us = self.mark(), now_us() if is_idle else None
            yield
            self.pending.append(CudaSpan(name, begin, self.mark(), idle_at_us, now_us()))
            self.flush(wait=False)
        else:
            begin_us = now_us()
            yield
            if on_device and self.device_type == "mps":
                torch.mps.synchronize()
            self.write(name, begin_us, now_us())

    @staticmethod
    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def flush(self, wait: bool = True) -> None:
        """Write the CUDA spans that have ended; with `wait`, all of them."""
        while self.pending and (wait or self.pending[0].end.query()):
            span = self.pending.popleft()
            span.end.synchronize()
            # elapsed_time is float32 milliseconds, too coarse over hours, so each span is timed from the one before.
            # One that found the device idle is timed by the wall clock, which also undoes the two clocks' drift.
            begin_us = span.begin_us or self.origin_us + 1000 * self.origin.elapsed_time(span.begin)
            end_us = begin_us + 1000 * span.begin.elapsed_time(span.end)
            self.origin, self.origin_us = span.end, end_us
            self.write(span.name, round(begin_us), round(end_us))
            if span.name in ("forward", "backward"):  # next to no backlog means that the device waits for the host
                self.write(f"{span.name}_backlog", span.launched_us, max(span.launched_us, round(end_us)))

    def write(self, name: str, begin_us: int, end_us: int) -> None:
        # One short write is atomic on a pipe, so the lines of several processes never interleave.
        event = f"{name}#{self.track}"
        with suppress(OSError):  # the analyzer may have gone
            os.write(2, f"PROFILE\tpid:{os.getpid()}\t{event}_0:{begin_us} {event}_1:{end_us}\n".encode())


startup = Spans(False, "start")  # of the phases before the first step


def profile_startup(enabled: bool) -> None:
    startup.enabled, startup.began_us = enabled, now_us() - round(1e6 * (time.monotonic() - BEGAN))
    if enabled:
        startup.write("imports", startup.began_us, now_us())


@contextmanager
def trace_window(steps: list[int] | None, steps_done: int, folder: Path) -> Iterator[Callable[[], None]]:
    """Record steps[0] to steps[1] with torch.profiler. Call what this yields after every step."""
    if steps is None or steps[1] <= steps_done:
        if steps:
            log(f"trace_steps: the run is already at step {steps_done}, so nothing is recorded")
        yield lambda: None
        return

    def save(profiler: torch.profiler.profile) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(folder / f"rank{RANK}.json.gz"))
        except Exception as error:  # a by-product must not cost the run
            log(f"Warning: the trace could not be saved in {folder}: {error}", every_rank=True)
        else:
            log(f"Trace saved. Read it with: python analyze_profile.py {quoted(folder)}")

    before = max(0, steps[0] - 1 - steps_done)
    warmup = min(1, before)
    active = steps[1] - steps_done - before
    schedule = torch.profiler.schedule(wait=before - warmup, warmup=warmup, active=active, repeat=1)

    def mark_step() -> None:
        if profiler.step_num + 1 == before + active and torch.distributed.is_initialized():
            # gloo's thread notes the end of DDP's sum after it has handed the result over. Stopping the profiler
            # first would have it write to freed memory. A barrier waits for that thread.
            torch.distributed.barrier()
        profiler.step()

    with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
        yield mark_step
        if profiler.step_num < before:
            log(f"trace_steps: the run ended before step {steps[0]}, so nothing was recorded")
