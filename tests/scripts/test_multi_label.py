"""Any number of labels an image, from the table to the ONNX file."""

import csv

import numpy as np
import pytest
import torch

import export
import predict as predict_script
import train as train_script
from helpers import (
    ALWAYS_SAVE,
    TINY,
    Killed,
    assert_same_run,
    evaluate,
    history,
    on_call,
    options,
    picture,
    predict,
    raising,
    run,
    saved,
    train,
)
from plainfit.errors import UserError
from plainfit.models import checkpoint
from plainfit.scores import label_kinds

NAMES = ["blue", "green", "red"]
MULTI = f"{TINY} --multi-label --epochs 6"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A colour channel is lit for each label."""
    root, rng, rows = tmp_path_factory.mktemp("tags"), np.random.default_rng(0), ["image,labels"]
    for i in range(96):
        lit = [i >> bit & 1 for bit in range(3)]
        picture([40 + 170 * on for on in lit[::-1]], rng).save(root / f"{i:02}.png")
        rows.append(f"{i:02}.png," + "|".join(name for name, on in zip(NAMES, lit, strict=True) if on))
    (root / "tags.csv").write_text("\n".join(rows))
    return root / "tags.csv"


@pytest.fixture(scope="module")
def tagger(table, tmp_path_factory):
    return train(table, tmp_path_factory.mktemp("tagger"), MULTI)


def test_it_learns_and_every_script_agrees(tagger, table, tmp_path, capsys):
    best, scores = saved(tagger, "best.pth"), evaluate(capsys, tagger, tagger / "val_split.csv")
    assert (
        best["scores"] == {key: scores[key] for key in ("loss", "map", "micro_f1", "macro_f1")} and scores["map"] > 95
    )
    assert best["thresholds"] == [row["threshold"] for row in scores["per_class"].values()] != [0.5] * 3
    assert best["config"]["eval_metric"] == "map" and "Mean average precision" in (tagger / "report.html").read_text()

    images = sorted(table.parent.glob("*.png"))[:8]
    rows = predict(capsys, tagger, *images, "--sort-into", tmp_path / "sorted", "--explain", tmp_path / "why")[1]
    assert [sorted(row["labels"]) for row in rows] == [
        [name for bit, name in enumerate(NAMES) if i >> bit & 1] for i in range(8)
    ]
    assert [len(list((tmp_path / "sorted" / name).glob("*.png"))) for name in ["_none", *NAMES]] == [1, 4, 4, 4]
    assert checkpoint.load(tagger).predict(images[3])[0] == rows[3]["labels"]
    predict_script.main(predict_script.parse_args([str(tagger), str(images[3])]))
    assert next(csv.DictReader(capsys.readouterr().out.splitlines()))["labels"] == "|".join(rows[3]["labels"])
    export.main(export.parse_args([str(tagger), str(tmp_path / "x.onnx"), "--int8"]))
    assert [set(row["labels"]) for row in predict(capsys, tmp_path / "x.onnx", *images)[1]] == [
        set(row["labels"]) for row in rows
    ]


def test_a_pictured_mistake_lists_its_labels_without_one_probability(tagger, table, tmp_path, capsys):
    (tmp_path / "wrong.csv").write_text(f"image,labels\n{table.parent}/03.png,green|red\n")
    evaluate(capsys, tagger, tmp_path / "wrong.csv", "--output-dir", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "is <b>green, red</b></span>" in page and "said <b>blue, green</b></span>" in page


def test_the_head_fit(trained, table, tmp_path):
    assert history(train(table, tmp_path, f"{MULTI} --init-checkpoint {trained} --epochs 1"))[0]["head_fit_map"] > 80


def test_mixing_and_weights_resume_exactly_and_run_under_ddp(table, tmp_path):
    flags = f"{MULTI} --epochs 3 --mixup 1 --cutmix 1 --mixup-mode elem --balance weights --smoothing 0.1"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 14, raising(Killed()))
        train(table, tmp_path / "broken", f"{flags} {ALWAYS_SAVE}")
    assert_same_run(train(table, tmp_path / "whole", flags), train(table, tmp_path / "broken", flags))
    run("train.py", f"--data {table} {flags} --batch-size 4 --output-dir {tmp_path / 'two'}", processes=2)
    assert history(tmp_path / "two")[-1]["best_map"] > 90


def test_the_loss_weighs_a_rare_labels_images():
    labels = torch.tensor([[True, False], [False, False], [False, False], [False, True]])
    source = type("Set", (), {"labels": labels.numpy(), "__len__": lambda _: 4, "counts": lambda _: np.ones(2)})()
    logits, weights = torch.linspace(-2, 2, 8).view(4, 2), label_kinds.class_weights(source, balanced=True)
    loss = train_script.compute_loss(
        options("--multi-label"), logits, labels, labels.float(), weights, None, None, None
    )
    torch.testing.assert_close(
        loss, torch.nn.BCEWithLogitsLoss(pos_weight=torch.full((2,), 3.0))(logits, labels.float())
    )


def test_what_cannot_work_is_refused_by_name(tagger, trained, table, capsys):
    with pytest.raises(UserError, match="--topk"):
        predict(capsys, tagger, table.parent, "--topk", 2)
    with pytest.raises(UserError, match="--target-recall"):
        evaluate(capsys, tagger, table, "--target-recall", "red=90")
    with pytest.raises(UserError, match="multi-label"):
        evaluate(capsys, trained, table)
