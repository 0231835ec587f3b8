"""A run goes on after its project has been moved, and with options left out."""

import os
from pathlib import Path

import pytest

import unfamiliar
from helpers import TINY, draw_set, history, saved, splits_of, train
from listings import write
from plainfit.errors import UserError
from plainfit.options.moved_paths import relocated


def test_a_moved_project_resumes_with_the_short_command(tmp_path, monkeypatch):
    monkeypatch.chdir(draw_set(tmp_path / "project/photos", 5).parent)
    draw_set(Path("checked"), 2, seed=1), draw_set(Path("fresh"), 2, seed=2), draw_set(Path("more"), 1, seed=3)
    flags = f"--class-map {write('two.txt', 'red', 'blue')} --val-split checked --test-path fresh --amend more"
    out = train("photos", Path("run"), f"{TINY} {flags}")
    os.chdir(Path.cwd().rename(tmp_path / "elsewhere"))
    assert len(history(train("photos", out, "--epochs 3"))) == 3 and saved(out)["classes"] == ["red", "blue"]
    assert (out / "test.json").exists()
    os.chdir(Path.cwd().rename(tmp_path / "again"))
    unfamiliar.main(["run"])
    assert len(saved(out, "best.pth")["familiar"]["features"]) == 12
    Path("two.txt").unlink()
    with pytest.raises(UserError, match=r"is gone\. Give its new place with --class-map"):
        train("photos", out, "--epochs 4")


def test_a_copy_takes_its_own_files_and_a_test_set_is_never_guessed(tmp_path):
    for folder in ("old/photos", "old/test", "copy/photos", "copy/test", "new/p/photos", "new/test"):
        (tmp_path / folder).mkdir(parents=True)
    stored = {"data": str(tmp_path / "old/photos"), "test_path": str(tmp_path / "old/test")}

    def test_path_in(project):
        return relocated(stored, str(tmp_path / project / "run"), str(tmp_path / project / "photos"))["test_path"]

    assert test_path_in("copy") == str(tmp_path / "copy/test")
    (tmp_path / "old/test").rmdir()
    assert test_path_in("new/p") == stored["test_path"]


def test_a_table_of_whole_paths_follows_its_project(tmp_path):
    images = draw_set(tmp_path / "old/photos", 3).glob("*/*")
    write(tmp_path / "old/labels.csv", "path,label", *(f"{path},{path.parent.name}" for path in images))
    assert len(splits_of((tmp_path / "old").rename(tmp_path / "new") / "labels.csv").train) == 6


def test_a_run_is_not_taken_for_its_data(tmp_path):
    write(tmp_path / "runs/photos/best.pth", ""), (tmp_path / "photos").mkdir()
    assert relocated({"data": "/gone/photos"}, str(tmp_path / "runs/photos"), None)["data"] == str(tmp_path / "photos")
