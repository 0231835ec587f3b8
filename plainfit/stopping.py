"""Stop signals: held back until the loop can save, kept from loader workers, and obeyed at once when it is stuck."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker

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
