"""What a run's folder holds, whatever happens to its process or its files."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import timm
import torch
from filelock import FileLock
from torch.utils.tensorboard import SummaryWriter

import train as train_script
from helpers import (
    ALWAYS_SAVE,
    EVENTFUL,
    ONE_EPOCH,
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
)
from plainfit.errors import UserError
from plainfit.files import Writer
from plainfit.imaging import tensors
from plainfit.models import checkpoint, models
from plainfit.options.options import DEFAULTS
from plainfit.pages import report
from plainfit.recipes import choosing
from plainfit.runs import run_folder, run_state
from plainfit.splits import splits
from plainfit.training import loop


def test_training_goes_on_while_a_snapshot_is_written(data, tmp_path, monkeypatch):
    whole = train(data, tmp_path / "whole", f"{TINY} --checkpoint-freq 1")
    stepped_on, waits = threading.Event(), []
    on_call(monkeypatch, checkpoint, "save", 1, lambda: waits.append(stepped_on.wait(30)))
    on_call(monkeypatch, train_script, "compute_loss", 10, stepped_on.set)  # in the second epoch
    late = train(data, tmp_path / "late", f"{TINY} --checkpoint-freq 1")
    first, second = (checkpoint.read(folder / "checkpoint0001.pth") for folder in (whole, late))
    torch.testing.assert_close(
        *([saved["model"], saved["training"]["optimizer"]["state"]] for saved in (first, second)), rtol=0, atol=0
    )
    assert waits == [True]


def test_a_failed_write_stops_the_run(data, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise UserError("No space left")

    monkeypatch.setattr(checkpoint, "save", full_disk)
    with pytest.raises(UserError, match="No space left"):
        train(data, tmp_path, f"{TINY} --epochs 99999")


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


def test_a_run_moves_to_a_device_with_another_layout(data, plain, tmp_path, monkeypatch):
    assert tensors.memory_format(torch.device("mps")) == torch.contiguous_format
    whole = train(data, tmp_path / "whole", f"{TINY} --checkpoint-freq 1")
    (tmp_path / "moved").mkdir()
    shutil.copy(whole / "checkpoint0001.pth", tmp_path / "moved/checkpoint.pth")
    for module in (tensors, loop, models):
        monkeypatch.setattr(module, "memory_format", lambda _: torch.contiguous_format)
    moved = saved(train(data, tmp_path / "moved"))
    assert all(state["exp_avg"].is_contiguous() for state in moved["training"]["optimizer"]["state"].values())
    torch.testing.assert_close(moved["model"], saved(whole)["model"], rtol=0, atol=2e-3)


def test_the_run_folder(trained, data, capsys):
    assert {path.name for path in trained.glob("[a-z]*")} == {
        "images.csv",
        *("checkpoint.pth", "checkpoint.prev.pth", "checkpoint0002.pth", "checkpoint0004.pth"),
        *("best.pth", "config.yaml", "log.txt", "report.html"),
    }
    lines, best = history(trained), saved(trained, "best.pth")
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert {"n_parameters", "train_loss", "test_loss", "test_top1"} < lines[0].keys()
    assert best["scores"]["top1"] == max(line["test_top1"] for line in lines) == 100
    assert "training" not in best and best["classes"] == ["blue", "green", "red"]
    timm.create_model(best["model_name"], num_classes=3, **best["model_kwargs"]).load_state_dict(best["model"])
    (step_log,) = trained.glob("*.log.json")
    step = json.loads(step_log.read_text().splitlines()[0])
    assert {"mode", "epoch", "iter", "lr", "loss", "time", "data_time", "memory"} < step.keys()
    scores = evaluate(capsys, trained / "checkpoint0002.pth", data / "val")
    assert (scores["top1"], scores["loss"]) == (lines[1]["test_top1"], lines[1]["test_loss"])


def test_the_saved_config_repeats_the_run(trained, data, tmp_path):
    assert_same_run(trained, train(data, tmp_path, f"--config {trained / 'config.yaml'}"))


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc")
def test_checking_weights_on_the_writers_thread_starts_no_more_threads():
    weights, threads_before, alive = {"weight": torch.zeros(10**6)}, torch.get_num_threads(), []

    def job():
        alive.append(set(os.listdir("/proc/self/task")))
        run_state.refuse_if_not_finite(weights, step=1)
        alive.append(set(os.listdir("/proc/self/task")))

    torch.set_num_threads(2)
    try:
        with (writer := Writer()).in_background():
            writer.submit(job)
    finally:
        torch.set_num_threads(threads_before)
    assert alive[1] <= alive[0]


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def test_death_at_any_rename_changes_nothing(data, unbroken, tmp_path):
    """Files change only by renames, so dying before each of them visits every state that the folder can be in."""
    report_text = (unbroken / "report.html").read_text().replace(str(unbroken), "")
    for number in range(1, 100):
        out = tmp_path / str(number)
        with pytest.MonkeyPatch.context() as patch:
            on_call(patch, os, "replace", number, raising(Killed()))
            try:
                train(data, out, f"{EVENTFUL} --workers 0")
                break
            except Killed:
                pass
        assert_same_run(unbroken, train(data, out, f"{EVENTFUL} --workers 0"))
        assert (out / "report.html").read_text().replace(str(out), "") == report_text
        assert [len(log.read_text().splitlines()) for log in out.glob("*.log.json")] == [8]
    assert number > 8


@pytest.mark.parametrize("optimizer", ["sgd", "lamb", "muon", "lookahead_adamw"])
def test_mid_epoch_resume_with_other_optimizers(data, tmp_path, optimizer):
    flags = f"{TINY} --opt {optimizer} --amp bf16"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 9, raising(Killed()))
        train(data, tmp_path / "broken", f"{flags} {ALWAYS_SAVE}")
    assert saved(tmp_path / "broken")["training"]["progress"]["step"] == 8
    assert_same_run(train(data, tmp_path / "whole", flags), train(data, tmp_path / "broken", flags))


def test_kill_9_and_a_restart_with_spawned_workers(data, unbroken, tmp_path):
    job = f"train --data {data} --output-dir {tmp_path / 'out'} {EVENTFUL} {ALWAYS_SAVE}"
    fault = {"FAULT": "kill 0 11", "FAULT_MARK": str(tmp_path / "mark")}
    run("tests/jobs.py", f"'{job} --workers 2 --cache false'", status=-9, **fault)
    _, err = finish(start("tests/jobs.py", f"'{job} --workers 1'", START_METHOD="spawn"))
    assert "in epoch 2, after step 10" in err
    assert_same_run(unbroken, tmp_path / "out")


@pytest.mark.parametrize(
    ("number", "during", "call", "step"),
    [
        (signal.SIGTERM, "compute_loss", 5, 3),
        (signal.SIGINT, "compute_loss", 20, 11),
        (signal.SIGUSR1, "evaluate", 1, 8),
    ],
)
def test_a_signal_saves_and_fails(data, unbroken, tmp_path, number, during, call, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        on_call(
            patch, loop if during == "evaluate" else train_script, during, call, lambda: os.kill(os.getpid(), number)
        )
        train(data, tmp_path, f"{EVENTFUL} --workers 0")
    assert stop.value.code == 128 + number and saved(tmp_path)["training"]["progress"]["step"] == step
    assert_same_run(unbroken, train(data, tmp_path, EVENTFUL))


def test_a_full_disk_leaves_the_last_checkpoint(data, finished, monkeypatch):
    before = (finished / "checkpoint.pth").read_bytes()
    on_call(monkeypatch, os, "fsync", 3, raising(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(UserError, match=r"checkpoint\.pth: No space left"):
        train(data, finished, f"{EVENTFUL} --epochs 3 {ALWAYS_SAVE}")
    assert (finished / "checkpoint.pth").read_bytes() == before and not list(finished.glob(".*.part"))


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back(data, unbroken, finished, capsys, damage):
    content = bytearray((finished / "checkpoint.pth").read_bytes())
    content[500] ^= 1
    (finished / "checkpoint.pth").write_bytes(content if damage == "flipped" else content[:-99])
    assert_same_run(unbroken, train(data, finished, EVENTFUL))
    assert "Falling back to" in capsys.readouterr().err


def test_results_without_a_checkpoint_are_never_overwritten(data, finished):
    for path in finished.glob("checkpoint*"):
        path.write_bytes(b"")
    before = contents(finished)
    with pytest.raises(UserError, match="no intact checkpoint"):
        train(data, finished, EVENTFUL)
    assert contents(finished) == before


def test_a_finished_run_changes_nothing_and_can_be_extended(data, finished, tmp_path, capsys, monkeypatch):
    before, lines = contents(finished), history(finished)
    train(shutil.copytree(data, tmp_path / "moved"), finished, EVENTFUL)
    assert "is finished" in capsys.readouterr().err and contents(finished) == before
    monkeypatch.setattr(train_script, "learning_rate", lambda *_: 30.0)  # ruins the third epoch
    train(data, finished, f"{EVENTFUL} --epochs 3 --batch-size 6 --grad-accum-steps 1")
    assert history(finished)[:2] == lines and len(history(finished)) == 3
    assert contents(finished)["best.pth"] == before["best.pth"]


@pytest.mark.parametrize(
    "flags", ["--lr 0.5", "--model resnet18", "--seed 1", "--epochs 1", "--batch-size 4", "--img-size 20"]
)
def test_another_run_is_refused_by_name(data, finished, flags):
    with pytest.raises(UserError, match=flags.split()[0][2:].replace("-", "_") + r" \(.*start afresh"):
        train(data, finished, f"{EVENTFUL} {flags}")


@pytest.mark.parametrize(("name", "message"), [("red", r"data \("), ("pink", r"classes \(")])
def test_other_data_is_refused(data, finished, tmp_path, name, message):
    draw_set(shutil.copytree(data, tmp_path / "more") / "train", 1, seed=9, colours={name: (250, 9, 9)})
    with pytest.raises(UserError, match=message):
        train(tmp_path / "more", finished, EVENTFUL)


def test_two_live_runs_cannot_share_a_folder(data, finished, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0.1)
    with FileLock(finished / ".lock", thread_local=False), pytest.raises(UserError, match="another run is using"):
        train(data, finished, EVENTFUL)


def test_a_diverged_run_stops_and_saves_nothing(data, tmp_path):
    with pytest.raises(UserError, match=r"step \d+.*Lower lr"):
        train(data, tmp_path, f"{TINY} --opt sgd --lr 1e20")
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize("spoilt", ["loss", "weights"])
def test_the_last_finite_step_is_the_last_one_saved(data, tmp_path, monkeypatch, spoilt):
    name = "compute_loss" if spoilt == "loss" else "learning_rate"
    original, factors = getattr(train_script, name), iter([1] * 3)
    monkeypatch.setattr(train_script, name, lambda *args: original(*args) * next(factors, float("nan")))
    with pytest.raises(UserError, match=rf"the {spoilt} .* step 4"):
        train(data, tmp_path, f"{TINY} {ALWAYS_SAVE}")
    assert saved(tmp_path)["training"]["progress"]["step"] == 3


def test_a_resume_keeps_its_options_and_split_whatever_the_defaults_become(tmp_path, monkeypatch):
    data, flags = draw_set(tmp_path / "data", 10), TINY.replace("--lr 0.02", "")
    whole = train(data, tmp_path / "whole", f"{flags} --checkpoint-freq 1")
    (tmp_path / "resumed").mkdir()
    shutil.copy(whole / "checkpoint0001.pth", tmp_path / "resumed/checkpoint.pth")
    shutil.copy(whole / "images.csv", tmp_path / "resumed")
    for key, value in {"hflip": 0.5, "weight_decay": 0.5, "val_fraction": 0.5, "seed": 7}.items():
        monkeypatch.setitem(DEFAULTS, key, value)
    monkeypatch.setattr(choosing, "default_lr", lambda *_: 9.0)
    monkeypatch.setattr(splits, "assign_folds", None)
    cfg = options(f"{flags} --output-dir {tmp_path / 'resumed'}", data)
    before = dict(vars(cfg))
    train_script.main(cfg)
    assert vars(cfg) == before and history(tmp_path / "resumed")[1]["train_loss"] == history(whole)[1]["train_loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_steps_that_the_fp16_scaler_skips_are_normal(data, tmp_path, monkeypatch, request, optimizer):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **kwargs: scaler(*args, init_scale=2.0**22, **kwargs))
    train(data, tmp_path, f"{TINY} --amp fp16 --clip-grad 1 --opt {optimizer} --deterministic")  # unset memory is NaN
    assert saved(tmp_path)["training"]["scaler"]["scale"] < 2**22 and len(history(tmp_path)) == 2


def test_a_resume_does_not_need_the_initial_weights(data, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained / "best.pth", "start.pth")
    train(data, tmp_path / "out", f"{TINY} --init-checkpoint start.pth")
    os.remove("start.pth")
    assert len(history(train(data, tmp_path / "out", f"{TINY} --init-checkpoint start.pth --epochs 3"))) == 3


def test_a_failing_disk_is_not_taken_for_damage(data, finished, monkeypatch):
    on_call(monkeypatch, type(finished), "read_bytes", 1, raising(OSError(errno.EIO, "Input/output error")))
    with pytest.raises(OSError, match="Input/output"):
        train(data, finished, EVENTFUL)
    assert not list(finished.glob("*.damaged"))


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "lamb", "lookahead_adamw"])
def test_other_optimizers_resume_exactly(data, tmp_path, optimizer):
    flags = f"{TINY} --opt {optimizer} --ema --checkpoint-freq 1"
    whole = train(data, tmp_path / "whole", flags)
    (tmp_path / "resumed").mkdir()
    shutil.copy(whole / "checkpoint0001.pth", tmp_path / "resumed/checkpoint.pth")
    shutil.copy(whole / "images.csv", tmp_path / "resumed")
    resumed = train(data, tmp_path / "resumed", flags)
    assert not (resumed / "checkpoint0001.pth").exists()  # or it began afresh
    torch.testing.assert_close(saved(whole)["model"], saved(resumed)["model"], rtol=0, atol=0)


def test_other_programs_logs_and_an_edited_split_are_kept(tmp_path):
    data, out = draw_set(tmp_path / "data", 5), tmp_path / "out"
    out.mkdir()
    theirs = '{"mode": "train", "epoch": 1, "iter": 50, "lr": 0.02, "memory": 3, "data_time": 0.1, "loss": 2.0}\n'
    (out / "20240131_120000.log.json").write_text(theirs)
    train(data, out, ONE_EPOCH)
    edited = (out / "val_split.csv").read_text().replace(",red", ",blue")
    (out / "val_split.csv").write_text(edited)
    train(data, out)
    assert (out / "20240131_120000.log.json").read_text() == theirs and (
        out / "val_split.csv.bak"
    ).read_text() == edited


def test_an_explicit_null_counts_on_a_resume(data, finished):
    with pytest.raises(UserError, match=r"aa \(rand-m5 is now None\)"):
        train(data, finished, f"{EVENTFUL} --aa null")
    assert len(history(train(data, finished, f"{EVENTFUL} --lr null --img-size null --epochs 3"))) == 3


@pytest.mark.parametrize("is_read", [False, True])
def test_an_earlier_runs_split_is_set_aside_unless_this_run_reads_it(data, tmp_path, is_read):
    listing = train(data / "val", tmp_path, ONE_EPOCH) / "val_split.csv"
    for path in [*tmp_path.glob("*.pth"), tmp_path / "log.txt"]:
        path.unlink()
    train(data / "train", tmp_path, f"{ONE_EPOCH} --val-split {listing if is_read else data / 'val'}")
    assert listing.exists() == is_read != (tmp_path / "val_split.csv.bak").exists()
