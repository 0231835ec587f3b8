"""`plainfit.train`: train.py in a process of its own, since training sets seeds, threads and signal handlers."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from plainfit import commands
from plainfit.errors import UserError
from plainfit.options import arguments
from plainfit.options.options import DEFAULTS, Config

# Names a folder that the caller shares with train.py. The caller holds the lock in it for as long as it wants the run.
CALLER_VARIABLE = "PLAINFIT_CALLER"
PARENT_LOCK, ANSWER = "parent_lock", "run.json"


def as_flags(options: dict[str, Any]) -> list[str]:
    words = []
    for key, value in options.items():
        if value is None and (key == "config" or DEFAULTS.get(key) is not None):
            continue  # null is no value of this option, so it is as if not given
        if value is None:
            words.append(f"{arguments.flag(key)}=null")
        elif isinstance(value, list | tuple | set):
            words += [arguments.flag(key), *map(str, value)] if value else []
        else:
            words.append(f"{arguments.flag(key)}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def train(data: str | os.PathLike, options: dict[str, Any]) -> list:
    """Returns the run's folder, its device, and the files that register its model."""
    command = commands.command("train.py", as_flags({"data": os.fspath(data), **options}))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as shared,
        FileLock(Path(shared, PARENT_LOCK)) as parent_lock,
    ):
        run_as_child(command, commands.environment() | {CALLER_VARIABLE: shared}, parent_lock)
        return json.loads(Path(shared, ANSWER).read_text())


def run_as_child(command: list[str], environment: dict[str, str], parent_lock: BaseFileLock) -> None:
    """Shows the script's log as it comes, and raises its error."""
    # Not the caller's stdin, and a group of its own, so that Ctrl-C arrives once whether from a terminal or a notebook.
    pipes: dict = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    if sys.platform == "win32":
        pipes["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    last_lines: deque[str] = deque(maxlen=30)
    with subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                last_lines.append(line)
                print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            parent_lock.release()  # it saves first, and the same call resumes
            print(process.communicate()[1], end="", file=sys.stderr)
            raise
    if process.returncode:
        _, is_mistake, message = ("\n" + "".join(last_lines)).rpartition("\nerror: ")
        if is_mistake:
            raise UserError(message.strip())
        raise RuntimeError(f"train.py ended with status {process.returncode}:{message}")


def answer_caller(cfg: Config) -> None:
    """train.py's side. If `plainfit.train` started it, say where the model will be, and stop when the caller does."""
    shared = os.environ.pop(CALLER_VARIABLE, None)
    if shared is None:
        return
    if cfg.preview or not cfg.epochs:
        raise UserError("with preview or epochs 0 nothing trains, so there is no model to return. Run train.py for it.")
    Path(shared, ANSWER).write_text(json.dumps([cfg.output_dir, cfg.device, cfg.ExtraImport]))
    threading.Thread(target=stop_when_free, args=(Path(shared, PARENT_LOCK),), daemon=True).start()


def stop_when_free(parent_lock: Path) -> None:
    """The system frees the lock however the caller ends. Windows cannot send SIGTERM from outside the process."""
    with FileLock(parent_lock).acquire(poll_interval=0.2):
        signal.raise_signal(signal.SIGTERM)
