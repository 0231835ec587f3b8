"""A model from good parts alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    Killed,
    assert_same_run,
    contents,
    draw_parts,
    evaluate,
    load,
    on_call,
    predict,
    raising,
    run_export,
    saved,
    train,
)
from listings import write
from plainfit.errors import UserError
from plainfit.models import checkpoint
from plainfit.recipes import one_class

AUTO = "--model auto --img-size 56 --device cpu"
pytestmark = pytest.mark.usefixtures("tiny_dinov2")


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_parts(Path("parts/good"), 50), draw_parts(Path("later/Good"), 20, seed=1)
    draw_parts(Path("later/stained"), 4, (60, 20, 200)), draw_parts(Path("later/burnt"), 4, (9, 9, 9))


def test_it_is_a_model_like_any_other(capsys):
    out = train("parts", Path("out"), f"{AUTO} --epochs 7")
    err = capsys.readouterr().err
    assert "about 5% false alarms" in err and "knows nothing yet" in err and "no effect: epochs" in err
    assert {"config.yaml", "val_split.csv", "report.html", "log.txt"} <= contents(out).keys()
    scores = evaluate(capsys, out, "later", "--target-recall", "other=80")
    assert scores["classes"] == ["good", "other"] and scores["auc"] == 100 and scores["confusion"][1] == [0, 8]
    assert scores["confusion"][0][1] <= 4 and evaluate(capsys, out, "parts")["count"] == 10

    rows = predict(capsys, out, "later/stained", "--explain", "why", "--unfamiliar")[1]
    stain = np.asarray(Image.open(rows[0]["path"]))[..., 2] == 200
    heat = np.asarray(Image.open(next(Path("why").glob(f"{Path(rows[0]['path']).name}*"))), float)[..., 0]
    assert heat[stain].mean() > 80 and {row["label"] for row in rows} == {"other"}
    run_export(out, "m.onnx")
    assert evaluate(capsys, "m.onnx", "later")["confusion"] == scores["confusion"]
    assert load("m.onnx").predict(rows[0]["path"])[0] == load(out).predict(rows[0]["path"])[0] == "other"


def test_it_resumes_repeats_and_stays_finished(monkeypatch):
    whole = train("parts", Path("whole"), f"{AUTO} --test-path later")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, checkpoint, "save", 2, raising(Killed()))
        train("parts", "broken", f"{AUTO} --test-path later")
    assert_same_run(whole, train("parts", Path("broken"), f"{AUTO} --test-path later"))
    assert_same_run(whole, train("parts", Path("again"), "--config whole/config.yaml"))
    before = contents(whole)
    assert contents(train("parts", whole, "--epochs 3")) == before and not list(Path().rglob("*.bak"))
    assert json.loads(before["test.json"][0])["count"] == 28
    draw_parts(Path("parts/good"), 1, seed=5)
    with pytest.raises(UserError, match="no longer those"):
        train("parts", whole, AUTO)


def test_defects_that_validate_do_not_change_the_model_and_folds_work():
    plain = saved(train("parts", Path("plain"), f"{AUTO} --val-fraction 0"), "best.pth")
    checked = saved(train("parts", Path("checked"), f"{AUTO} --val-split later"), "best.pth")
    torch.testing.assert_close(plain["model"], checked["model"])
    folded = train("parts", Path("folds"), f"{AUTO} --folds 2 --fold all")
    assert json.loads((folded / "folds.json").read_text())["count"] == 50
    assert checked["temperature"] == saved(folded, "best.pth")["temperature"] == 1


def test_the_threshold_gives_its_share_of_false_alarms(monkeypatch):
    monkeypatch.setattr(one_class.dinov2, "BANK_PATCHES", 320)  # so that every training patch is in it
    torch.manual_seed(0)
    model, shares = torch.nn.Module(), []
    model.bank, model.head = torch.zeros(320, 8), torch.nn.Linear(9, 2)
    for seed in range(40):
        one_class.set_answers(model, *one_class.bank_and_anomaly_scores(torch.randn(40, 8, 8), torch.arange(40), seed))
        later = one_class.dinov2.anomaly_score(torch.randn(200, 8, 8), model.bank)
        shares.append(model.head(torch.nn.functional.pad(later, (8, 0))).argmax(1).float().mean())
    assert 0.03 < np.mean(shares) < 0.07


@pytest.mark.parametrize("folders", [["images"], ["pets/cat", "pets/dog"]])
def test_a_folder_that_may_be_no_class_needs_confirming(folders):
    for seed, name in enumerate(folders):
        draw_parts(Path("set", name), 10, seed=seed)
    with pytest.raises(UserError, match="may be no class"):
        train("set", "out", AUTO)
    train("set", "out", f"{AUTO} --class-map {write('x.txt', folders[0].split('/')[0])}")
    with pytest.raises(UserError, match="add --model auto"):
        train("parts", "other")


def test_images_that_are_marked_other_never_train(capsys):
    write("x.csv", "path,label", *(f"parts/good/good0_{number}.png,other" for number in range(20)))
    best = saved(train("parts", Path("out"), f"{AUTO} --amend x.csv"), "best.pth")
    scores = evaluate(capsys, "out", "parts", "--amend", "x.csv")
    assert best["model_name"].startswith("bank") and scores["per_class"]["other"]["support"] == 20


def test_few_parts_promise_less_and_a_misnamed_class_is_no_defect(capsys):
    train("parts", "out", f"{AUTO} --val-fraction 0 --group-pattern '(\\d)\\.png'")
    assert "about 9% false alarms, on 50 good images of 10 parts" in capsys.readouterr().err
    Path("later/Good").rename("later/OK")
    with pytest.raises(UserError, match="has 'OK'"):
        evaluate(capsys, "out", "later")
