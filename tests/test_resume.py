"""A run survives whatever happens to its process or its files."""

import errno
import os
import random
import shutil
import signal

import pytest
import torch
from filelock import FileLock

import checkpoint
import config
import errors
import run_folder
import splits
import train as train_script
from errors import UserError
from helpers import (
    ALWAYS_SAVE,
    EVENTFUL,
    TINY,
    Killed,
    assert_same_run,
    contents,
    draw_set,
    history,
    on_call,
    options,
    raising,
    run,
    saved,
    train,
)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("unbroken"), f"{EVENTFUL} --workers 0")


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def test_death_at_any_rename_changes_nothing(data, unbroken, tmp_path):
    """Files change only by renames, so dying before each of them visits every state that the folder can be in."""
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
    _, err = run("tests/jobs.py", f"'{job} --workers 1'", START_METHOD="spawn")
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
        on_call(patch, train_script, during, call, lambda: os.kill(os.getpid(), number))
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


def test_no_flipped_bit_changes_what_is_read(unbroken, tmp_path):
    content, rng = (unbroken / "best.pth").read_bytes(), random.Random(0)
    for place in [rng.randrange(len(content)) for _ in range(100)] + rng.sample(range(-2500, 0), 200):
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.randrange(8)
        (tmp_path / "flipped.pth").write_bytes(flipped)
        try:
            read = checkpoint.read(tmp_path / "flipped.pth")
        except checkpoint.DamagedCheckpoint:
            continue
        torch.testing.assert_close(read["model"], saved(unbroken, "best.pth")["model"], rtol=0, atol=0)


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
    original, factors = getattr(train_script, name), iter([1, 1, 1])
    monkeypatch.setattr(train_script, name, lambda *args: original(*args) * next(factors, float("nan")))
    with pytest.raises(UserError, match=rf"the {spoilt} .* step 4"):
        train(data, tmp_path, f"{TINY} {ALWAYS_SAVE}")
    assert saved(tmp_path)["training"]["progress"]["step"] == 3


def test_a_resume_keeps_its_options_and_split_whatever_the_defaults_become(tmp_path, monkeypatch):
    data, flags = draw_set(tmp_path / "data", 10), TINY.replace("--lr 0.02", "")
    whole = train(data, tmp_path / "whole", f"{flags} --checkpoint-freq 1")
    (tmp_path / "resumed").mkdir()
    shutil.copy(whole / "checkpoint0001.pth", tmp_path / "resumed/checkpoint.pth")
    for key, value in {"hflip": 0.0, "weight_decay": 0.5, "val_fraction": 0.5, "seed": 7}.items():
        monkeypatch.setitem(config.DEFAULTS, key, value)
    monkeypatch.setattr(train_script, "default_lr", lambda *_: 9.0)
    monkeypatch.setattr(splits, "choose_held_out", None)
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


def test_out_of_memory_names_the_options(capsys):
    with pytest.raises(SystemExit), errors.explained():
        torch.empty(2**60, dtype=torch.uint8)
    assert "halve batch_size and double grad_accum_steps" in capsys.readouterr().err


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
    resumed = train(data, tmp_path / "resumed", flags)
    assert not (resumed / "checkpoint0001.pth").exists()  # or it began afresh
    torch.testing.assert_close(saved(whole)["model"], saved(resumed)["model"], rtol=0, atol=0)
