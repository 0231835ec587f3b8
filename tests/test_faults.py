"""No crash, no hang and no lost file, whatever the surroundings do."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import cache
import errors
import evaluate as evaluate_script
import files
import loaders
import metrics
import predict as predict_script
import preprocess
import report
import runtime
import train as train_script
from errors import UserError
from helpers import (
    ALWAYS_SAVE,
    ROOT,
    TINY,
    Killed,
    assert_same_run,
    contents,
    draw_set,
    evaluate,
    finish,
    history,
    on_call,
    options,
    raising,
    run,
    saved,
    start,
    train,
    wait_for,
)

ONE_EPOCH = f"{TINY} --epochs 1"


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(("owner", "name"), [(report, "chart"), (report, "headline"), (SummaryWriter, "add_scalar")])
def test_a_failing_by_product_is_a_warning(data, plain, tmp_path, monkeypatch, capsys, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    assert_same_run(plain, train(data, tmp_path, f"{TINY} --use-tsboard"))
    assert "failed, and the run goes on: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("as_start", [False, True])
def test_a_finished_runs_best_model_is_not_taken_for_a_leftover(data, tmp_path, as_start):
    train(data, tmp_path, ONE_EPOCH)
    for path in tmp_path.iterdir():
        if path.name not in ("best.pth", "config.yaml"):
            path.unlink()
    before = contents(tmp_path)
    with pytest.raises(UserError, match="holds results"):
        train(data, tmp_path, ONE_EPOCH + f" --init-checkpoint {tmp_path}" * as_start)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("again", "kept"), [("", False), ("--lr 0.01", True)])
def test_a_dead_starts_model_is_kept_unless_this_run_makes_it_again(trained, tmp_path, again, kept):
    data, out = draw_set(tmp_path / "data", 5, colours={"a": (0, 0, 0), "b": (200, 200, 0)}), tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 1, raising(Killed()))
        train(data, out, f"{ONE_EPOCH} --init-checkpoint {trained}")
    head_fit = contents(out)["best.pth"]
    train(data, out, f"{ONE_EPOCH} --init-checkpoint {trained} {again}")
    assert contents(out).get("best.pth.bak") == (head_fit if kept else None)


def test_another_runs_model_in_a_resumed_folder_is_kept(data, plain, trained, tmp_path):
    out = shutil.copytree(plain, tmp_path / "out")
    torch.save({"weight": torch.ones(1)}, out / "best.pth")
    train(data, out, f"{TINY} --epochs 3")
    assert list(saved(out, "best.pth.bak")) == ["weight"] and saved(out, "best.pth")["epoch"] == 3


def test_a_hand_written_config_is_kept(data, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("epochs: 1  # mine")
    (tmp_path / "config.yaml.bak").write_text("older")
    flags = f"--config {tmp_path / 'config.yaml'} {TINY}"
    train(data, tmp_path, f"{flags} --epochs 1")
    assert "config.yaml.2.bak" in capsys.readouterr().err
    train(data, tmp_path, flags)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.bak")} == {
        "config.yaml.bak": "older",
        "config.yaml.2.bak": "epochs: 1  # mine",
    }


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl", "labels.json"])
def test_hand_made_labels_are_kept_and_our_own_replaced(trained, data, tmp_path, name):
    (tmp_path / name).write_text("path,label\n1.png,mine\n")
    for flags in ([], ["--topk", "2"], []):
        predict_script.main(
            predict_script.parse_args([str(trained), str(data / "val"), "-o", str(tmp_path / name), *flags])
        )
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["path,label\n1.png,mine\n"]
    if name.endswith(".json"):
        assert [row["label"] for row in json.loads((tmp_path / name).read_text())][::5] == ["blue", "green", "red"]


def test_evaluation_and_preview_keep_other_files(trained, data, tmp_path):
    theirs = ["metrics.json", "confusion.csv", "mistakes.csv", "report.html", "batch.png"]
    for name in theirs:
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        evaluate_script.main(evaluate_script.parse_args([str(trained), str(data), "--output-dir", str(tmp_path)]))
        train(data, tmp_path / "out", f"{TINY} --preview {tmp_path / 'batch.png'}")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.bak")} == {
        f"{name}.bak": "mine" for name in theirs
    }


@pytest.mark.parametrize(
    ("gone", "during", "call"),
    [(".", "compute_loss", 3), ("train/red", "compute_loss", 8), ("val/red", "evaluate", 2)],
)
def test_vanishing_images_stop_the_run_and_it_resumes_exactly(data, plain, tmp_path, gone, during, call):
    copy, flags = shutil.copytree(data, tmp_path / "data"), f"{TINY} --cache false {ALWAYS_SAVE}"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="gone or changed"):
        on_call(patch, train_script, during, call, lambda: (copy / gone).rename(tmp_path / "away"))
        train(copy, tmp_path / "out", flags)
    (tmp_path / "away").rename(copy / gone)
    assert_same_run(plain, train(copy, tmp_path / "out", flags))


def test_one_deleted_image_is_only_skipped(data, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    on_call(monkeypatch, train_script, "evaluate", 1, (copy / "train/red/red0_0.png").unlink)
    assert history(train(copy, tmp_path / "out", f"{TINY} --cache false"))[1]["train_images"] == 44


def test_sigterm_to_every_process_saves(data, plain, tmp_path):
    job = f"train --data {data} --output-dir {tmp_path / 'out'} {TINY} --workers 2"
    fault = {
        "FAULT": "term 0 3",
        "FAULT_MARK": str(tmp_path / "mark"),
        "OMP_NUM_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "2",
    }
    assert "saved at step 3" in run("tests/jobs.py", f"'{job}'", status=143, **fault)[1]


def test_a_killed_worker_is_a_message(data, tmp_path):
    launch = start("train.py", f"--data {data} --output-dir {tmp_path} {TINY} --epochs 9999 --workers 1")
    wait_for(lambda: (tmp_path / "log.txt").exists() or launch.poll() is not None)
    (worker,) = Path(f"/proc/{launch.pid}/task/{launch.pid}/children").read_text().split()
    os.kill(int(worker), signal.SIGKILL)
    err = finish(launch, status=1)[1]
    assert "error: a loader worker was killed" in err and "Traceback" not in err


@pytest.mark.parametrize("cache_flag", ["true", "false"])  # the cache's workers, and the loader's
def test_a_worker_leaves_if_its_parent_died_while_it_started(tmp_path, cache_flag):
    program = """import os, sys, time, config, runtime, train
