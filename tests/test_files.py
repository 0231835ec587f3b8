"""Files are written whole, and never over the user's."""

import os

import pytest

import evaluate as evaluate_script
from helpers import (
    TINY,
    Killed,
    contents,
    on_call,
    options,
    predict,
    raising,
    train,
)
from plainfit import files
from plainfit.data.cache_folder import entry_path, remembered
from plainfit.errors import UserError
from plainfit.models import inference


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


def test_a_stopped_prediction_leaves_the_earlier_table(trained, data, tmp_path, capsys, monkeypatch):
    predict(capsys, trained, data / "val", "-o", tmp_path / "rows.jsonl")
    before = contents(tmp_path)
    on_call(monkeypatch, inference, "logits_of", 3, raising(Killed()))
    with pytest.raises(Killed):
        predict(capsys, trained, data, "-o", tmp_path / "rows.jsonl", "--batch-size", 2, "--workers", 1)
    assert contents(tmp_path) == before


def test_a_file_that_is_saved_meanwhile_is_kept(tmp_path):
    with files.writing_output(tmp_path / "rows.csv") as file:
        file.write(b"ours")
        (tmp_path / "rows.csv").write_text("mine")
    assert (tmp_path / "rows.csv.bak").read_text() == "mine"


def test_the_longest_names_are_written_and_kept(tmp_path):
    path = tmp_path / ("é" * 125 + ".csv")
    path.write_text("mine")
    files.write_output(path, b"ours")
    assert sorted(file.read_text() for file in tmp_path.glob("[!.]*")) == ["mine", "ours"]


def test_the_record_is_read_again_when_it_is_replaced(tmp_path):
    files.write_output(tmp_path / "a", b"first"), files.write_output(tmp_path / "a", b"second")
    (tmp_path / files.RECORD).write_text("\n" + "0" * 200)
    files.write_output(tmp_path / "a", b"third")
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["second"]


def test_two_commands_never_mix_their_rows(tmp_path):
    path = tmp_path / "rows.csv"
    with pytest.raises(UserError, match="another command"), files.writing_output(path) as first:
        files.write_output(path, b"second")
        first.write(b"first, and longer")
    assert path.read_text() == "second"
