"""--amend: corrections and further images, laid over the data."""

import csv
import re
import shutil
from pathlib import Path

import pytest

import audit
import config
import train as train_script
from helpers import COLOURS, ROOT, TINY, draw_set, evaluate, history, predict, train
from listings import labelled, parts, write
from plainfit.errors import UserError
from plainfit.models import prediction_files
from predict import main as predict_main
from predict import parse_args as predict_args


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return draw_set(tmp_path / "photos", 4)


def amended(*paths, data="photos", flags=""):
    return dict(labelled(parts(data, f"{flags} --amend {' '.join(paths)}").train))


def test_later_labels_win_by_path_or_content_and_the_rest_is_added(photos, tmp_path, capsys):
    new = draw_set(tmp_path / "new", 2, seed=3, colours={"Red": COLOURS["red"], "pink": (250, 150, 150)})
    shutil.copy(photos / "blue/blue0_1.png", new / "pink/renamed.png")
    rows = [
        "photos/red/red0_0.png,green",
        "red0_1,BLUE",
        "green/green0_0.png,_leave_out",
        "red0_2.png,",
    ]
    write("first.csv", "path,label", *rows)
    write("sub/second.csv", "File;Class", "../photos/red/red0_0.png;blue")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    found = amended("first.csv", "new", "sub/second.csv")
    assert [found[f"red0_{i}.png"] for i in range(4)] == ["blue", "blue", "red", "red"]
    assert (found["blue0_1.png"], found["Red3_0.png"], found["pink3_1.png"]) == ("pink", "red", "pink")
    assert len(found) == 12 - 1 + 4 and "green0_0.png" not in found and "renamed.png" not in found
    err = capsys.readouterr().err
    assert "2 relabelled, 0 added, 1 left out" in err and "1 relabelled, 4 added, 0 left out; new classes: pink" in err
    assert "have no label, and are not used: line 5" in err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize("row", ["photos/red/gone.png,blue", "rde/,blue"])
def test_a_correction_that_matches_no_image_stops_the_command(photos, row):
    with pytest.raises(UserError, match=r"1 rows of \S+x.csv name no image: \S*(gone.png|rde/)"):
        amended(write("x.csv", "path,label", "photos/red/red0_0.png,blue", "photos/red/red0_1.png,blue", row))


def test_classes_are_merged_renamed_and_swapped(photos):
    write("x.csv", "path,label", "red/,blue", "blue,red", "green/,red", "photos/green/green0_0.png,green")
    assert sorted({(name[:-7], label) for name, label in amended("x.csv").items()}) == [
        ("blue", "red"),
        ("green", "green"),
        ("green", "red"),
        ("red", "blue"),
    ]


def test_a_bare_name_means_a_file_below_its_table_and_no_other(photos, tmp_path):
    table = write("downloads/x.csv", "path,label,probability,error", "red0_0.png,green,,")
    with pytest.raises(UserError, match=r"not there \(\S+downloads.red0_0"):
        amended(table)
    assert amended(table, flags="--image-dir photos")["red0_0.png"] == "green"


def test_a_path_says_more_than_content(photos):
    shutil.copy(photos / "red/red0_0.png", photos / "blue/twin.png")
    found = amended(write("x.csv", "path,label", "photos/blue/twin.png,_leave_out"))
    assert found["red0_0.png"] == "red" and "twin.png" not in found


