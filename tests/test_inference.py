"""evaluate.py, predict.py, and the files that they take as a model."""

import argparse
import csv
import json
import os
import shutil
from itertools import count, islice

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image, ImageOps

import checkpoint
import evaluate as evaluate_script
import inference
import metrics
import models
from errors import UserError
from helpers import TINY, draw_set, evaluate, predict, run, saved, train

BARE = ["--model", "plainnet", "--model-kwargs", "widths=[8,16]", "--img-size", 16]


def scores_of(logits, labels, temperatures=(1.0,)):
    tally, rows = metrics.Tally(temperatures), list(range(len(labels)))
    tally.add(rows, np.array(labels), logits, [np.zeros((2, 2, 3), np.uint8)] * len(rows))
    return metrics.combine(
        [tally, metrics.Tally(temperatures)], rows, np.array(labels), list("abcdefg")[: logits.shape[1]]
    )


def test_metrics_worked_by_arithmetic():
    labels, logits = [0, 0, 0, 1], torch.tensor([[0.8, 0.1, 0.1]] * 2 + [[0.2, 0.7, 0.1]] * 2).log()
    scores = scores_of(logits, labels)
    assert (scores.top1, scores.top5, scores.confusion()) == (75, None, [[2, 1, 0], [0, 1, 0], [0, 0, 0]])
    assert (scores.balanced_accuracy, scores.macro_f1) == pytest.approx(((200 / 3 + 100) / 2, (80 + 200 / 3) / 2))
    assert list(scores.per_class["b"].values())[:6] == pytest.approx([50, 100, 200 / 3, 1, 200 / 3, 250 / 3])
    assert scores.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, torch.tensor(labels))))
    assert scores.ece == pytest.approx(20, abs=1e-4)
    assert scores.coverage[75] == {"threshold": 0.75, "coverage": 50, "accuracy": 100}
    assert scores_of(torch.arange(7.0).repeat(2, 1), [2, 1]).top5 == 50
    assert metrics.interval(90, 100) == pytest.approx((82.56, 94.48), abs=0.01)


def test_the_temperature_is_recovered_and_never_collapses():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    scores = scores_of(3 * logits, logits.softmax(1).multinomial(1)[:, 0].tolist(), metrics.TEMPERATURES)
    assert scores.temperature == pytest.approx(3, rel=0.07) and scores.ece < 3 < 15 < scores.ece_uncalibrated
    separated = scores_of(4 * torch.eye(2).repeat(9, 1), [0, 1] * 9, metrics.TEMPERATURES)
    assert torch.tensor(4 / separated.temperature).sigmoid() == pytest.approx(19 / 20, abs=0.01)


def test_classes_are_matched_by_name(trained, data, tmp_path, capsys):
    shutil.copytree(data / "val/red", tmp_path / "red")
    (tmp_path / "red/bad.jpg").write_text("x")
    scores = evaluate(capsys, trained, tmp_path)
    assert (scores["count"], scores["top1"], scores["balanced_accuracy"]) == (5, 100, 100)
    assert scores["skipped"] == [str(tmp_path / "red/bad.jpg")] and scores["confusion"][2] == [0, 0, 5]
    (tmp_path / "red").rename(tmp_path / "rede")
    with pytest.raises(UserError, match=r"rede.*Did you mean 'red'"):
        evaluate(capsys, trained, tmp_path)


def test_the_table_and_the_output_folder(trained, data, tmp_path, capsys):
    shutil.copytree(data / "val/red", tmp_path / "wrong/blue")
    evaluate_script.main(
        evaluate_script.parse_args([str(trained), str(tmp_path / "wrong"), "--output-dir", str(tmp_path)])
    )
    assert capsys.readouterr().out.splitlines()[1].split()[:5] == ["blue", "0.00", "0.00", "0.00", "5"]
    mistakes = list(csv.DictReader((tmp_path / "mistakes.csv").open()))
    chances = [float(row["probability"]) for row in mistakes]
    assert [row["predicted"] for row in mistakes] == ["red"] * 5 and chances == sorted(chances, reverse=True)
    assert predict(capsys, trained, mistakes[0]["path"])[1][0]["probability"] == pytest.approx(chances[0], abs=1e-5)
    assert (tmp_path / "confusion.csv").read_text().splitlines()[1] == "blue,0,0,5"
    assert json.loads((tmp_path / "metrics.json").read_text())["count"] == 5


