"""Runs that each released format stored still open and resume. See the make_format scripts."""

import json
import shutil
from collections import Counter

import pytest
import torch

import unfamiliar
from helpers import (
    ROOT,
    assert_same_history,
    contents,
    draw_set,
    evaluate,
    held_out_names,
    history,
    predict,
    rows_of,
    saved,
    train,
)
from plainfit.errors import UserError
from plainfit.migration import old_runs


@pytest.fixture
def old(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/format_1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "about.json").read_text())


@pytest.mark.parametrize("by_config", [False, True])
def test_a_stopped_run_resumes_with_its_own_split(old, tmp_path, by_config):
    stopped, flags = tmp_path / "stopped", "--config stopped/config.yaml" if by_config else old["flags"]
    assert saved(stopped)["format_version"] == 1 and saved(stopped)["training"]["progress"]["position"] > 0
    train("data", stopped, flags)
    assert_same_history(stopped, tmp_path / "whole")
    assert held_out_names(stopped) == held_out_names(tmp_path / "whole")
    assert not list(stopped.glob("*.bak")) and "Most confident mistakes" in (stopped / "report.html").read_text()
    assert "<section" not in str(saved(stopped)["training"]["progress"])
    assert len(history(train("data", stopped, f"{flags} --epochs 3"))) == 3  # now from format 2


def test_its_model_evaluates_and_predicts(old, tmp_path, capsys):
    rows = (tmp_path / "whole/val_split.csv").read_text().splitlines()
    (tmp_path / "val.csv").write_text("\n".join([rows[0], *(row[row.index("data/") :] for row in rows[1:])]))
    assert evaluate(capsys, "whole", "val.csv")["loss"] == pytest.approx(
        saved(tmp_path / "whole", "best.pth")["scores"]["loss"], abs=1e-5
    )
    ours, exported = (predict(capsys, model, "data/Testing")[1] for model in ("whole", "model.onnx"))
    assert len(ours) == 3 and all(
        one == pytest.approx(other, abs=1e-4) for one, other in zip(ours, exported, strict=True)
    )

    with pytest.raises(UserError, match=r"python unfamiliar\.py whole"):
        predict(capsys, "whole", "data/Testing", "--unfamiliar")
    weights = saved(tmp_path / "whole", "best.pth")["model"]
    unfamiliar.main(["whole", "--data", "data", "--device", "cpu"])
    assert sum(row["unfamiliar"] for row in predict(capsys, "whole", "data/Training", "--unfamiliar")[1]) <= 2
    torch.testing.assert_close(saved(tmp_path / "whole", "best.pth")["model"], weights, rtol=0, atol=0)


def test_its_best_model_alone_is_never_lost(old, tmp_path):
    (tmp_path / "whole/log.txt").unlink()
    best = saved(tmp_path / "whole", "best.pth")
    torch.save(best | {"epoch": 1}, "whole/best.pth")  # as a run that died in its first epoch left it
    before = contents(tmp_path / "whole")["best.pth"]
    train("data", tmp_path / "whole", old["flags"])
    assert contents(tmp_path / "whole")["best.pth.bak"] == before


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/format_2.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "about.json").read_text())["flags"]


@pytest.mark.parametrize("by_config", [False, True])
def test_a_stopped_run_of_format_2_resumes_with_its_stored_split(format_2, tmp_path, by_config):
    stopped = tmp_path / "stopped"
    assert saved(stopped)["format_version"] == 2 and "held_out" in saved(stopped)["split"]
    train("data", stopped, "--config stopped/config.yaml" if by_config else format_2)
    assert_same_history(stopped, tmp_path / "whole", but_for=["best_epoch", "best_top1"])
    assert history(stopped)[1]["best_top1"] == 100 > history(tmp_path / "whole")[1]["best_top1"]  # it chose wrongly
    assert held_out_names(stopped) == held_out_names(tmp_path / "whole") and not list(stopped.glob("*.bak"))


