"""evaluate.py."""

import csv
import json
import shutil

import pytest
from sklearn import metrics as sk

import evaluate as evaluate_script
from helpers import (
    TINY,
    draw_set,
    evaluate,
    predict,
    train,
)
from plainfit.errors import UserError
from plainfit.scores import metrics


def test_many_classes_get_sparse_confusions(trained, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_DENSE_CLASSES", 2)
    scores = evaluate(capsys, trained, data, "--output-dir", tmp_path)
    assert scores["confusion"] is None and scores["confusion_pairs"] == [[0, 0, 5], [1, 1, 5], [2, 2, 5]]
    assert (tmp_path / "confusion.csv").read_text().splitlines()[:2] == ["true,predicted,images", "blue,blue,5"]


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


def test_a_threshold_for_a_recall_does_what_was_promised(trained, data, tmp_path, capsys):
    mixed = draw_set(tmp_path / "mixed", 15, seed=9)
    for path in sorted(mixed.glob("green/*"))[:5]:
        path.rename(mixed / "red" / path.name)
    found = evaluate(capsys, trained, mixed, "--target-recall", "red=80")["target_recall"]
    rows = predict(capsys, trained, mixed, "--threshold", f"red={found['threshold']}", "--all-probabilities")[1]
    truth, said = [row["path"].split("/")[-2] for row in rows], [row["label"] for row in rows]
    precision, recall, *_ = sk.precision_recall_fscore_support(truth, said, labels=["red"])
    assert (found["recall"], found["precision"]) == pytest.approx((100 * recall[0], 100 * precision[0]))
    assert found["images"] == 20 and 85 <= found["recall"] < 100  # 80% of later images allows three of these to go
    assert found["top1"] == pytest.approx(100 * sk.accuracy_score(truth, said))
    assert all((row["p_red"] >= found["threshold"]) == (row["label"] == "red") for row in rows)
    rounded_down = [row["p_red"] * (1 - 5e-3) for row in rows if "/red/" in row["path"]]  # as TF32 may
    assert sum(probability >= found["threshold"] for probability in rounded_down) >= 17
    with pytest.raises(UserError, match="Did you mean 'red'"):
        evaluate(capsys, trained, mixed, "--target-recall", "rde=90")


def test_evaluation_reads_a_table_as_the_run_did(data, tmp_path, capsys):
    for part in ("train", "val"):
        rows = [f"{path.stem},{path.parent.name},x" for path in data.glob(f"{part}/*/*")]
        (tmp_path / f"{part}_rows.csv").write_text("\n".join(["scan,dx,label", *rows]))
    flags = f"{TINY} --path-column scan --label-column dx --image-dir {data}"
    out = train(tmp_path / "train_rows.csv", tmp_path / "out", flags)
    assert evaluate(capsys, out, tmp_path / "val_rows.csv") == evaluate(
        capsys, out, tmp_path / "val_rows.csv", *flags.split()[-6:]
    )
    assert evaluate(capsys, out, out / "val_split.csv")["count"] == 9
