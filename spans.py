"""Timing for analyze_profile.py: PROFILE lines on stderr, and windows of torch.profiler."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import runtime


def announce(script: str, batch_size: int, workers: int, device: torch.device) -> None:
    """Tell the analyzer what it needs to turn spans into images a second and advice."""
    sizes = {"world_size": runtime.WORLD_SIZE, "batch_size": batch_size, "workers": workers, "cores": runtime.CORES}
    info = {"script": script, "rank": runtime.RANK, **sizes, "device": device.type}
    runtime.log(f"profile-info {json.dumps(info)}", every_rank=True)


class Spans:
    """The spans of one thread: `with spans("forward", on_device=True): ...`."""

    def __init__(self, enabled: bool, op: str, worker: int | None = None, device: torch.device | None = None) -> None:
        self.enabled = enabled
        self.track = f"[{op}|{runtime.RANK}]" if worker is None else f"[{op}|{runtime.RANK}.{worker}]"
        self.device_type = device.type if device else "cpu"
        self.pending: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()
        if enabled and self.device_type == "cuda":
            self.origin = self.mark()  # ties the device's clock to the wall clock
            self.origin.synchronize()
            self.origin_us = time.time_ns() // 1000

    @contextmanager
    def __call__(self, name: str, on_device: bool = False) -> Iterator[None]:
        if not self.enabled:
            yield
        elif on_device and self.device_type == "cuda":
            begin = self.mark()
            yield
            self.pending.append((name, begin, self.mark()))
            self.flush(wait=False)
        else:
            begin_us = time.time_ns() // 1000
            yield
            if on_device and self.device_type == "mps":
                torch.mps.synchronize()
            self.write(name, begin_us, time.time_ns() // 1000)

    @staticmethod
    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def flush(self, wait: bool = True) -> None:
        """Write the CUDA spans that have ended; with `wait`, all of them."""
        while self.pending and (wait or self.pending[0][2].query()):
            name, begin, end = self.pending.popleft()
            end.synchronize()
            begin_us = self.origin_us + round(self.origin.elapsed_time(begin) * 1000)
            self.write(name, begin_us, begin_us + round(begin.elapsed_time(end) * 1000))

    def write(self, name: str, begin_us: int, end_us: int) -> None:
        # One short write is atomic on a pipe, so the lines of several processes never interleave.
        event = f"{name}#{self.track}"
        with suppress(OSError):  # the analyzer may have gone
            os.write(2, f"PROFILE\tpid:{os.getpid()}\t{event}_0:{begin_us} {event}_1:{end_us}\n".encode())


@contextmanager
def trace_window(steps: list[int] | None, steps_done: int, folder: Path) -> Iterator[Callable[[], None]]:
    """Record steps[0] to steps[1] with torch.profiler. Call what this yields after every step."""
    if steps is None or steps[1] <= steps_done:
        if steps:
            runtime.log(f"trace_steps: the run is already at step {steps_done}, so nothing is recorded")
        yield lambda: None
        return

    def save(profiler: torch.profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank{runtime.RANK}.json.gz"))
        runtime.log(f"Trace saved. Read it with: python analyze_profile.py {folder}")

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
            runtime.log(f"trace_steps: the run ended before step {steps[0]}, so nothing was recorded")