def test_a_model_of_format_2_evaluates_and_predicts(format_2, tmp_path, capsys):
    assert {"count": 30, "trained_on": None}.items() <= evaluate(capsys, "whole", "data").items()
    rows = predict(capsys, "whole", "data", "--unfamiliar")[1]
    assert sum(row["unfamiliar"] for row in rows) <= 2 and sum(row["label"] in row["path"] for row in rows) > 15


def test_a_start_from_format_2_says_that_it_cannot_tell(format_2, tmp_path, capsys):
    flags = "--init-checkpoint whole --epochs 1 --device cpu"
    with pytest.raises(UserError, match=r"cannot tell which images it has trained on.*--val-fraction 0"):
        train("data", tmp_path / "next", flags)
    out = train("data", tmp_path / "next", f"{flags} --val-fraction 0")
    assert evaluate(capsys, out, draw_set(tmp_path / "new", 2, seed=9))["trained_on"] is None
    assert evaluate(capsys, out, "data")["training_score"]


def test_a_split_of_format_2_is_not_applied_to_changed_images(format_2, tmp_path):
    unfamiliar.main(["stopped", "--data", "data", "--device", "cpu"])
    shutil.copy("data/red/red0_0.png", "data/blue/added.png")
    with pytest.raises(UserError, match="have changed since the run"):
        unfamiliar.main(["stopped", "--data", "data", "--device", "cpu"])


KINDS = [(4, kind) for kind in ("plain", "amended", "folds", "pile")]
KINDS += [(5, kind) for kind in ("plain", "given", "amended", "folds", "shards", "one_class")]


@pytest.fixture(params=KINDS, ids=lambda stored: "format_{}_{}".format(*stored))
def stored_run(request, tmp_path, monkeypatch):
    """(the kind of run, its data, its flags)"""
    version, kind = request.param
    shutil.unpack_archive(ROOT / f"tests/stored/format_{version}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return kind, *json.loads((tmp_path / "about.json").read_text())[kind]


def assert_same_figures(one, other, name):
    found, expected = (json.loads((folder / name).read_text()) for folder in (one, other))
    assert (found["count"], found["confusion"]) == (expected["count"], expected["confusion"])
    assert found["loss"] == pytest.approx(expected["loss"], rel=2e-3, abs=1e-4)


def test_a_stopped_run_ends_as_the_unbroken_one_did(stored_run, tmp_path):
    kind, data, flags = stored_run
    stopped, whole = tmp_path / f"{kind}_stopped", tmp_path / f"{kind}_whole"
    train(data, stopped, flags)
    assert_same_figures(stopped, whole, "test.json")
    assert (stopped / "report.html").exists() and not list(stopped.rglob("*.bak"))
    if kind != "pile":  # its table now serves, whatever the readers of its release did
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(old_runs, "read_set", None if kind != "one_class" else old_runs.read_set)
            train(data, stopped, flags)
        splits = Counter(row["split"] for row in rows_of(stopped / "images.csv"))
        assert splits["train"] == history(whole)[0]["train_images"]
    if kind == "folds":
        assert_same_figures(stopped, whole, "folds.json")
        assert held_out_names(stopped / "folds/2") == held_out_names(whole / "folds/2")
        assert_same_history(stopped / "folds/2", whole / "folds/2")
    elif kind != "pile":
        assert kind == "given" or held_out_names(stopped) == held_out_names(whole)
        assert_same_history(stopped, whole)


def test_a_finished_run_stays_finished_and_predicts(stored_run, tmp_path, capsys):
    kind, data, flags = stored_run
    whole, test = tmp_path / f"{kind}_whole", {"given": "given/test", "one_class": "later"}.get(kind, "test")
    before, expected = contents(whole), json.loads((whole / "test.json").read_text())
    train(data, whole, flags)
    assert "is finished" in capsys.readouterr().err
    assert all(contents(whole)[name] == before[name] for name in ("best.pth", "test.json"))
    assert evaluate(capsys, whole, test)["loss"] == pytest.approx(expected["loss"], rel=2e-3, abs=1e-4)
    assert len(predict(capsys, whole, test, "--unfamiliar")[1]) == expected["count"]
