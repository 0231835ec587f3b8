"""A run goes on after its project has been moved, and with options left out."""

import os
from pathlib import Path

import pytest

import unfamiliar
from helpers import TINY, draw_set, history, saved, train
from listings import write
from plainfit.errors import UserError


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
