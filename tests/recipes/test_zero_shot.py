"""Images without labels, and a model from the class names."""

import json
import shutil
from pathlib import Path

import pytest

import audit
import predict as predict_script
from helpers import COLOURS, TINY, contents, draw_set, evaluate, history, predict, saved, scene, train
from listings import write
from plainfit.errors import UserError
from plainfit.models import inference
from plainfit.tables.class_lists import read_class_map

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


@pytest.mark.parametrize(
    "lines",
    [
        ["Colours:", "{}"],
        ["class", "{}"],
        ["# mine", "- {}"],
        ["7. {}"],
        ['"{}",'],
        ["* {}: something_{}"],
        ["My classes", "1.{}"],
        ["Colours", "===", "a) {}"],
        ["{}:"],
    ],
)
def test_class_lists_as_people_type_them(tmp_path, lines):
    file = write(tmp_path / "classes.txt", *lines[:-1], *(lines[-1].format(name, name) for name in COLOURS))
    assert read_class_map(file, known=[]) == list(COLOURS)


@pytest.mark.parametrize(
    ("line", "cause"), [("not red", "'not red'.*'other'"), ("x: it isn't red", "negation"), ("a, b", "several")]
)
def test_names_that_would_be_misread_are_refused(pile, line, cause):
    write("classes.txt", "red", line)
    with pytest.raises(UserError, match=cause):
        train(pile, "out", FROM_NAMES)


@pytest.mark.parametrize("place", ["{}s", "wrapped/{}"])
def test_class_folders_are_never_taken_for_a_pile(pile, place):
    draw_set(Path("set"), 2, colours={place.format(name): colour for name, colour in COLOURS.items()})
    with pytest.raises(UserError, match="seem to label the images"):
        train("set", "out", FROM_NAMES)


def test_a_pile_stays_one_beside_credits_guesses_and_a_test_folder(tiny_siglip, pile, capsys):
    write("pile/credits.csv", "filename,photographer", "red0_0.png,Ann", "red0_1.png,Ann")
    (pile / "test").mkdir(), (pile / "red0_2.png").rename(pile / "test/1.png")
    predict(capsys, train(pile, "first", FROM_NAMES), pile)
    predict_script.main(predict_script.parse_args(["first", "pile", "-o", "pile/guesses.csv"]))
    assert "pile" in saved(train(pile, Path("second"), FROM_NAMES), "best.pth")


def test_a_finished_pile_keeps_its_test_score_and_mends_its_report(tiny_siglip, pile, data):
    out = train(pile, Path("out"), f"{FROM_NAMES} --test-path {data / 'val'}")
    (out / "report.html").unlink()
    assert "on the test set" in (train(pile, out, "") / "report.html").read_text()
    assert not (train(pile, out, "--test-path null") / "test.json").exists()


def test_predicting_on_the_pile_computes_only_new_images(tiny_siglip, pile, data, capsys, monkeypatch):
    out, computed, logits_of = train(pile, "out", FROM_NAMES), [], inference.logits_of
    scene(4321).save(pile / "new.png")
    monkeypatch.setattr(inference, "logits_of", lambda *args: computed.append(len(args[1])) or logits_of(*args))
    warm = predict(capsys, out, pile)[1]
    assert sum(computed) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    for row, cold in zip(warm, predict(capsys, out, pile)[1], strict=True):
        assert row == cold | {"probability": pytest.approx(cold["probability"], abs=1e-4)}
    assert sum(computed) == 47


@pytest.mark.parametrize("lines", [["0 blue", "1 green", "2 red"], ["classes: blue, green", "Warm ones:", "red"]])
def test_further_class_lists(tmp_path, lines):
    assert read_class_map(write(tmp_path / "classes.txt", *lines), known=[]) == list(COLOURS)
