"""predict.py: its rows, and the folders that it sorts images into."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import predict as predict_script
from helpers import (
    TINY,
    draw_set,
    predict,
    run,
    train,
)
from plainfit.errors import UserError
from plainfit.models import checkpoint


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


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl", "labels.json"])
def test_hand_made_labels_are_kept_and_our_own_replaced(trained, data, tmp_path, name):
    (tmp_path / name).write_text("path,label\n1.png,mine\n")
    for flags in ([], ["--topk", "2"], []):
        predict_script.main(
            predict_script.parse_args([str(trained), str(data / "val"), "-o", str(tmp_path / name), *flags])
        )
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["path,label\n1.png,mine\n"]
    if name.endswith(".json"):
        assert [row["label"] for row in json.loads((tmp_path / name).read_text())][::5] == ["blue", "green", "red"]


@pytest.mark.parametrize("is_given", [False, True])
def test_edited_or_given_predictions_are_kept(trained, data, tmp_path, capsys, is_given):
    file = tmp_path / "labels.csv"
    predict_script.main(predict_script.parse_args([str(trained), str(data / "val"), "-o", str(file)]))
    file.write_text(text := file.read_text().replace(",red,", ",red," if is_given else ",blue,"))
    predict(capsys, trained, file if is_given else data / "val", "-o", file)
    assert (tmp_path / "labels.csv.bak").read_text() == text
