"""Run a script for as long as its caller holds a lock: python leashed.py LOCK SCRIPT [ARGUMENT ...]

The system frees the lock however the caller ends. The script then gets SIGTERM from within, which lets train.py save
first. Windows has no way to send that signal from outside.
"""

import os
import runpy
import signal
import sys
import threading

from filelock import FileLock


def stop_when_free(lock_file: str) -> None:
    with FileLock(lock_file).acquire(poll_interval=0.2):
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=stop_when_free, args=(sys.argv[1],), daemon=True).start()
    sys.argv = sys.argv[2:]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
