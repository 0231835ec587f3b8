"""Run one of the scripts with a mishap: mishaps.py KIND N SCRIPT ARGUMENT ...

kill, term: that signal comes at the N-th rename or batch. disk: no file may grow beyond N kilobytes.
save: at that moment, a person saves USERS_TEXT under the name of the command's -o.
"""

import os
import resource
import runpy
import signal
import sys
from itertools import count
from pathlib import Path

from plainfit.models import inference


def strike():
    if kind == "save":
        Path("download").write_text(os.environ["USERS_TEXT"])
        os.rename("download", sys.argv[sys.argv.index("-o") + 1])
    else:
        os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)


def watched(function):
    def counted(*arguments):
        if next(moments) == number:
            strike()
        return function(*arguments)

    return counted


if __name__ == "__main__":
    kind, number, moments = sys.argv[1], int(sys.argv[2]), count(1)
    sys.argv = sys.argv[3:]
    if kind == "disk":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000 * number, resource.RLIM_INFINITY))
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (the log is a file too)
    elif kind != "none":
        inference.logits_of = watched(inference.logits_of)
        os.replace = os.replace if kind == "save" else watched(os.replace)
    runpy.run_path(sys.argv[0], run_name="__main__")
