"""A score counts only the images that are new to the model."""

import json

import pytest

import evaluate as evaluate_script
from helpers import ONE_EPOCH, evaluate, fixed_view, run_export, scene, train


@pytest.fixture(scope="module")
def run_on_scenes(tmp_path_factory):
    """It trains on 32 of the 40 photos. again/ has all of them, smaller and as JPEG."""
    root = tmp_path_factory.mktemp("scenes")
    for number in range(40):
        for folder, size, ending in (("photos", (160, 120), "png"), ("again", (120, 90), "jpg")):
            (root / folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            scene(number).resize(size).save(root / folder / "ab"[number % 2] / f"{number}.{ending}")
    run_export(train(root / "photos", root / "run", ONE_EPOCH), root / "run.onnx")
    return root


@pytest.mark.parametrize("model", ["run", "run.onnx"])
@pytest.mark.parametrize("folder", ["photos", "again"])
def test_only_the_held_out_images_count(run_on_scenes, capsys, model, folder):
    scores = evaluate(capsys, run_on_scenes / model, run_on_scenes / folder)
    assert (scores["count"], scores["trained_on"], scores["training_score"]) == (8, 32, False)
    assert scores["without_trained_on"] == {"count": 8, "top1": scores["top1"]}


def test_without_new_images_it_is_a_training_score_everywhere(trained, data, tmp_path, capsys):
    evaluate_script.main(evaluate_script.parse_args([str(trained), str(data / "train"), "--output-dir", str(tmp_path)]))
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert (scores["count"], scores["training_score"]) == (45, True) and "training top-1" in capsys.readouterr().out
    assert "Training accuracy" in (page := (tmp_path / "report.html").read_text()) and "Top-1 accuracy" not in page


def test_a_fixed_cameras_new_images_count(tmp_path, capsys):
    out = train(fixed_view(tmp_path / "photos", 30), tmp_path / "out", ONE_EPOCH)
    assert evaluate(capsys, out, out / "val_split.csv")["trained_on"] == 0
