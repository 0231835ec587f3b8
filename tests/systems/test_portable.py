"""The main paths, and what differs between systems. These need no optional package, and also pass on Windows."""

import io
import os
import runpy
import shlex
import sys
import unicodedata
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import cache as cache_script
import config
import train as train_script
from helpers import (
    ROOT,
    TINY,
    Killed,
    assert_same_run,
    draw_set,
    evaluate,
    history,
    on_call,
    open_source,
    predict,
    raising,
    run,
    saved,
)
from listings import labelled, touch, write
from plainfit import from_python
from plainfit.data import cache, cache_folder
from plainfit.data.cache_folder import waiting_for_lock
from plainfit.imaging import folders
from plainfit.migration import old_runs
from plainfit.runs import run_table

pytestmark = pytest.mark.portable
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def options(data, *words):
    return config.parse(["--data", str(data), *TINY.split(), *map(str, words)])


def train(data, out, *words):
    train_script.main(options(data, "--output-dir", out, *words))
    return out


def script(name, *words):
    return run(name, shlex.join(map(str, words)))


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("model"), "--epochs", 4)


def test_the_scripts_with_a_loader_worker(data, model, tmp_path, capsys):
    err = script("train.py", "--data", data, *TINY.split(), "--epochs", 4, "--workers", 1, "--output-dir", tmp_path)[1]
    assert "memory: 0 MiB" not in err and "Warning: 15 validation" in err
    assert history(tmp_path)[-1]["train_loss"] == pytest.approx(history(model)[-1]["train_loss"], rel=1e-2)
    assert evaluate(capsys, tmp_path, data)["top1"] == 100
    assert script("predict.py", tmp_path, data / "val/red")[0].count(",red,") == 5


def test_minimal(data, tmp_path):
    flags = ["--model", "test_resnet", "--pretrained", "false", "--img-size", 32, "--epochs", 2]
    script("minimal/train.py", "--data", data, *flags, "--output-dir", tmp_path)
    assert len(history(tmp_path)) == 2


def test_a_resume_while_the_split_is_open_and_the_data_has_moved(tmp_path):
    whole = train(draw_set(tmp_path / "data", 6), tmp_path / "whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 3, raising(Killed()))
        train(tmp_path / "data", tmp_path / "out")
    with (tmp_path / "out/val_split.csv").open():
        assert_same_run(whole, train((tmp_path / "data").rename(tmp_path / "moved"), tmp_path / "out"))


def test_the_cache_is_built_without_processes_and_cleared_while_in_use(data, tmp_path, monkeypatch, capsys):
    cfg = options(data, "--cache-dir", tmp_path)
    pixels = cache.cached(open_source(str(data / "train"), cfg), lambda _: torch.ones(999, 999, 3).byte().numpy(), cfg)
    cache_script.main(["--clear", "--cache-dir", str(tmp_path)])
    assert pixels[44].all() and pixels.file.exists() == ("in use" in capsys.readouterr().out)


@on_windows
def test_paths_on_two_drives(data, model, tmp_path, capsys):
    other = Path(ROOT, ".pytest_cache", "other_drive")
    if other.drive == tmp_path.drive:
        pytest.skip("needs the project and the temporary folder on two drives")
    draw_set(other, 1, seed=9)
    assert len(run_table.for_new_run(options(data, "--test-path", other)).test) == 3
    predict(capsys, model, data / "val/red", other, "--explain", tmp_path)
    assert len(list(tmp_path.rglob("*.heat.jpg"))) == 8


@pytest.fixture
def numbered(tmp_path):
    return draw_set(tmp_path / "data", 5, colours={"class1": (0, 0, 200), "class10": (200, 0, 0)})


def test_files_come_in_one_order_everywhere(numbered):
    assert [label for _, label in labelled(open_source(str(numbered), options(numbered)))][::5] == ["class1", "class10"]


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_an_older_run_of_either_system_resumes(numbered, tmp_path, separator):
    as_before = {"reading_rules": 3, "held_out": "9000" + "00" * 8}
    table = old_runs.table_of(options(numbered), as_before | {"separator": separator}, None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_table, "decide", lambda *_: run_table.Splits(table))
        out = train(numbered, tmp_path / "out", "--epochs", 1)
    listed = (out / "val_split.csv").read_text()
    (out / "images.csv").unlink()
    torch.save(saved(out) | {"format_version": 3, "split": as_before}, out / "checkpoint.pth")
    assert len(history(train(numbered, out))) == 2 and (out / "val_split.csv").read_text() == listed


def test_accents_and_letter_case_do_not_count_in_names(in_folder_with_images):
    touch(*(unicodedata.normalize("NFD", f"set/{name}.jpg") for name in ("a/1", "a/2", "a/3", "b/4", "Café/é5", "b/6")))
    write("x.csv", "path,label", *(f"set/{name}.jpg,{name[0]}" for name in ("a/1", "a/2", "a/3", "b/4", "café/É5")))
    assert open_source("x.csv", options("x.csv")).stamps.all()
    write("out.txt", "set/B/4.JPG", "A/1.jpg")
    cfg = options("set", "--exclude", "CAFÉ", "--exclude", "out.txt")
    assert [name for name, _ in labelled(open_source("set", cfg))] == ["2.jpg", "3.jpg", "6.jpg"]


def test_a_drive_without_inode_numbers(data, monkeypatch):
    stat = os.stat
    monkeypatch.setattr(
        os, "stat", lambda *args, **kwargs: os.stat_result((*(found := stat(*args, **kwargs))[:1], 0, *found[2:]))
    )
    assert len(list(folders.walk(str(data), Counter()))) == 60


def test_predict_in_a_notebook(model, data, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["predict.py", str(model), str(data / "val/red")])
    with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "predict.py"), run_name="__main__")
    assert out.getvalue().count(",red,") == 5


def test_an_interrupted_caller_lets_its_training_save(data, tmp_path, monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            if text.startswith("Epoch [2]") and "Epoch [2]" not in self.getvalue():
                super().write(text)
                raise KeyboardInterrupt
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Interrupting())
    flags = {"model": "plainnet", "pretrained": False, "img_size": 16, "epochs": 10**5, "output_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        from_python.train(data, flags)
    assert "and saved at step" in sys.stderr.getvalue()


def test_a_dead_lock_is_named_and_given_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache_folder, "LOCK_NOTE_SECONDS", 0.05)
    monkeypatch.setattr(cache_folder, "LOCK_IDLE_SECONDS", 0.2)
    with FileLock(tmp_path / "x.lock"), pytest.raises(OSError, match="delete it"):
        waiting_for_lock(tmp_path / "x.lock").__enter__()
    assert capsys.readouterr().err.count("Waiting for another process") == 1


def test_on_google_drive_only_empty_files_go_to_the_bin(data, tmp_path, monkeypatch):
    binned, replace, unlink = [], os.replace, Path.unlink

    def noting(path):
        binned.append(os.path.getsize(path) if os.path.exists(path) else 0)

    whole = train(data, tmp_path / "whole", "--epochs", 4)
    monkeypatch.setattr(os, "replace", lambda source, target: noting(target) or replace(source, target))
    monkeypatch.setattr(Path, "unlink", lambda path, **options: noting(path) or unlink(path, **options))
    out = train(data, tmp_path / "MyDrive/out", "--epochs", 4)
    assert_same_run(whole, out)
    assert len(binned) > 10 and sum(binned) < 1000 and saved(out, "checkpoint.prev.pth")["epoch"] == 3
