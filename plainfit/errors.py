"""A user's mistake becomes one message, a non-zero exit status and no traceback."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from plainfit.logs import log

OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED", re.IGNORECASE
)
LOST_WORKER = re.compile(r"DataLoader worker.*(killed by signal|exited unexpectedly)|Pin memory thread exited")
NO_SHARED_MEMORY = re.compile(
    r"shared memory ?\(shm\)|shared memory (file|object)|unable to (write|mmap).*</torch_|Bus error", re.IGNORECASE
)
WORKER_KILLED = "a loader worker was killed, probably for lack of memory. Lower --workers. The same command resumes."
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*Broken pipe|remote process exited|ncclRemoteError")
SILENT_PEER = re.compile(r"gloo.*Timed out|wait timeout after|collective operation timeout")
# Read early: train, evaluate and predict import this module first, and torchrun may die while they import torch.
LAUNCHER_PID = os.getppid()


class UserError(Exception):
    """Something that the user can mend. The message names the cause and the fix."""


class UnreadableImage(Exception):
    """The message says why, without the path."""


def fail(message: str) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)  # if rank 0 has the same to say, torchrun ends this process before it repeats it
    sys.stderr.write(f"error: {message}\n")
    sys.exit(1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Wrap a script's work. Faults in the code keep their traceback."""
    if hasattr(sys.stdout, "reconfigure"):  # a name from the disk need not be valid text, or fit the terminal's
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        fail(str(error).rsplit("UserError: ", 1)[-1].strip())  # a loader worker's error comes with its traceback
    except (MemoryError, RuntimeError) as error:
        if NO_SHARED_MEMORY.search(str(error)):
            fail(
                "/dev/shm is full. Enlarge it (docker run --shm-size 8g) or lower --workers. The same command resumes."
            )
        if LOST_WORKER.search(str(error)):
            fail(WORKER_KILLED)
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            fail(
                "out of memory. Close other programs, or take a smaller model or image size. "
                "In a training step, halve batch_size and double grad_accum_steps: "
                "that accumulates the same total batch, and the run resumes."
            )
        if SILENT_PEER.search(str(error)):
            fail(
                "another process of this job has not answered in time. Its machine may hang or be cut off. "
                "The same command resumes."
            )
        if "Expected to have finished reduction" in str(error):
            fail("several processes cannot train weights that the model's output does not use. Delete or freeze them.")
        if LOST_PEER.search(str(error)):
            fail("another process of this job has stopped; its own log says why. The same command resumes.")
        raise


@contextmanager
def best_effort(name: str) -> Iterator[None]:
    """For work that a run can do without. Whatever goes wrong in it is a warning."""
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            sys.stderr.write(f"Warning: {name} failed, and the run goes on: {type(error).__name__}: {error}\n")


def root_cause(error: BaseException) -> str:
    """The hub's client wraps a refused connection or a bad certificate in advice of its own."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def quoted(word: object) -> str:
    """For a command that a message suggests, so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline([str(word)]) if sys.platform == "win32" else shlex.quote(str(word))


def abbreviate(names: Iterable[object], most: int = 10) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def optional_import(module: str, packages: str) -> ModuleType:
    if module.startswith("onnx"):  # ONNX Runtime reads this as it is imported, and otherwise reports to its makers
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs an optional package ({error}). Install it: pip install {packages}") from None


def read_text(path: str | Path) -> str:
    """The text of a file that a user wrote."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if "\0" not in text:
            return text
        seems = "UTF-16, or no text at all"
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        is_wide = b"\0" in error.object
        seems = "UTF-16" if is_wide else f"an older encoding, such as Latin-1 or Windows-1252 (line {line})"
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    raise UserError(
        f"{path} is not UTF-8 text: it looks like {seems}. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
    )


# What happens when the data is probably not what the user means.


ONLY_WARNS = ContextVar("only_warns", default=False)


def doubt(message: str) -> None:
    """For data that is probably not what the user means. The message names the flag that mends or confirms it."""
    if not ONLY_WARNS.get():
        raise UserError(message)
    log(f"Warning: {message}")


@contextmanager
def only_warning() -> Iterator[None]:
    """A doubt stops nothing here. The audit exists to look at such data, and a stopped run goes on as it began."""
    token = ONLY_WARNS.set(True)
    try:
        yield
    finally:
        ONLY_WARNS.reset(token)
