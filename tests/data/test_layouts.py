"""The parts of a set: split folders and columns, patterns and groups."""

import pytest

from helpers import (
    TINY,
    draw_set,
    history,
    options,
    splits_of,
    train,
)
from listings import EXPECTED, labelled, parts, table, to_evaluate, touch, write
from plainfit.data import layouts
from plainfit.errors import UserError


def test_a_split_column_decides(in_folder_with_images):
    def sizes(splits, flags="", column="split"):
        table(f"id,label,{column}", lambda i, _: f"{i},{i % 2},{splits[i // 2]}")
        return [part and [name for name, _ in labelled(part)] for part in parts("x.csv", flags)]

    first, second, third = ["0.jpg", "1.jpg"], ["2.jpg", "3.jpg"], ["4.jpg", "5.jpg"]
    assert sizes(["Train", "test", "train"]) == [first + third, None, second]
    assert list(layouts.read_for_audit(options("", "x.csv")).locations) == ["train", "test"]
    assert sizes(["False", "True", "False"], column="is_valid") == [first + third, second, None]
    assert sizes(["a", "b", "c"], "--train-split c --val-split a") == [third, first, None]
    assert sizes(["training", "test", "valid"]) == [first, third, second]
    assert [name for name, _ in labelled(to_evaluate("x.csv", options()))] == third
    table("id,label,split", lambda i, name: f"{i},{name},train" if i < 4 else f"{i},,test")
    assert labelled(parts("x.csv")[0]) == EXPECTED[:4]


def test_every_part_has_all_splits_and_classes(in_folder_with_images):
    touch("set/train/b/1.jpg", "set/train/c/1.jpg", "set/val/B/1.jpg", "set/Testing/a/1.jpg", "set/Testing/c/2.jpg")
    found = layouts.read_for_audit(options("", "set"))
    labels = {split: found.source(found.rows(split)).labels.tolist() for split in found.locations}
    assert labels == {"train": [1, 2], "val": [1], "test": [0, 2]}


def subjects(data, flags=""):
    return layouts.read_for_training(options(flags, data)).subject.tolist()


def test_groups(in_folder_with_images, capsys):
    table("id,label,Patient ID", lambda i, name: f"{i},{name},P{i // 2}")
    assert subjects("x.csv", "--group-column none") == [""] * 6
    assert subjects("x.csv", "--group-column 'Patient ID'") == [f"group p{i // 2}" for i in range(6)]
    assert subjects("x.csv") == [f"patient p{i // 2}" for i in range(6)]
    assert "groups from column 'Patient ID'" in capsys.readouterr().err
    touch("p9/train/a/p0_1.jpg", "p9/train/b/p1_1.jpg", "p9/val/b/p2_1.jpg")
    assert subjects("p9", r"--group-pattern '(p\d)'") == ["group p0", "group p1", "group p2"]
    with pytest.raises(UserError, match=r"no group in train/b/p1_1\.jpg"):
        parts("p9", "--group-pattern '(p0)'")
    with pytest.raises(UserError, match=r"line 2: .*0\.jpg has no group"):
        parts(table("id,label,case", lambda i, name: f"{i},{name},{i or ''}"), "--group-column case")


def test_train_split_picks_the_part(tmp_path):
    for seed, (part, per_class) in enumerate({"train": 2, "extra": 3, "val": 1}.items()):
        draw_set(tmp_path / "data" / part, per_class, seed)
    out = train(tmp_path / "data", tmp_path / "out", f"{TINY} --train-split extra")
    assert history(out)[0]["train_images"] == 9


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_splits_are_found(tmp_path, capsys, name):
    draw_set(tmp_path / "Train", 2)
    draw_set(tmp_path / name, 1, seed=1, colours={"RED": (200, 0, 0)})
    assert labelled(splits_of(tmp_path).val) == [("RED1_0.png", "red")]
    assert f"from {tmp_path / name}" in capsys.readouterr().err


@pytest.mark.parametrize("test", ["test", "test.csv"])
def test_only_the_training_part_needs_groups(in_folder_with_images, test):
    table("id,label,patient", lambda i, name: f"{i},{name},{i // 2}")
    touch("test/red/9.jpg")
    write("test.csv", "path,label", "test/red/9.jpg,red")
    found = subjects("x.csv", f"--group-column patient --test-path {test}")
    assert len(set(found[:6])) == 3 and found[6:] == [""]


@pytest.mark.parametrize("name", ["test", "Testing"])
def test_a_test_folder_validates_only_if_it_is_asked_to(tmp_path, name):
    draw_set(tmp_path / "train", 5), draw_set(tmp_path / name, 2, seed=1)
    splits = splits_of(tmp_path)
    assert (len(splits.train), len(splits.val), len(splits.test), splits.held_out) == (12, 3, 6, True)
    asked = splits_of(tmp_path, f"--val-split {name.lower()}")
    assert (len(asked.train), len(asked.val), asked.test) == (15, 6, None)
    stopped = parts(tmp_path, version=4)
    assert (len(stopped.train), len(stopped.val), stopped.test) == (15, 6, None)


def test_test_rows_of_a_table_never_validate(in_folder_with_images):
    table("path,label,split", lambda i, name: f"images/{i}.jpg,{name},{'train' if i < 3 else 'test'}")
    assert [part and len(part) for part in parts("x.csv")] == [3, None, 3]
    assert [part and len(part) for part in parts("x.csv", "--val-split test")] == [3, 3, None]


def test_a_competitions_test_folder_is_no_part(in_folder_with_images):
    touch("set/train/a/1.jpg", "set/train/b/1.jpg", "set/test/unknown/1.jpg")
    assert parts("set").test is None
