"""A score counts only the images that are new to the model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import evaluate as evaluate_script
from helpers import ONE_EPOCH, evaluate, fixed_view, run_export, scene, train
from related import as_table, next_frame, patients, save, shots


@pytest.fixture(scope="module")
def run_on_scenes(tmp_path_factory):
    """It trains on 32 of the 40 photos. again/ has all of them, smaller, turned and as JPEG."""
    root = tmp_path_factory.mktemp("scenes")
    for number in range(40):
        for folder, size, ending in (("photos", (160, 120), "png"), ("again", (120, 90), "jpg")):
            (root / folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            scene(number).resize(size).rotate(90 * (folder == "again"), expand=True).save(
                root / folder / "ab"[number % 2] / f"{number}.{ending}"
            )
    run_export(train(root / "photos", root / "run", ONE_EPOCH), root / "run.onnx")
    return root


@pytest.mark.parametrize("model", ["run", "run.onnx"])
@pytest.mark.parametrize("folder", ["photos", "again"])
def test_only_the_held_out_images_count(run_on_scenes, capsys, model, folder):
    scores = evaluate(capsys, run_on_scenes / model, run_on_scenes / folder)
    assert (scores["count"], scores["trained_on"], scores["training_score"]) == (8, 32, False)
    assert scores["as_given"]["count"] == 40


def test_without_new_images_it_is_a_training_score_everywhere(trained, data, tmp_path, capsys):
    evaluate_script.main(evaluate_script.parse_args([str(trained), str(data / "train"), "--output-dir", str(tmp_path)]))
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert (scores["count"], scores["training_score"]) == (45, True) and "training top-1" in capsys.readouterr().out
    assert "Training accuracy" in (page := (tmp_path / "report.html").read_text()) and "Top-1 accuracy" not in page


def test_a_fixed_cameras_new_images_count(tmp_path, capsys):
    out = train(fixed_view(tmp_path / "photos", 30), tmp_path / "out", ONE_EPOCH)
    assert evaluate(capsys, out, out / "val_split.csv")["trained_on"] == 0


@pytest.mark.parametrize("flags", ["", "--group-column patient"])
def test_a_runs_folder_knows_its_patients_and_its_model_alone_says_that_it_does_not(in_own_folder, capsys, flags):
    out = train(as_table("first.csv", "patient", patients()), Path("out"), f"{ONE_EPOCH} {flags}")
    later = as_table("later.csv", "patient", patients("later", count=12, each=1))
    found = evaluate(capsys, out, later)
    assert (found["count"], found["trained_on"], found["as_given"]["count"]) == (4, 0, 12)
    assert evaluate(capsys, shutil.copy(out / "best.pth", "alone.pth"), later)["trained_on"] is None
    nameless = as_table("nameless.csv", "note", patients("later", count=12, each=1))
    assert evaluate(capsys, out, nameless)["trained_on"] is None
    (out / "images.csv").write_text((out / "images.csv").read_text().replace(",train,", ",none,"))
    assert evaluate(capsys, out, later)["trained_on"] is None


def test_a_scratched_part_is_new_and_frames_are_not_claimed_to_be(in_own_folder, capsys):
    out = train(shots("set", 6, 8, next_frame), Path("out"), f"{ONE_EPOCH} --val-fraction 0")
    alone = shutil.copy(out / "best.pth", "alone.pth")
    for path in Path("set").glob("*/*"):
        save(Image.open(path), Path("again", *path.parts[1:]).with_suffix(".jpg"))
        pixels = np.array(Image.open(path))
        pixels[40, 30:36] = 255
        save(Image.fromarray(pixels), Path("scratched", "ba"[path.parent.name == "b"], path.name))
    for model in (out, alone):
        assert {"count": 48, "trained_on": 0}.items() <= evaluate(capsys, model, "scratched").items()
        assert evaluate(capsys, model, "again")["trained_on"] is None
