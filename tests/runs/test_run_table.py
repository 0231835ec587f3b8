"""images.csv: a run decides once, and the user can see it and overrule it."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from helpers import (
    COLOURS,
    ONE_EPOCH,
    TINY,
    assert_same_run,
    contents,
    draw_set,
    evaluate,
    history,
    rows_of,
    run,
    saved,
    splits_of,
    train,
)
from listings import write
from plainfit.errors import UserError
from plainfit.similarity import thumbnails
from plainfit.training import loaders
from related import patients

pytestmark = pytest.mark.usefixtures("in_own_folder")


def rewrite(file, change=lambda rows: rows, to=None, **dialect):
    rows = change(rows_of(file))
    with open(to or file, "w", newline="", encoding="utf-8-sig") as lines:
        table = csv.DictWriter(lines, rows[0], **dialect)
        table.writeheader()
        table.writerows(rows)
    return to or file


def splits_in(folder):
    return {Path(row["path"]).name: row["split"] for row in rows_of(Path(folder, "images.csv"))}


def test_every_image_has_a_row():
    (
        draw_set(Path("set/train"), 6),
        draw_set(Path("set/extra"), 1, seed=1),
        draw_set(Path("set/train/_unsure"), 1, seed=2),
    )
    shutil.copy("set/extra/red/red1_0.png", "set/train/loose.png"), Path("set/train/red/empty.png").touch()
    write("x.csv", "path,label", "set/train/red/red0_0.png,_leave_out")
    flags = f"--exclude red0_1.png --amend x.csv --class-map {write('two.txt', 'red', 'blue')}"
    out = train("set", Path("out"), f"{ONE_EPOCH} {flags}")
    rows = rows_of(out / "images.csv")
    assert list(rows[0])[:6] == ["path", "label", "split", "group", "leak", "note"]
    assert sorted(row["path"] for row in rows) == sorted(str(path.absolute()) for path in Path("set").rglob("*.png"))
    assert sorted(Counter(row["note"] for row in rows if row["split"] == "none").values()) == [1, 1, 1, 1, 3, 3, 6]
    assert Counter(row["split"] for row in rows)["train"] == history(out)[0]["train_images"]
    assert "blue0_" not in str({key: value for key, value in saved(out, "best.pth").items() if key != "model"})


def test_a_resume_opens_no_image_to_search_and_refuses_changed_data(monkeypatch):
    draw_set(Path("set"), 6)
    out = train("set", Path("out"), ONE_EPOCH)
    monkeypatch.setattr(thumbnails, "thumbnail", None)
    Path("set").rename("moved")
    rewrite(out / "images.csv", delimiter=";")
    assert len(history(train("moved", out, f"{TINY} --cache-dir empty"))) == 2 and not list(out.glob("images*.bak"))
    shutil.copy("moved/red/red0_0.png", "moved/red/more.png")
    with pytest.raises(UserError, match=r"data \("):
        train("moved", out, f"{TINY} --epochs 3")


def test_a_lost_table_is_made_again_and_an_edited_one_stops_the_resume(monkeypatch):
    out = train(draw_set(Path("set"), 6), Path("out"), ONE_EPOCH)
    before = contents(out)["images.csv"][0]
    rewrite(out / "images.csv", lambda rows: [rows[0] | {"split": "none"}, *rows[1:]])
    with pytest.raises(UserError, match="has been edited or damaged since the run began"):
        train("set", out)
    (out / "images.csv").unlink()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="another split"):
        patch.setattr("plainfit.splits.splits.seed_of_split", lambda cfg: 1)
        train("set", out)
    assert contents(train("set", out))["images.csv"][0] == before


@pytest.mark.parametrize("flags", ["", "--multi-label", "--folds 2 --fold all", "--folds 3 --fold 2"])
def test_a_runs_table_gives_the_same_run_also_after_a_spreadsheet(monkeypatch, flags):
    draw_set(Path("set"), 6, colours=dict(zip(["007", "=x", "true"], COLOURS.values(), strict=True)))
    first = train("set", Path("first"), f"{ONE_EPOCH} {flags}")
    as_saved = {"007": "7", "true": "TRUE"}
    copy = rewrite(
        first / "images.csv",
        lambda rows: [
            row | {"label": as_saved.get(row["label"], row["label"]), "split": row["split"].title()} for row in rows
        ],
        "mine.csv",
        delimiter=";",
    )
    monkeypatch.setattr("plainfit.splits.splits.Search", None)
    Path("set").rename("moved")
    second = train(copy, Path("second"), f"{ONE_EPOCH} {flags} --image-dir moved")
    assert_same_run(first, second)
    assert splits_in(first) == splits_in(second) and saved(second)["classes"] == ["007", "=x", "true"]


@pytest.mark.parametrize("data", ["set", "out/images.csv"])
def test_edits_of_a_prepared_table_are_taken(data):
    draw_set(Path("set/train"), 6), draw_set(Path("set/val"), 4, seed=1)
    shutil.copy("set/train/red/red0_0.png", "set/val/red/copy.png")
    out = train("set", Path("out"), f"{TINY} --epochs 0")
    edits = {"red0_1.png": {"split": "none"}, "red0_2.png": {"split": "test"}, "red0_3.png": {"label": "pink"}}
    edits["copy.png"] = {"leak": ""}
    rewrite(out / "images.csv", lambda rows: [row | edits.get(Path(row["path"]).name, {}) for row in reversed(rows)])
    edited = contents(out)["images.csv"]
    for epochs in (1, 2):
        line = history(train(data, out, f"{TINY} --epochs {epochs}"))[-1]
    assert line["train_images"] == 16 and "test_top1_as_given" not in line and "pink" in saved(out)["classes"]
    assert json.loads((out / "test.json").read_text())["count"] == 1 and contents(out)["images.csv"] == edited


def test_no_epochs_prepare_what_the_same_command_then_trains_on(monkeypatch):
    draw_set(Path("set"), 6)
    out = train("set", Path("out"), f"{TINY} --epochs 0 --cache-dir cache")
    assert set(contents(out)) == {"images.csv", "val_split.csv"} and len(list(Path("cache").glob("*.pixels"))) == 2
    other = train("set", Path("other"))
    monkeypatch.setattr("plainfit.splits.splits.Search", None)
    monkeypatch.setattr(loaders.cache.Pack, "add", None)
    assert_same_run(train("set", out, f"{TINY} --cache-dir cache"), other)


def test_a_prepared_table_of_other_options_is_made_anew_unless_it_was_edited():
    out = train(draw_set(Path("set"), 6), Path("out"), f"{TINY} --epochs 0")
    first = splits_in(out)
    assert splits_in(train("set", out, f"{TINY} --epochs 0 --seed 1")) != first
    rewrite(out / "images.csv")
    with pytest.raises(UserError, match="made for other images or options"):
        train("set", out)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"split": "trian"}, "line 2: the split must be"),
        ({"label": ""}, "line 2 has no label"),
        ({"size": "x"}, "line 2"),
    ],
)
def test_a_slip_in_the_table_is_named(cells, message):
    out = train(draw_set(Path("set"), 3), Path("out"), f"{TINY} --epochs 0")
    with pytest.raises(UserError, match=message):
        train(rewrite(out / "images.csv", lambda rows: [rows[0] | cells, *rows[1:]], "mine.csv"), Path("other"))


def test_a_finished_run_remembers_another_test_part():
    draw_set(Path("set"), 6), draw_set(Path("one"), 1, seed=1), draw_set(Path("two"), 2, seed=2)
    for flags, count in (("--test-path one", 3), ("--test-path two", 6), ("", 6), ("--test-path one", 3)):
        out = train("set", Path("out"), f"{ONE_EPOCH} {flags}")
        assert json.loads((out / "test.json").read_text())["count"] == Counter(splits_in(out).values())["test"] == count


def test_two_ranks_share_the_table_of_rank_0():
    draw_set(Path("set/train"), 6), draw_set(Path("set/val"), 4, seed=1)
    shutil.copy("set/train/red/red0_0.png", "set/val/red/copy.png")
    for epochs in (0, 1, 2):
        run("train.py", f"--data set --output-dir out {TINY} --epochs {epochs}", processes=2)
    assert [(line["train_images"], "test_top1_as_given" in line) for line in history(Path("out"))] == [(18, True)] * 2


def with_cells(name, **cells):
    return lambda rows: [row | cells if Path(row["path"]).name == name else row for row in rows]


def test_folds_of_a_table_keep_copies_and_named_groups_whole():
    patients("set/train/{label}/D{p}"), patients("set/val/{label}/D{p}", count=6, first=10)
    for number in range(4):
        shutil.copy("set/val/a/D10/10_0.png", f"set/val/a/D12/copy{number}.png")
    train("set", "first", f"{TINY} --epochs 0 --group-column none")
    table = splits_of("first/images.csv", r"--folds 3 --fold all --group-pattern '(D\d+)'").table
    folds = {
        (Path(path).parent.name.replace("D12", "D10"), fold) for path, fold in zip(table.path, table.fold, strict=True)
    }
    assert len(folds) == 15


def test_a_table_remembers_that_it_was_not_searched(data, capsys):
    train(data, "first", f"{TINY} --epochs 0 --find-copies false")
    assert evaluate(capsys, train("first/images.csv", "second", ONE_EPOCH), data)["trained_on"] is None


def test_a_row_that_is_taken_out_of_a_fold_stays_out():
    data, flags = draw_set(Path("set"), 6), f"{ONE_EPOCH} --folds 2 --fold all"
    train(data, "out", f"{flags} --epochs 0")
    rewrite("out/images.csv", with_cells("red0_0.png", split="val"))
    with pytest.raises(UserError, match="the column fold"):
        train(data, "out", flags)
    rewrite("out/images.csv", with_cells("red0_0.png", split="none"))
    assert json.loads((Path(train(data, "out", flags)) / "folds.json").read_text())["count"] == 17


def test_a_run_with_an_added_row_resumes(data):
    train(data, "out", f"{TINY} --epochs 0")
    new = {
        "path": str(draw_set(Path("more").absolute(), 1, seed=5) / "red/red5_0.png"),
        "label": "red",
        "split": "train",
    }
    rewrite("out/images.csv", lambda rows: [*rows, dict.fromkeys(rows[0], "") | new])
    train(data, "out", ONE_EPOCH), train(data, "out", TINY)
    assert [line["train_images"] for line in history(Path("out"))] == [46, 46]


def test_the_patients_of_an_earlier_run_never_validate():
    patients("old/{label}/patient{p}"), patients("new/{label}/patient{p}", count=20)
    train("old", "first", ONE_EPOCH), train("new", "second", "--init-checkpoint first --epochs 1 --device cpu")
    trained = {row["subject"] for row in rows_of("first/images.csv") if row["split"] == "train"}
    validating = {row["subject"] for row in rows_of("second/images.csv") if row["split"] == "val"}
    assert validating and not validating & trained
    shutil.rmtree("first"), patients("test/{label}/patient{p}", count=4, first=30)
    train("new", "second", "--init-checkpoint first --epochs 1 --device cpu --test-path test")
    assert json.loads(Path("second/test.json").read_text())["count"] == 16
