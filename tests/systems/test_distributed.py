"""Real torchrun jobs on gloo, over loopback."""

import json
import shlex
import shutil
import signal
from collections import Counter

import pytest
import torch

from helpers import (
    EVENTFUL,
    TINY,
    assert_same_run,
    draw_set,
    finish,
    free_port,
    history,
    run,
    saved,
    start,
    train,
    wait_for,
)
from plainfit.job.process import MACHINE_CORES

# No BatchNorm, dropout or mixing. SGD, because Adam would magnify rounding in gradients that are nearly zero.
PLAIN = f"{TINY} --model test_vit --model-kwargs patch_size=8 depth=1 --opt sgd"
SURVIVOR = f"{EVENTFUL} --epochs 3 --checkpoint-minutes 1e-9"


def job(data, out, flags):
    return shlex.quote(f"train --data {data} --output-dir {out} {flags}")


@pytest.fixture(scope="module")
def jobs(data, trained, tmp_path_factory):
    """Unbroken jobs, in one launch for each number of processes."""
    root = tmp_path_factory.mktemp("jobs")
    awkward = root / "awkward"  # fewer images than ranks, and whole batches that cannot be read
    draw_set(awkward / "train", 1)
    draw_set(awkward / "val", 1, seed=1, colours={"red": (200, 50, 40)})
    for i in range(7):
        (awkward / f"train/red/bad{i}.jpg").write_bytes(b"x" * i)  # jobs.py lets them through, as if they broke later
    evaluation = shlex.quote(f"evaluate {trained / 'checkpoint0002.pth'} {data / 'val'} --json --batch-size 4")
    two = [
        job(data, root / "plain", PLAIN),
        job(data, root / "2", SURVIVOR),
        job(data, root / "profiled", f"{TINY} --profile --workers 1 --trace-steps 2 3"),
    ]
    three = [job(data, root / "3", SURVIVOR), job(awkward, root / "tiny", f"{TINY} --batch-size 1")]
    outputs = {
        count: run("tests/jobs.py", " ".join([evaluation, *words]), count) for count, words in ((2, two), (3, three))
    }
    return root, outputs


@pytest.mark.parametrize("flags", ["--batch-size 16", "--batch-size 8 --grad-accum-steps 2"])
def test_two_processes_match_one(jobs, data, tmp_path, flags):
    one = saved(train(data, tmp_path, f"{PLAIN} {flags}"))["model"]
    torch.testing.assert_close(saved(jobs[0] / "plain")["model"], one, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("processes", [2, 3])
def test_evaluation_counts_each_image_once(jobs, trained, processes):
    scores, logged = json.loads(jobs[1][processes][0]), history(trained)[1]
    assert (scores["count"], scores["top1"]) == (15, logged["test_top1"])
    assert scores["loss"] == pytest.approx(logged["test_loss"], abs=1e-6)


def test_empty_shards_and_unreadable_batches_do_not_hang(jobs):
    assert [line["train_images"] for line in history(jobs[0] / "tiny")] == [3, 3]
    assert all(f"bad{i}.jpg" in jobs[1][3][1] for i in range(7))


def test_the_analyzer_reads_our_spans_and_traces(jobs, tmp_path):
    (tmp_path / "log").write_text(jobs[1][2][1])
    report = json.loads(run("analyze_profile.py", f"{tmp_path / 'log'} --json")[0])
    phases = {"data", "transfer", "forward", "backward", "optimizer", "sync", "evaluation", "checkpoint"}
    assert set(report["ops"]["train"]) == phases and set(report["ops"]["loader"]) == {"decode", "augment"}
    assert report["ops"]["train"]["forward"]["count"] == 2 * 2 * 3 and report["unmatched_events"] == 0
    assert report["run"]["images_per_s"] > 0
    traces = json.loads(run("analyze_profile.py", f"{jobs[0] / 'profiled/traces'} --json")[0])["traces"]
    assert [trace["rank"] for trace in traces] == [0, 1]


def test_three_processes_finish_by_themselves_after_a_kill(jobs, data, tmp_path):
    launcher = f"--max-restarts 1 --monitor-interval 0.1 --master-addr 127.0.0.1 --master-port {free_port()}"
    fault = {"FAULT": "kill 2 5", "FAULT_MARK": str(tmp_path / "mark")}
    _, err = finish(start("tests/jobs.py", job(data, tmp_path / "out", SURVIVOR), 3, launcher, **fault))
    assert "after step 4" in err
    assert_same_run(jobs[0] / "3", tmp_path / "out")


def test_two_machines_without_a_shared_disk_survive_a_killed_rank(jobs, data, tmp_path):
    launcher = f"--nnodes 2 --max-restarts 3 --master-addr 127.0.0.1 --master-port {free_port()}"
    env = {"FAULT": "kill 1 7", "FAULT_MARK": str(tmp_path / "mark")}
    env["OMP_NUM_THREADS"] = str(max(1, MACHINE_CORES // 2))  # the unbroken job's, to round alike
    agents = []
    for node in (0, 1):
        words = job(shutil.copytree(data, tmp_path / f"data{node}"), tmp_path / f"out{node}", SURVIVOR)
        agents.append(start("tests/jobs.py", words, 1, f"{launcher} --node-rank {node}", **env))
    try:
        errors = [finish(agent)[1] for agent in agents]
    finally:
        agents[1].kill()
    assert "after step 6" in errors[0] and not (tmp_path / "out1").exists()
    assert_same_run(jobs[0] / "2", tmp_path / "out0")


def test_one_signalled_rank_stops_all_and_another_count_loses_no_image(data, tmp_path):
    words, seen = job(data, tmp_path / "out", f"{EVENTFUL} --workers 1"), str(tmp_path / "seen")
    _, err = run("tests/jobs.py", words, 2, status=None, FAULT="term 1 2", FAULT_MARK=str(tmp_path / "mark"), SEEN=seen)
    assert "Stopped by signal 15 and saved at step 3" in err  # the ranks agree one step late
    run("tests/jobs.py", words, SEEN=seen)
    batches = [json.loads(line) for file in tmp_path.glob("seen*") for line in file.read_text().splitlines()]
    assert Counter((epoch, row) for epoch, rows in batches for row in rows) == {
        (epoch, row): 1 for epoch in (1, 2) for row in range(45)
    }


def test_a_rank_leaves_if_torchrun_died_while_it_started(tmp_path):
    program = """import os, time, config
os.kill(os.getppid(), 9)
from plainfit.job import runtime
runtime.start("cpu")
time.sleep(20)
print("still here")"""
    (tmp_path / "orphan.py").write_text(program)
    assert finish(start(tmp_path / "orphan.py", "", 1), -signal.SIGKILL)[0] == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_save_and_leave_when_torchrun_is_ended(data, tmp_path, number):
    launch = start("train.py", f"--data {data} --output-dir {tmp_path} {TINY} --epochs 9999 --workers 1", 2)
    wait_for(lambda: (tmp_path / "log.txt").exists() or launch.poll() is not None)
    launch.send_signal(number)
    _, err = finish(launch, status=None)  # returns when the last rank and worker has closed the pipe
    assert f"saved at step {saved(tmp_path)['training']['progress']['step']}." in err
