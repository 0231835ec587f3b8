"""`plainfit.train`: train.py in a process of its own, since training sets seeds, threads and signal handlers."""

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

from filelock import FileLock

import config
from errors import UserError
from extras import leashed

SCRIPT = Path(config.__file__).with_name("train.py")


def as_flags(options: dict[str, Any]) -> list[str]:
    words = []
    for key, value in options.items():
        if value is None and (key == "config" or config.DEFAULTS.get(key) is not None):
            continue  # null is no value of this option, so it is as if not given
        if isinstance(value, list | tuple | set):
            words += [config.flag(key), *map(str, value)] if value else []
        else:
            words.append(f"{config.flag(key)}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def train(data: str | os.PathLike, options: dict[str, Any]) -> config.Config:
    """Shows the script's log as it comes. Returns the options, which name the run folder."""
    flags = as_flags({"data": os.fspath(data), **options})
    cfg = config.parse(flags)
    if cfg.preview:
        raise UserError("preview trains nothing, so there is no model to return. Run train.py for it.")
    # Not the caller's stdin, and a group of its own, so that Ctrl-C arrives once whether from a terminal or a notebook.
    pipes: dict = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    if sys.platform == "win32":
        pipes["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    last_lines: deque[str] = deque(maxlen=30)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, FileLock(Path(scratch, "leash")) as leash:
        command = [sys.executable, leashed.__file__, leash.lock_file, str(SCRIPT), *flags]
        with subprocess.Popen(command, text=True, errors="replace", **pipes) as process:
            assert process.stderr is not None
            try:
                for line in process.stderr:
                    last_lines.append(line)
                    print(line, end="", file=sys.stderr, flush=True)
            except BaseException:
                leash.release()  # it saves first, and the same call resumes
                print(process.communicate()[1], end="", file=sys.stderr)
                raise
    if process.returncode:
        _, is_mistake, message = ("\n" + "".join(last_lines)).rpartition("\nerror: ")
        if is_mistake:
            raise UserError(message.strip())
        raise RuntimeError(f"train.py ended with status {process.returncode}:{message}")
    return cfg
