"""Runs of format 3 that were amended."""

import json
import shutil

import pytest

from helpers import ROOT, assert_same_history, held_out_names, saved, train


@pytest.mark.parametrize("by_config", [False, True])
def test_an_amended_run_of_format_3_resumes_with_its_own_labels_and_split(tmp_path, monkeypatch, by_config):
    shutil.unpack_archive(ROOT / "tests/stored/format_3.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    stopped, flags = tmp_path / "stopped", json.loads((tmp_path / "about.json").read_text())["flags"]
    content = saved(stopped)
    assert content["format_version"] == 3 and "/sorted/" in (stopped / "val_split.csv").read_text()
    for _ in range(2):  # the second time, the checkpoint has today's format
        train("data", stopped, "--config stopped/config.yaml --amend sorted mail/x.csv" if by_config else flags)
    assert_same_history(stopped, tmp_path / "whole")
    assert held_out_names(stopped) == held_out_names(tmp_path / "whole") and not list(stopped.glob("*.bak"))
