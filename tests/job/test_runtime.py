"""Signals, workers and the machine's limits."""

import os
import signal
import subprocess
import sys
import warnings
from itertools import count
from pathlib import Path

import pytest
import torch
import tqdm

from helpers import (
    ROOT,
    TINY,
    draw_set,
    finish,
    start,
    train,
    wait_for,
)
from plainfit.errors import UserError
from plainfit.job import devices
from plainfit.job.process import cpu_quota
from plainfit.logs import progress_bar


def test_sigterm_to_every_process_saves(data, plain, tmp_path):
    job = f"train --data {data} --output-dir {tmp_path / 'out'} {TINY} --workers 2"
    fault = {
        "FAULT": "term 0 3",
        "FAULT_MARK": str(tmp_path / "mark"),
        "OMP_NUM_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "2",
    }
    assert "saved at step 3" in finish(start("tests/jobs.py", f"'{job}'", **fault), status=143)[1]


def test_a_killed_worker_is_a_message(data, tmp_path):
    launch = start("train.py", f"--data {data} --output-dir {tmp_path} {TINY} --epochs 9999 --workers 1")
    wait_for(lambda: (tmp_path / "log.txt").exists() or launch.poll() is not None)
    (worker,) = Path(f"/proc/{launch.pid}/task/{launch.pid}/children").read_text().split()
    os.kill(int(worker), signal.SIGKILL)
    err = finish(launch, status=1)[1]
    assert "error: a loader worker was killed" in err and "Traceback" not in err


@pytest.mark.parametrize("cache_flag", ["true", "false"])  # the cache's workers, and the loader's
def test_a_worker_leaves_if_its_parent_died_while_it_started(tmp_path, cache_flag):
    program = """import os, sys, time, config, train
from torch.utils.data._utils import worker
parent, real_loop = os.getpid(), worker._worker_loop
def loop_of_an_orphan(*args):
    if os.getppid() == parent:
        os.kill(parent, 9)
    while os.getppid() == parent:
        time.sleep(0.01)
    real_loop(*args)
worker._worker_loop = loop_of_an_orphan
train.main(config.parse(sys.argv[1:]))"""
    (tmp_path / "orphan.py").write_text(program)
    data = draw_set(tmp_path / "data", 1000 if cache_flag == "true" else 5)  # a small cache needs no workers
    words = f"--data {data} --output-dir {tmp_path / 'out'} {TINY} --workers 1 --cache {cache_flag}"
    finish(start(tmp_path / "orphan.py", words), -signal.SIGKILL)  # returns when the worker has closed the pipe


def test_a_signal_ends_a_wait_for_images_that_never_come():
    program = """import os, threading
from plainfit.job import runtime as stopping
stopping.PATIENCE_SECONDS = 0.2
with stopping.deferred_signals(), stopping.waiting_for_input():
    os.kill(os.getpid(), 15)
    threading.Event().wait()"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 143 and "no images were arriving" in done.stderr


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_the_cgroup_quota(tmp_path, limits, cores):
    for name, text in {**limits, "membership": "0::/pod/app\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


def test_deterministic_reaches_torch(data, tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert not torch.are_deterministic_algorithms_enabled()
    train(data, tmp_path, f"{TINY} --epochs 1 --deterministic")
    assert torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("fault", "said"), [("driver", "needs a driver for CUDA"), ((6, 1), "this one is sm_61"), ((12, 0), "is sm_120")]
)
def test_a_torch_that_does_not_fit_the_gpu_is_explained(monkeypatch, capsys, request, fault, said):
    def is_available():
        if fault == "driver":
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please", stacklevel=1)
        return fault != "driver"

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: fault)
    devices.cuda_problem.cache_clear()
    request.addfinalizer(devices.cuda_problem.cache_clear)
    with pytest.raises(UserError, match=f"{said}.*pip install"):
        devices.pick_device("cuda")
    assert devices.pick_device("auto").type == "cpu" and said in capsys.readouterr().err


def test_without_a_terminal_a_long_wait_shows_its_progress_in_lines(monkeypatch, capsys):
    seconds = count(step=8)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(seconds))
    assert sum(progress_bar("Reading", 10, range(10))) == 45
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert 2 <= len(lines) < 6 and all(line.startswith("Reading: ") and "\r" not in line for line in lines)


@pytest.mark.parametrize("script", ["train.py", "minimal/train.py"])
def test_an_error_is_the_last_thing_printed(tmp_path, script):
    """Triton 3.9 follows it with a list of leaks, unless its objects are freed."""
    words = f"--data {tmp_path / 'missing'} --output-dir {tmp_path / 'out'} --device cpu".split()
    done = subprocess.run([sys.executable, ROOT / script, *words], capture_output=True, text=True, timeout=120)
    assert "error: " in done.stderr.splitlines()[-1]
