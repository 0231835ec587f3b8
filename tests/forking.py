"""Run a script in processes that are forked from one that has imported torch already, which takes 10 CPU-seconds.

Nothing of plainfit is imported there, so each process reads its own environment and its own copy of the code.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

PRELOADED = ["torch", "torch._dynamo", "torchvision", "timm", "timm.optim", "timm.data", "timm.loss", "timm.utils"]
ROOT = Path(__file__).resolve().parents[1]
SECONDS = 240


def as_program(argv, environment, folder, outputs):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(outputs, name), os.O_WRONLY | os.O_APPEND), number)
    multiprocessing.set_start_method("fork", force=True)
    installed = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(ROOT) or ".venv" in entry]
    sys.argv = argv
    sys.path[:] = [os.path.dirname(argv[0]), *filter(None, environment["PYTHONPATH"].split(os.pathsep)), *installed]
    runpy.run_path(argv[0], run_name="__main__")


def run_forked(argv, environments):
    """One process for each environment. Gives (the first failing status or 0, stdout, stderr).

    As under torchrun, a failure ends the other processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as outputs:
        out, err = Path(outputs, "out"), Path(outputs, "err")
        out.touch(), err.touch()
        jobs = [context.Process(target=as_program, args=(argv, env, os.getcwd(), outputs)) for env in environments]
        for job in jobs:
            job.start()
        running, status, deadline = {job.sentinel: job for job in jobs}, 0, time.monotonic() + SECONDS
        try:
            while running:
                ended = wait(list(running), deadline - time.monotonic())
                assert ended, f"timed out: {err.read_text()}"
                job = running.pop(ended[0])
                job.join()
                if job.exitcode and not status:
                    status = job.exitcode
                    for other in running.values():
                        other.terminate()
        finally:
            for job in running.values():
                job.kill()
        return status, out.read_text(), err.read_text()
