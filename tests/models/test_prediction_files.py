"""What predict.py writes beside its rows."""

import os
import shutil

import pytest

from helpers import (
    Killed,
    on_call,
    predict,
    raising,
)
from plainfit.errors import UserError
from plainfit.models import prediction_files
from plainfit.names import folder_names


def test_sorting_never_moves_or_overwrites(trained, data, tmp_path, capsys):
    for folder, number in (("a", 0), ("b", 1)):
        (tmp_path / "in" / folder).mkdir(parents=True)
        shutil.copy(data / f"val/red/red1_{number}.png", tmp_path / "in" / folder / "same.png")
    (tmp_path / "out/red").mkdir(parents=True)
    (tmp_path / "out/red/same.png").write_text("mine")
    (tmp_path / "out/.unfinished").write_text(prediction_files.batch_name(["in"]))  # as a stopped command leaves it
    for _ in range(2):
        predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "out")
    originals = {path.read_bytes() for path in tmp_path.glob("in/*/*")}
    assert sorted(path.read_bytes() for path in tmp_path.glob("out/red/[!.]*")) == sorted([b"mine", *originals])
    predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "doubt", "--min-probability", 1)
    assert [path.name for path in (tmp_path / "doubt").glob("[!.]*")] == ["_unsure"]
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap/red").symlink_to(tmp_path / "out")
    with pytest.raises(UserError, match="link to another place"):
        predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "trap")


def test_no_label_leads_outside_or_into_anothers_folder():
    labels = ["..", ".", "/etc", "../x", "a/b", "a_b", "A_B", "C:\\x", "_unsure", "x" * 300, "x" * 301, "cat"]
    names = folder_names(labels)
    assert len({name.casefold() for name in [*names.values(), "_unsure"]}) == len(labels) + 1 and names["cat"] == "cat"
    assert all(os.path.dirname(os.path.normpath(f"out/{name}")) == "out" and len(name) < 99 for name in names.values())


def test_an_input_inside_the_sorted_folder_is_labelled(trained, data, tmp_path, capsys):
    inbox = shutil.copytree(data / "val/red", tmp_path / "out/inbox")
    assert len(predict(capsys, trained, inbox, data / "val/blue", "--sort-into", tmp_path / "out")[1]) == 10
    with pytest.raises(UserError, match="cannot both be searched"):
        predict(capsys, trained, tmp_path / "out", "--sort-into", tmp_path / "out")


def test_sorting_again_keeps_what_was_moved_and_mixes_in_no_new_guess(trained, data, tmp_path, capsys):
    first = [data / "val/red", data / "val/blue"]
    predict(capsys, trained, *first, "--sort-into", tmp_path)
    shutil.move(tmp_path / "red/red1_0.png", tmp_path / "blue/checked.png")
    predict(capsys, trained, *first, "--sort-into", tmp_path)
    with pytest.raises(UserError, match=r"new guesses such as .*green1_0.* would mix"):
        predict(capsys, trained, data / "val", "--sort-into", tmp_path)
    assert [len(list(tmp_path.glob(f"{name}/[!.]*"))) for name in ("blue", "green", "red")] == [6, 0, 4]


def test_a_stopped_sorting_goes_on_and_an_edit_never_reaches_an_original(trained, data, tmp_path, capsys):
    originals = shutil.copytree(data / "val", tmp_path / "new")
    before = {path: path.read_bytes() for path in originals.glob("*/*")}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, shutil, "copyfile", 4, raising(Killed()))
        predict(capsys, trained, originals, "--sort-into", tmp_path / "out")
    with pytest.raises(UserError, match="would mix"):
        predict(capsys, trained, data / "train", "--sort-into", tmp_path / "out")
    predict(capsys, trained, originals, "--sort-into", tmp_path / "out")
    copies = [path for path in (tmp_path / "out").glob("*/[!.]*") if path.is_file()]
    assert sorted(path.read_bytes() for path in copies) == sorted(before.values())
    for path in copies:
        path.write_bytes(b"shrunk")
    assert {path: path.read_bytes() for path in before} == before
