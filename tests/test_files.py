"""Files are written whole, and never over the user's."""

import os

import evaluate as evaluate_script
from helpers import (
    TINY,
    on_call,
    options,
    raising,
    train,
)
from plainfit import files
from plainfit.data.cache_folder import entry_path, remembered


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


def test_a_rename_is_retried_while_another_program_has_the_file(tmp_path, monkeypatch):
    on_call(monkeypatch, os, "replace", 1, raising(PermissionError()))
    files.write_atomically(tmp_path / "x", b"new")
    assert (tmp_path / "x").read_bytes() == b"new"


def test_a_damaged_memory_is_built_again(data, tmp_path):
    cfg = options(f"--cache-dir {tmp_path}", data)
    remembered(cfg, "key", lambda: [1])
    entry_path(cfg, "key", ".json").write_bytes(b"[\xff")
    assert remembered(cfg, "key", lambda: [2]) == remembered(cfg, "key", lambda: [3]) == [2]
