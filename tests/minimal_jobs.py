"""Run the scripts of minimal/, or of a copy, several times in one launch. Its modules are named like the root's.

    minimal_jobs.py FOLDER 'train --data ...' 'evaluate ...'

A job's error is printed, and the next goes on. 'die N' makes the next job die just before its N-th rename,
and 'stop N' ends it on every rank before epoch N.
"""

import importlib
import shlex
import sys
from pathlib import Path

MINIMAL = "--model test_resnet --pretrained false --img-size 32 --batch-size 8 --lr 0.01 --epochs 6 --workers 0"
MINIMAL += " --amp false --device cpu"
FOLDER = Path(__file__).resolve().parents[1] / "minimal"


def run_minimal(*jobs, folder=FOLDER, processes=0):
    """(stdout, stderr)"""
    from helpers import run

    return run(__file__, shlex.join([str(folder), *jobs]), processes, PYTHONPATH="")


def die_at_rename(number):
    replace, calls = Path.replace, []

    def counted(aside, path):
        calls.append(path)
        return sys.exit("died") if len(calls) == number else replace(aside, path)

    Path.replace = counted


def stop_at_epoch(train, number):
    train_one_epoch = train.train_one_epoch
    train.train_one_epoch = lambda *given: sys.exit("stopped") if given[2] == number else train_one_epoch(*given)


def run_jobs(folder, jobs):
    sys.path[0] = folder
    config = importlib.import_module("config")
    start, finish, devices = config.start, config.finish, []
    config.start = lambda name: devices.append(devices[0] if devices else start(name)) or devices[0]
    config.finish = lambda: config.gather(None)
    for job in jobs:
        sys.argv = shlex.split(job)
        if sys.argv[0] == "die":
            die_at_rename(int(sys.argv[1]))
            continue
        if sys.argv[0] == "stop":
            stop_at_epoch(importlib.import_module("train"), int(sys.argv[1]))
            continue
        vars(sys.modules.get("wandb", lambda: None))["run"] = None  # each job stands for a process of its own
        try:
            importlib.import_module(sys.argv[0]).main()
        except SystemExit as stop:
            print(f"exit: {stop.code}", file=sys.stderr)
    finish()


if __name__ == "__main__":
    run_jobs(sys.argv[1], sys.argv[2:])