def test_predict_gives_every_file_its_own_sorted_row(trained, data, tmp_path, capsys):
    for name, colour in (("a.png", "red"), ("a/z.png", "blue"), ("a-b/x.png", "green"), ("c.png", "green")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(data / f"val/{colour}/{colour}1_0.png", tmp_path / name)
    (tmp_path / "b.jpg").write_text("x")
    status, rows = predict(capsys, trained, tmp_path / "c.png", tmp_path, "--topk", 9, "--min-probability", 1)
    assert status == 1 and [row["label"] for row in rows] == ["green", "red", "blue", None, "green"]
    assert [row["path"] for row in rows] == sorted(row["path"] for row in rows) and "not an image" in rows[3]["error"]
    assert rows[0]["probability"] + rows[0]["probability_2"] + rows[0]["probability_3"] == pytest.approx(1, abs=1e-5)
    assert (
        rows[0]["unsure"] and not predict(capsys, trained, tmp_path / "c.png", "--min-probability", 0.3)[1][0]["unsure"]
    )
    from_python = checkpoint.load(trained).predict(Image.open(tmp_path / "a.png"))
    assert from_python == ("red", pytest.approx(rows[1]["probability"], abs=1e-5))
    with pytest.raises(UserError, match="over an image"):
        predict(capsys, trained, tmp_path, "-o", tmp_path / "a.png")


def test_flip_averaging_is_symmetric(trained, data, tmp_path, capsys):
    image = Image.open(data / "val/red/red1_0.png").resize((16, 16))
    image.save(tmp_path / "a.png")
    ImageOps.mirror(image).save(tmp_path / "b.png")
    for flags, same in ((["--flip"], True), ([], False)):
        one, other = predict(capsys, trained, tmp_path, "--crop-pct", 1, *flags)[1]
        assert (one["probability"] == other["probability"]) == same


def test_csv_output_holds_no_formula(tmp_path, monkeypatch):
    draw_set(tmp_path / "data", 4, colours={"=cmd()": (200, 0, 0), "@x,y": (0, 0, 200)})
    out = train(tmp_path / "data", tmp_path / "out", TINY)
    monkeypatch.chdir(tmp_path / "data")
    stdout, err = run("predict.py", f"{out} '=cmd()' @x,y --topk 2 --profile")
    rows = list(csv.DictReader(stdout.splitlines()))
    assert list(rows[0]) == ["path", "label", "probability", "label_2", "probability_2", "error"] and len(rows) == 8
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert all(os.path.isfile(row["path"]) for row in rows) and "forward#[predict|0." in err


def test_inference_reads_only_a_little_ahead(trained):
    classifier, numbers = checkpoint.load(trained), count()
    settings = inference.Settings(torch.device("cpu"), batch_size=4, threads=2)
    results = inference.run(
        classifier, inference.batched(numbers, 4), lambda _: np.zeros((16, 16, 3), np.uint8), settings
    )
    assert [result.keys[0] for result in islice(results, 3)] == [0, 4, 8] and next(numbers) <= 24
    results.close()


def test_a_timm_name_speaks_imagenet(tmp_path, capsys, monkeypatch):
    def always_tench(name, kwargs, classes, pretrained=False):
        assert pretrained
        model = timm.create_model(name, **kwargs)
        model.fc.bias.data[0] = 99
        return model

    monkeypatch.setattr(models, "build", always_tench)
    draw_set(tmp_path, 1, colours={"n01440764": (9, 9, 9), "n01443537": (9, 9, 9)})
    assert evaluate(capsys, "test_resnet.r160_in1k", tmp_path)["top1"] == 50
    assert predict(capsys, "test_resnet.r160_in1k", tmp_path)[1][0]["label"] == "tench, Tinca tinca"


@pytest.mark.parametrize("form", ["plain", "module.", "_orig_mod.module.", "timm", "safetensors"])
def test_bare_weights_load_once_the_model_is_named(trained, data, tmp_path, capsys, form):
    weights, file = saved(trained, "best.pth")["model"], tmp_path / f"weights.{form.strip('.')}"
    if form == "safetensors":
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in weights.items()}, file)
    elif form == "timm":
        torch.save({"state_dict": weights, "args": argparse.Namespace(lr=1)}, file)
    else:
        torch.save({form.replace("plain", "") + name: tensor for name, tensor in weights.items()}, file)
    with pytest.raises(UserError, match="--model"):
        evaluate(capsys, file, data)
    assert evaluate(capsys, file, data, *BARE)["loss"] == evaluate(capsys, trained, data)["loss"]
    (tmp_path / "map.txt").write_text("B\nG\nR")
    assert predict(capsys, file, data / "val/red", "--class-map", tmp_path / "map.txt", *BARE)[1][0]["label"] == "R"


def test_files_that_must_not_open(trained, tmp_path):
    class RunsCode:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    best = saved(trained, "best.pth")
    for change, message in (
        ({"model": RunsCode()}, "would run code"),
        ({"format_version": 99}, "format_version 99"),
        ({"model_name": "hf-hub:someone/resnet18"}, "needs the model"),
        ({"model_kwargs": {"checkpoint_path": "other.pth"}}, "name other files"),
        ({"model_kwargs": {}}, "do not fit"),
    ):
        torch.save(best | change, tmp_path / "x.pth")
        with pytest.raises(UserError, match=message):
            checkpoint.load(tmp_path / "x.pth")
    assert not (tmp_path / "ran").exists()