from torch.utils.data._utils import worker
parent, real_loop = os.getpid(), worker._worker_loop
def loop_of_an_orphan(*args):
    if os.getppid() == parent:
        os.kill(parent, 9)
    while os.getppid() == parent:
        time.sleep(0.01)
    real_loop(*args)
worker._worker_loop, runtime.MACHINE_CORES = loop_of_an_orphan, 1
train.main(config.parse(sys.argv[1:]))"""
    (tmp_path / "orphan.py").write_text(program)
    data = draw_set(tmp_path / "data", 1000 if cache_flag == "true" else 5)  # a small cache needs no workers
    words = f"--data {data} --output-dir {tmp_path / 'out'} {TINY} --workers 1 --cache {cache_flag}"
    finish(start(tmp_path / "orphan.py", words), -signal.SIGKILL)  # returns when the worker has closed the pipe


def test_a_signal_ends_a_wait_for_images_that_never_come():
    program = """import os, threading, stopping
stopping.PATIENCE_SECONDS = 0.2
with stopping.deferred_signals(), stopping.waiting_for_input():
    os.kill(os.getpid(), 15)
    threading.Event().wait()"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 143 and "no images were arriving" in done.stderr


@pytest.mark.parametrize(("free_mib", "workers"), [(64, 5), (8, 0), (8000, 15)])
def test_workers_fit_the_shared_memory(monkeypatch, capsys, free_mib, workers):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    view = preprocess.Preprocess([224, 224], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    assert loaders.workers_that_fit(15, options(), view) == workers
    assert ("--shm-size" in capsys.readouterr().err) == (workers < 15)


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
    assert runtime.cpu_quota(tmp_path, tmp_path / "membership") == cores


def test_a_cut_or_cleared_cache_changes_nothing(data, plain, tmp_path, monkeypatch):
    flags = f"{TINY} --cache-dir {tmp_path / 'cache'}"
    train(data, tmp_path / "first", flags)
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3000])
    on_call(monkeypatch, train_script, "wrap", 1, lambda: shutil.rmtree(tmp_path / "cache"))
    assert_same_run(plain, train(data, tmp_path / "second", flags))
    source = train_script.open_splits(options("", data)).val
    assert cache.Pixels(source, lambda _: "decoded", tmp_path / "gone.pixels")[0] == "decoded"


def test_a_run_reads_back_its_own_split_whatever_the_names(tmp_path, capsys):
    names = [os.fsdecode(b"caf\xe9"), "space ", "back\\slash", "new\nline", "Case", "case"]
    data = draw_set(tmp_path / "data", 3, colours={name: (40 * i, 0, 0) for i, name in enumerate(names)})
    out = train(data, tmp_path / "out", ONE_EPOCH)
    scores = evaluate(capsys, out, out / "val_split.csv")
    assert (scores["count"], scores["loss"]) == (6, history(out)[0]["test_loss"])


def test_any_name_can_be_printed(capfd):
    sys.stdout.reconfigure(errors="strict")
    with errors.explained():
        print(os.fsdecode(b"caf\xe9"))
    assert capfd.readouterr().out == "caf\\udce9\n"


def test_many_classes_get_sparse_confusions(trained, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_DENSE_CLASSES", 2)
    scores = evaluate(capsys, trained, data, "--output-dir", tmp_path)
    assert scores["confusion"] is None and scores["confusion_pairs"] == [[0, 0, 5], [1, 1, 5], [2, 2, 5]]
    assert (tmp_path / "confusion.csv").read_text().splitlines()[:2] == ["true,predicted,images", "blue,blue,5"]


def test_a_run_moves_to_a_device_with_another_layout(data, plain, tmp_path, monkeypatch):
    assert preprocess.memory_format(torch.device("mps")) == torch.contiguous_format
    whole = train(data, tmp_path / "whole", f"{TINY} --checkpoint-freq 1")
    (tmp_path / "moved").mkdir()
    shutil.copy(whole / "checkpoint0001.pth", tmp_path / "moved/checkpoint.pth")
    for module in (preprocess, train_script, train_script.inference):
        monkeypatch.setattr(module, "memory_format", lambda _: torch.contiguous_format)
    moved = saved(train(data, tmp_path / "moved"))
    assert all(state["exp_avg"].is_contiguous() for state in moved["training"]["optimizer"]["state"].values())
    torch.testing.assert_close(moved["model"], saved(whole)["model"], rtol=0, atol=2e-3)


def test_a_rename_is_retried_while_another_program_has_the_file(tmp_path, monkeypatch):
    on_call(monkeypatch, os, "replace", 1, raising(PermissionError()))
    files.write_atomically(tmp_path / "x", b"new")
    assert (tmp_path / "x").read_bytes() == b"new"
