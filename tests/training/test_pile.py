"""Images without labels, and a model from the class names."""

import json
import shutil

import pytest

import audit
from helpers import TINY, contents, evaluate, history, predict, saved, train
from listings import write
from plainfit.errors import UserError

FROM_NAMES = "--model auto --class-map classes.txt"


@pytest.fixture
def pile(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pile").mkdir()
    for path in data.glob("train/*/*"):
        shutil.copy(path, "pile")
    write("classes.txt", "\ufeffblue\r", "", "green", " red : something_red")
    return tmp_path / "pile"


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_pile_gives_an_ordinary_model_and_no_score(tiny_siglip, pile, data, tmp_path, capsys, is_nested):
    (pile / "broken.png").write_text("x")
    if is_nested:
        shutil.copytree(data / "val/red", pile / "DCIM")
    out = train(pile, tmp_path / "out", f"{FROM_NAMES} --epochs 3")
    err, page = capsys.readouterr().err, (out / "report.html").read_text()
    assert "There is no score" in err and "--review" in page and "no effect: epochs" in err and "broken.png" in err
    assert {"top1": 100, "trained_on": 0}.items() <= evaluate(capsys, out, data).items()
    assert sum(row["unfamiliar"] for row in predict(capsys, out, data / "val", "--unfamiliar")[1]) < 5

    before = contents(train(pile, out, FROM_NAMES))
    write("classes.txt", "blue", "red")
    for data_and_flags in ((pile, FROM_NAMES), (data, TINY)):
        with pytest.raises(UserError, match="start afresh"):
            train(data_and_flags[0], out, data_and_flags[1])
    assert contents(out) == before


def test_a_pile_with_a_test_set_or_with_labels(tiny_siglip, pile, data, tmp_path):
    out = train(pile, tmp_path / "out", f"{FROM_NAMES} --test-path {data / 'val'}")
    assert json.loads((out / "test.json").read_text())["top1"] == 100
    write("labels.csv", "path,label", *(f"{path},{path.name.split('0')[0]}" for path in pile.glob("*_?.png")))
    out = train(pile, tmp_path / "labelled", f"{FROM_NAMES} --amend labels.csv")
    assert history(out)[0]["train_images"] == 24 and saved(out)["classes"] == ["blue", "green", "red"]


@pytest.mark.parametrize("flags", ["--model auto", "--class-map classes.txt"])
def test_the_refusal_shows_the_command(pile, tmp_path, flags):
    with pytest.raises(UserError, match=f"train.py --data {pile} --class-map classes.txt --model auto"):
        train(pile, tmp_path / "out", flags)


def test_the_audit_finds_a_piles_copies(pile, trained, capsys):
    shutil.copy(pile / "red0_0.png", pile / "again.png")
    audit.main(audit.parse_args(["pile", "--model", str(trained), "--json", "--output-dir", "audit"]))
    found = json.loads(capsys.readouterr().out)
    assert found["copies"] == [["pile/again.png", "pile/red0_0.png"]] and "no labels" in found["not_checked"]
