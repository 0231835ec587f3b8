"""Run the real train.py or evaluate.py several times in one launch, since importing torch is most of a test's time.

    jobs.py 'train --data ...' 'evaluate ...'

FAULT='kill 1 5' makes rank 1 kill itself in step 5, once, leaving the file FAULT_MARK. A signal's name sends that.
SEEN names a file prefix under which each rank records the images that it trained on.
"""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

import config
import evaluate
import train
from plainfit import errors
from plainfit.data import checks
from plainfit.job import ranks, runtime
from plainfit.job.process import RANK
from plainfit.training import loaders

model_input = loaders.TrainLoader.model_input


def watched_model_input(loader, batch, step):
    if "FAULT" in os.environ and not os.path.exists(os.environ["FAULT_MARK"]):
        kind, rank, at_step = os.environ["FAULT"].split()
        if (int(rank), int(at_step)) == (RANK, step + 1):
            Path(os.environ["FAULT_MARK"]).touch()
            # As Slurm does: from outside, and to every process.
            processes = [*(child.pid for child in multiprocessing.active_children()), os.getpid()]
            subprocess.run(f"kill -{kind.upper()} {' '.join(map(str, processes))}", shell=True)
    if "SEEN" in os.environ:
        with open(f"{os.environ['SEEN']}{RANK}", "a") as seen:
            seen.write(json.dumps([batch.request.epoch, batch.request.rows.tolist()]) + "\n")
    return model_input(loader, batch, step)


if __name__ == "__main__":
    if "START_METHOD" in os.environ:
        multiprocessing.set_start_method(os.environ["START_METHOD"])
    loaders.TrainLoader.model_input = watched_model_input
    checks.MOST_LOST_SHARE = 1
    finish, runtime.finish = runtime.finish, lambda: dist.is_initialized() and ranks.gather(None)
    with errors.reporting_errors():
        for job in sys.argv[1:]:
            script, *words = shlex.split(job)
            train.main(config.parse(words)) if script == "train" else evaluate.main(evaluate.parse_args(words))
        finish()