def test_predictions_after_a_spreadsheet(photos, trained, tmp_path):
    draw_set(tmp_path / "new", 1, seed=3)
    (tmp_path / "new/broken.png").touch()
    (tmp_path / "out").mkdir()
    predict_main(predict_args([str(trained), "new", "--topk", "2", "-o", "out/labels.csv"]))
    with open("out/labels.csv", newline="") as file:
        rows = [[cell.replace("0.", "0,") if cell[:1] == "0" else cell for cell in row] for row in csv.reader(file)]
    rows[1][1] = "Green "
    with open("out/labels.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([*rows, [""] * 6])
    found = amended("out/labels.csv")
    assert len(found) == 15 and (found["blue3_0.png"], found["red3_0.png"]) == ("green", "red")


def test_sorted_folders_after_some_moves(photos, trained, tmp_path, capsys):
    predict(capsys, trained, "photos", draw_set(tmp_path / "new", 1, seed=3), "--sort-into", "sorted")
    for name, folder in {"red/red0_0": "blue", "red/red3_0": "_unsure", "blue/blue0_0": "_leave_out"}.items():
        (tmp_path / "sorted" / folder).mkdir(exist_ok=True)
        shutil.move(f"sorted/{name}.png", f"sorted/{folder}")
    found = amended("sorted")
    assert found["red0_0.png"] == "blue" and len(found) == 13 and not {"red3_0.png", "blue0_0.png"} & found.keys()
    assert parts("sorted", "").train.classes == ["blue", "green", "red"]


def test_several_labels_and_groups(photos, tmp_path, capsys):
    names = sorted(photos.glob("*/*"))
    write("set.csv", "path,labels,patient", *(f"{path},{path.parent.name}|any,{path.stem[-1]}" for path in names))
    draw_set(tmp_path / "new", 1, seed=3, colours={"red": COLOURS["red"]})
    shutil.copytree("new/red", "new/any")
    rows = [f"{names[0]},dark blue|any,0", f"{names[1]},,1", "green/,lime,"]
    write("x.csv", "path,labels,patient", *rows)
    flags = "--multi-label --group-column patient"
    found = amended("x.csv", "new", data="set.csv", flags=flags)
    assert [found[names[i].name] for i in (0, 1, 4)] == [("any", "dark blue"), (), ("any", "lime")]
    assert found["red3_0.png"] == ("any", "red") and "1 added images name no group" in capsys.readouterr().err


def test_an_unused_test_image_is_never_added_to_training(photos, tmp_path, capsys):
    draw_set(tmp_path / "test", 1, seed=3)
    assert len(amended(write("x.csv", "path,label,in_split", "test/red/red3_0.png,blue,test"))) == 12
    assert "fit no image of this run" in capsys.readouterr().err


@pytest.mark.parametrize(("path", "message"), [("nowhere", "neither a table"), ("x.csv", "with a label column")])
def test_refusals(photos, path, message):
    write("x.csv", "path", "photos/red/red0_0.png")
    with pytest.raises(UserError, match=message):
        amended(path)


def test_a_resume_keeps_the_amendments_and_notices_a_change(photos, tmp_path):
    write("x.csv", "path,label", "photos/red/red0_0.png,_leave_out")
    out = train("photos", tmp_path / "out", f"{TINY} --epochs 1 --amend x.csv")
    assert [line["train_images"] for line in history(train("photos", out))] == [8, 8]
    write("x.csv", "path,label", "photos/red/red0_0.png,blue")
    with pytest.raises(UserError, match=r"data \("):
        train("photos", out, f"{TINY} --epochs 3")


def test_the_commands_of_the_manuals_round(trained, tmp_path, monkeypatch, capsys):
    """A tiny model stands in for auto's and the audit's, and the audit's suggestions for the user's choices."""
    monkeypatch.chdir(tmp_path)
    draw_set(tmp_path / "photos", 15), draw_set(tmp_path / "new_photos", 2, seed=3)
    shutil.move("photos/red/red0_3.png", "photos/blue")
    page = (ROOT / "docs/rounds.md").read_text().replace("--model auto", f"{TINY} --epochs 4")
    page = page[page.index("## A round") : page.index("## A small model")]
    first, auditing, sorting, second, comparing = (
        line.split() for line in re.findall(r"(?m)^python \w+\.py (.*)", page)
    )
    train_script.main(config.parse(first))
    audit.main(audit.parse_args([*auditing, "--model", str(trained)]))
    predict_main(predict_args(sorting))
    with open("audit/suspect_labels.csv", newline="") as file:
        write("corrections.csv", "path,label", *(f"{row['path']},{row['suggested']}" for row in csv.DictReader(file)))
    for path in list(tmp_path.glob("sorted/_unsure/*")):
        (tmp_path / "sorted" / path.name.split("3_")[0]).mkdir(exist_ok=True)
        shutil.move(path, tmp_path / "sorted" / path.name.split("3_")[0])
    train_script.main(config.parse(second))
    err = capsys.readouterr().err
    assert "1 relabelled, 0 added" in err and "0 relabelled, 6 added" in err
    held_out = [set(re.findall(r"\w+\.png", Path(f"runs/{run}/val_split.csv").read_text())) for run in (1, 2)]
    assert held_out[0] == held_out[1] and len(held_out[0]) == 9
    assert evaluate(capsys, *comparing)["against"][0]["count"] == 9


def test_guesses_that_are_marked_are_passed_over(photos, tmp_path, capsys):
    paths = sorted(draw_set(tmp_path / "new", 1, seed=3).glob("*/*"))
    marks = ["TRUE,false", "false,true", "FALSE,"]
    write(
        "x.csv",
        "path,label,unsure,unfamiliar",
        *(f"{path},red,{mark}" for path, mark in zip(paths, marks, strict=True)),
    )
    assert len(amended("x.csv")) == 13
    assert re.findall(r"1 rows that are marked (\w+)", capsys.readouterr().err) == ["unsure", "unfamiliar"]


@pytest.mark.parametrize(
    ("header", "cell", "expected"),
    [
        ("labels", "golden retriever", ("golden retriever",)),
        ("labels", "fox indoor", ("fox", "indoor")),
        ("labels", "arctic fox", ("arctic fox",)),
        ("labels", '"{""choices"": [""fox"", ""indoor""]}"', ("fox", "indoor")),
        ("fox,indoor,golden retriever", "x,,", ("fox",)),
        ("fox,indoor,golden retriever", ",,", ()),
    ],
)
def test_cells_with_several_labels_are_read_as_in_the_data(photos, header, cell, expected):
    paths = sorted(photos.glob("*/*"))
    write(
        "set.csv",
        "path,labels",
        *(f"{path},{['fox|indoor', 'golden retriever'][i % 2]}" for i, path in enumerate(paths)),
    )
    write("x.csv", f"path,{header}", f"{paths[0]},{cell}")
    assert amended("x.csv", data="set.csv", flags="--multi-label")[paths[0].name] == expected


def test_labels_in_file_names_serve_an_amendment_too(photos, tmp_path):
    shutil.copytree(draw_set(tmp_path / "new", 1, seed=3) / "red", "flat")
    shutil.move("new/green/green3_0.png", "new/blue")
    found = amended("new", "flat", flags="--label-pattern '^([a-z]+)'")
    assert (found["green3_0.png"], found["red3_0.png"]) == ("blue", "red")


@pytest.mark.parametrize(
    ("typed", "meant"), [("Oct-19", "10-19"), ("19. Okt", "10-19"), ("0.5", "0.50"), ("greenn", "green")]
)
def test_a_doubtful_new_class_gets_a_warning(photos, capsys, typed, meant):
    (photos / "red").rename(photos / "10-19"), (photos / "blue").rename(photos / "0.50")
    amended(write("x.csv", "path,label", f"photos/green/green0_0.png,{typed}"))
    err = capsys.readouterr().err
    assert f"spelling, for {meant}\n" in err and "have a single image" in err


def test_evaluation_on_merged_labels_and_moved_images(photos, tmp_path, capsys):
    write("x.csv", "path,label", "red/,blue")
    out = train("photos", tmp_path / "out", f"{TINY} --amend x.csv")
    merged = evaluate(capsys, out, "photos", "--amend", "x.csv")
    assert (merged["per_class"]["blue"]["support"], merged["trained_on"]) == (2, 9)
    before = evaluate(capsys, out, out / "val_split.csv")
    photos.rename(tmp_path / "moved")
    assert evaluate(capsys, out, out / "val_split.csv", "--image-dir", "moved") == before


def test_a_start_with_fewer_classes_names_the_lost_ones(photos, trained, tmp_path, capsys):
    train("photos", tmp_path / "out", f"--init-checkpoint {trained} --epochs 1 --exclude green")
    assert re.search(r"no longer know green, .*--amend", capsys.readouterr().err)


@pytest.mark.parametrize("form", ["-o guesses.csv", "--sort-into sorted"])
def test_guesses_replace_no_label_until_someone_has_checked_them(photos, trained, form):
    misplaced = Path("photos/red/red0_0.png").rename("photos/blue/red0_0.png")
    predict_main(predict_args([str(trained), "photos", *form.split()]))
    assert amended(form.split()[1])[misplaced.name] == "blue"
    if "sorted" in form:
        Path("sorted/red/red0_0.png").rename("sorted/green/red0_0.png")
    else:
        write("guesses.csv", "path,label,probability,error", f"{misplaced},green,,")
    assert amended(form.split()[1])[misplaced.name] == "green"


def test_a_run_on_guesses_calls_its_scores_agreement(photos, trained, capsys):
    predict_main(predict_args([str(trained), "photos", "-o", "guesses.csv"]))
    out = train("guesses.csv", Path("out"))
    assert "measures agreement with guesses" in capsys.readouterr().err
    assert (
        "agreement" in (out / "report.html").read_text() and evaluate(capsys, out, out / "val_split.csv")["agreement"]
    )
    assert "agreement" not in evaluate(capsys, out, "photos")


def test_an_earlier_model_is_merged_as_the_labels_are(photos, trained, data, capsys):
    merged = evaluate(capsys, trained, data / "val", "--amend", write("m.csv", "path,label", "green/,blue", "fox/,red"))
    assert (merged["classes"], merged["top1"]) == (["blue", "red"], 100)


def test_leaving_out_is_spelt_in_any_case(photos):
    found = amended(write("x.csv", "path,label", "photos/red/red0_0.png,_Leave_Out"))
    assert len(found) == 11 and set(found.values()) == set(COLOURS)


def test_guesses_stay_guesses_in_a_tidied_table_and_a_copied_folder(photos, trained, capsys):
    Path("photos/red/red0_0.png").rename("photos/blue/red0_0.png")
    predict_main(predict_args([str(trained), "photos", "--sort-into", "sorted"]))
    for name in COLOURS:
        shutil.copytree(f"sorted/{name}", f"copied/{name}")
    table = write("x.csv", "path,label,probability", "photos/blue/red0_0.png,red,0.99")
    assert amended("copied")["red0_0.png"] == amended(table)["red0_0.png"] == "blue"
    merge = write("m.csv", "path,label", "green/,blue")
    assert evaluate(capsys, trained, "copied", "--amend", merge)["agreement"]


def test_one_changed_copy_checks_all_of_an_images_labels(photos):
    rows = [{"path": "photos/red/red0_0.png", "labels": list(COLOURS), "error": None}]
    list(prediction_files.sorting_into(iter(rows), Path("sorted"), list(COLOURS), ["photos"]))
    assert amended("sorted", flags="--multi-label")["red0_0.png"] == ("red",)
    Path("sorted/green/red0_0.png").unlink()
    assert amended("sorted", flags="--multi-label")["red0_0.png"] == ("blue", "red")
