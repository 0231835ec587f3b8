"""A model from good parts alone."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    ROOT,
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
from plainfit.imaging.preprocess import Preprocess
from plainfit.models import checkpoint, dinov2, patch_maps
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
    assert {row["label"] for row in rows} == {"other"} and len(list(Path("why").glob("*.jpg"))) == 4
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


def rejected_share(patches, anomaly_scores, later):
    threshold = one_class.usual_and_threshold(anomaly_scores)[1]
    return float((dinov2.anomaly_score(dinov2.distances_to(patches, later)) > threshold).float().mean())


def test_the_threshold_gives_its_share_of_false_alarms():
    torch.manual_seed(0)
    shares = []
    for seed in range(40):
        patches, distances, is_fenced = one_class.clean_bank(torch.randn(40, 8, 8), np.arange(40), seed)
        shares.append(rejected_share(patches, one_class.scores_of(distances)[~is_fenced], torch.randn(200, 8, 8)))
    assert 0.03 < np.mean(shares) < 0.07


def test_rare_patches_of_good_parts_are_in_the_bank():
    torch.manual_seed(0)
    tokens, edges = 0.05 * torch.randn(200, 256, 16) + torch.eye(16)[0], torch.eye(16)[1:]
    tokens[:, :2] = edges[torch.arange(200) % 15, None] + 0.05 * torch.randn(200, 2, 16)
    patches = one_class.clean_bank(tokens, np.arange(200), 0)[0]
    assert (dinov2.distances_to(patches, edges) < 0.1).sum() >= 12


@pytest.mark.parametrize(("odd", "groups", "fenced"), [(4, 40, 4), (14, 40, 0), (4, 5, 0)])
def test_the_fence_spares_a_second_kind_of_part_and_the_last_groups(odd, groups, fenced):
    anomaly_scores = np.linspace(0.1, 0.12, 40) + (np.arange(40) < odd)
    assert (
        one_class.beyond_fence(anomaly_scores, np.minimum(np.arange(40) // (1 + 3 * (groups == 5)), groups - 1)).sum()
        == fenced
    )


def test_bad_parts_among_the_good_are_named_shown_and_still_caught(capsys):
    for colour, seed in zip([(60, 20, 200), (250, 0, 0)], range(2), strict=True):
        draw_parts(Path("stained"), 1, colour, seed)
    bad = [Path(shutil.copy(path, "parts/good")).name for path in Path("stained").iterdir()]
    draw_parts(Path("new/stained"), 6, (60, 20, 200), seed=7), draw_parts(Path("new/good"), 20, seed=8)
    out = train("parts", Path("out"), f"{AUTO} --val-fraction 0 --test-path new")
    err, page = capsys.readouterr().err, (out / "report.html").read_text()
    assert sorted(re.findall(r"Left out of the bank: .*[/\\](stained.*)", err)) == sorted(bad)
    assert "defects caught: 100.0%" in err and "right on" not in err
    assert page.index("Good parts rejected") < page.index("The oddest training images") and "Top-1" not in page
    assert all(name in page for name in bad) and bad[0].encode() not in (out / "best.pth").read_bytes()

    write("x.csv", "path,label", *(f"parts/good/{name},good" for name in bad))
    confirmed = train("parts", Path("confirmed"), f"{AUTO} --val-fraction 0 --amend x.csv")
    assert "Left out of the bank: parts/good/stained" not in capsys.readouterr().err
    assert {label for label, _ in load(confirmed).predict([f"parts/good/{name}" for name in bad])} == {"good"}


@pytest.mark.parametrize("is_prepared", [False, True])
def test_false_alarms_that_are_added_always_reach_the_bank(monkeypatch, is_prepared):
    monkeypatch.setattr(one_class, "MOST_IMAGES", 6)
    for seed, colour in enumerate([(220, 30, 30), (30, 220, 220), (30, 30, 220), (250, 250, 250)]):
        draw_parts(Path("alarms/good"), 2, colour, seed=10 + seed)
    if is_prepared:
        train("parts", Path("out"), f"{AUTO} --amend alarms --epochs 0")
    model = load(train("parts", Path("out"), f"{AUTO} --amend alarms"))
    assert [label for label, _ in model.predict(list(Path("alarms/good").iterdir()))] == ["good"] * 8


def test_a_false_alarm_that_validates_is_named(capsys):
    write("x.csv", "path,label", *(f"{path},good" for path in Path("parts/good").iterdir()))
    out = train("parts", Path("out"), f"{AUTO} --amend x.csv")
    assert "cannot learn these images of --amend" in capsys.readouterr().err
    found = evaluate(capsys, out, "later", "--threshold", "good=0.99", "--output-dir", "scores")
    page = Path("scores/report.html").read_text()
    assert (
        "good=0.99" in page and f"{100 - found['per_class']['good']['recall']:.1f}% of good parts are rejected" in page
    )


def test_the_good_class_stays_the_good_one_in_any_order_and_under_any_name(capsys):
    Path("parts/good").rename("parts/plate"), Path("later/Good").rename("later/plate")
    out, unlabelled = (
        train("parts", Path("out"), f"{AUTO} --test-path later"),
        draw_parts(Path("new"), 3, (9, 9, 200), 4),
    )
    run_export(
        out, "m.onnx", "--int8", "--class-map", write("names.txt", "defect", "plate"), "--quantization-path", unlabelled
    )
    assert "Of 8 images of defect, float32 finds 8" in capsys.readouterr().out
    scores = evaluate(capsys, "m.onnx", "later")
    assert {name: row["support"] for name, row in scores["per_class"].items()} == {"defect": 8, "plate": 20}
    for names in (["defect", "fine"], ["chipped", "OK"]):
        with pytest.raises(UserError, match="would call the good parts"):
            load(out, class_map=write("swapped.txt", *names))
    assert load(out, class_map=write("right.txt", "defect_free", "defective")).good_class == "defect_free"


def test_heat_maps_have_one_scale_and_come_from_the_onnx_file_too(capsys):
    for path in Path("later").glob("*/*0.png"):
        Path("wide", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((336, 168), Image.Resampling.NEAREST).save(Path("wide", *path.parts[1:]))
    out = train("parts", Path("out"), AUTO)
    run_export(out, "m.onnx", "--int8", "--threshold", "other=0.9")
    assert "The recall of int8 is untested" in capsys.readouterr().out

    views = np.stack([load(out).preprocess.evaluation_view(path) for path in Path("later").glob("*/*")])
    session = load("m.onnx").session
    assert [output.name for output in session.get_outputs()][2:] == ["label", "patch_scores"]
    labels, patch_scores = session.run(["label", "patch_scores"], {"pixels": views})
    assert patch_scores.shape == (28, 4, 4)
    assert np.array_equal(np.sort(patch_scores.reshape(28, -1))[:, -2:].mean(1) >= 1, labels == 1)
    at_half = load("m.onnx", threshold={"other": 0.5}).patch_scores(views)
    assert (
        at_half.max() == pytest.approx(load(out).patch_scores(views).max(), rel=0.05)
        and at_half.max() > patch_scores.max()
    )

    script = "import sys, predict; predict.main(predict.parse_args(sys.argv[1:])); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "m.onnx", "wide", "--explain", "m.onnx.why"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    predict(capsys, out, "wide", "--explain", "why")
    for folder, photo in itertools.product(["why", "m.onnx.why"], [*Path("wide").glob("[Gs]*/*")]):
        drawn = np.asarray(Image.open(Path(folder, photo.parent.name, f"{photo.name}.heat.jpg")), int)
        plain, is_good = np.asarray(Image.open(photo), int), photo.parent.name == "Good"
        redder = (drawn - plain)[4:-4, 4:-4, 0]
        assert drawn.shape == plain.shape and (drawn[-1, :, 1].mean() > drawn[-1, :, 0].mean()) == is_good
        assert redder[24:].mean() < 10 if is_good else redder[plain[4:-4, 4:-4, 2] == 200].mean() > 80


@pytest.mark.parametrize(("mode", "share"), [("squash", [1, 1]), ("center", [0.5, 1]), ("pad", [1, 2])])
def test_a_heat_map_lies_on_what_the_model_saw(mode, share):
    photo = Image.new("RGB", (200, 100))
    found = patch_maps.seen_share(photo, Preprocess([56, 56], [0], [1], 1.0, mode, "bicubic"))
    lit = np.asarray(patch_maps.tinted(photo, np.full((4, 4), 2, np.float32), found))[..., 0] > 0
    assert found.tolist() == pytest.approx(share) and lit.mean() == min(share) and lit[50, 100]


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
