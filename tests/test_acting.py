"""Predictions to act on: from Python, unfamiliar images, heat maps, features and folders."""

import json
import os
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import checkpoint
import classifiers
import explain
import prediction_files
from errors import UserError
from helpers import TINY, draw_set, predict, run, saved, train
from images import UnreadableImage
from models import Classifier
from preprocess import Preprocess


def test_every_form_of_an_image_gets_predicts_answer(trained, tmp_path, capsys):
    path = tmp_path / "large.jpg"  # large enough to be decoded at a reduced size
    Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)).save(path)
    row, model = predict(capsys, trained, path)[1][0], classifiers.for_application(trained, "cpu", {})
    forms = [path, str(path), path.read_bytes(), Image.open(path)]
    for answer in [*model.predict(forms), *map(model.predict, forms)]:
        assert answer == (row["label"], pytest.approx(row["probability"], abs=2e-6))
    assert model.predict(np.asarray(Image.open(path)))[1] == pytest.approx(row["probability"], abs=0.02)
    assert model.probabilities(forms).shape == (4, 3) and model.predict([]) == []
    with pytest.raises(UnreadableImage, match=r"item 1 of the list \(gone.png\)"):
        model.predict([path, "gone.png"])


def test_an_application_can_load_bare_weights(trained, data, tmp_path):
    torch.save(saved(trained, "best.pth")["model"], tmp_path / "bare.pth")
    given = {"model": "plainnet", "model_kwargs": {"widths": [8, 16]}, "img_size": 16}
    assert (
        classifiers.for_application(tmp_path / "bare.pth", "cpu", given).predict(next(data.glob("val/red/*")))[0] == "2"
    )


def test_unfamiliar_images_and_embeddings(trained, data, tmp_path, capsys):
    foreign = draw_set(tmp_path / "foreign", 4, colours={"white": (250, 250, 250), "yellow": (250, 250, 0)})
    (foreign / "bad.png").write_text("x")
    flags = ["--unfamiliar", "--embeddings", tmp_path / "x.npz"]
    assert sum(row["unfamiliar"] for row in predict(capsys, trained, data / "val", *flags)[1]) <= 1
    rows = predict(capsys, trained, foreign, *flags)[1]
    assert [row["unfamiliar"] for row in rows] == [None] + [True] * 8 and not list(tmp_path.glob("*.bak"))
    stored, model = np.load(tmp_path / "x.npz"), checkpoint.load(trained)
    assert stored["paths"].tolist() == [row["path"] for row in rows[1:]]
    from_features = model.calibrated(model.model.head(torch.tensor(stored["features"]))).detach().numpy()
    assert from_features == pytest.approx(model.probabilities(stored["paths"].tolist()), abs=1e-5)


def marked(rng, count, classes):
    """Noise with one 16-pixel patch, whose colour is the class, and a white one that says nothing.

    The third class has no colour. Without it, a model could know blue by the lack of red, which lies in no patch.
    """
    pixels, labels = rng.integers(90, 166, (count, 64, 64, 3), dtype=np.uint8), rng.integers(classes, size=count)
    cells = np.array([rng.choice(16, 2, replace=False) for _ in range(count)])
    for image, label, places in zip(pixels, labels, cells, strict=True):
        for place, colour in zip(places, [[(250, 20, 20), (20, 20, 250), 128][label], 250], strict=True):
            image[place // 4 * 16 :, place % 4 * 16 :][:16, :16] = colour
    return torch.from_numpy(pixels), torch.from_numpy(labels), torch.from_numpy(cells[:, 0])


@pytest.mark.parametrize(
    ("name", "kwargs"), [("plainnet", {"widths": [8, 16]}), ("test_vit", {"img_size": 64, "depth": 2})]
)
def test_the_heat_maps_peak_is_in_the_deciding_patch(name, kwargs):
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), timm.create_model(name, num_classes=3, **kwargs)
    classifier = Classifier(
        model, name, {}, ["a", "b", "c"], Preprocess([64, 64], [0.5] * 3, [0.25] * 3, 1.0, "center", "bicubic")
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(150):
        pixels, labels, _ = marked(rng, 16, classes=3)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(classifier.logits(pixels), labels).backward()
        optimizer.step()
    model.eval()
    pixels, labels, cells = marked(rng, 100, classes=2)
    assert (classifier.logits(pixels).argmax(1) == labels).sum() >= 95
    peaks = explain.heat(classifier, pixels).flatten(1).argmax(1)
    assert (peaks // 64 // 16 * 4 + peaks % 64 // 16 == cells).sum() >= 90


def test_heat_maps_are_saved_and_shown(trained, data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    for _ in range(2):  # the second time, they are neither input nor backed up
        assert len(predict(capsys, trained, copy / "val", "--explain", copy / "val/why")[1]) == 15
    assert len(list(copy.glob("val/why/*/*"))) == 15 and Image.open(copy / "val/why/red/red1_0.png.heat.jpg").size == (
        16,
        16,
    )
    shutil.rmtree(copy / "val/why")
    (copy / "val/red/red1_0.png").rename(copy / "val/blue/wrong.png")
    page = (train(copy, tmp_path / "out", f"{TINY} --epochs 4") / "report.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "wrong.png" in page


def test_sorting_never_moves_or_overwrites(trained, data, tmp_path, capsys):
    for folder, number in (("a", 0), ("b", 1)):
        (tmp_path / "in" / folder).mkdir(parents=True)
        shutil.copy(data / f"val/red/red1_{number}.png", tmp_path / "in" / folder / "same.png")
    (tmp_path / "out/red").mkdir(parents=True)
    (tmp_path / "out/red/same.png").write_text("mine")
    for _ in range(2):
        predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "out")
    originals = {path.read_bytes() for path in tmp_path.glob("in/*/*")}
    assert sorted(path.read_bytes() for path in tmp_path.glob("out/red/*")) == sorted([b"mine", *originals])
    predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "doubt", "--min-probability", 1)
    assert [path.name for path in (tmp_path / "doubt").iterdir()] == ["_unsure"]
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap/red").symlink_to(tmp_path / "out")
    with pytest.raises(UserError, match="link to another place"):
        predict(capsys, trained, tmp_path / "in", "--sort-into", tmp_path / "trap")


def test_no_label_leads_outside_or_into_anothers_folder():
    labels = ["..", ".", "/etc", "../x", "a/b", "a_b", "A_B", "C:\\x", "_unsure", "x" * 300, "x" * 301, "cat"]
    names = prediction_files.folder_names(labels)
    assert len({name.casefold() for name in [*names.values(), "_unsure"]}) == len(labels) + 1 and names["cat"] == "cat"
    assert all(os.path.dirname(os.path.normpath(f"out/{name}")) == "out" and len(name) < 99 for name in names.values())


def test_a_table_of_paths_and_three_ranks_give_the_same_rows(trained, data, tmp_path, capsys):
    paths = sorted(map(str, data.glob("*/*/*")), reverse=True)
    (tmp_path / "list.txt").write_text("\n".join(paths))
    words = f"{trained} {tmp_path / 'list.txt'} --batch-size 1 --device cpu -o {tmp_path / 'rows.jsonl'}"
    run("predict.py", f"{words} --embeddings {tmp_path / 'x.npz'}", processes=3)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["path"] for row in rows] == sorted(paths) == np.load(tmp_path / "x.npz")["paths"].tolist()
    assert all(
        row == pytest.approx(own, abs=1e-5) for row, own in zip(rows, predict(capsys, trained, data)[1], strict=True)
    )
