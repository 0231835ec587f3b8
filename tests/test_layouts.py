"""The parts of a set: split folders and columns, patterns and groups."""

import os
import re
import shlex

import numpy as np
import pytest

import layouts
from errors import UserError
from helpers import (
    TINY,
    draw_set,
    history,
    options,
    splits_of,
    train,
)
from listings import EXPECTED, NAMES, ROWS, labelled, parts, shard, table, touch, write


def test_a_split_column_decides(in_folder_with_images):
    def sizes(splits, flags="", column="split"):
        table(f"id,label,{column}", lambda i, _: f"{i},{i % 2},{splits[i // 2]}")
        return [part and [name for name, _ in labelled(part)] for part in parts("x.csv", flags)]

    first, second, third = ["0.jpg", "1.jpg"], ["2.jpg", "3.jpg"], ["4.jpg", "5.jpg"]
    assert sizes(["Train", "test", "train"]) == [first + third, second, None]
    assert list(layouts.every_part(options("", "x.csv"))) == ["train", "test"]
    assert sizes(["False", "True", "False"], column="is_valid") == [first + third, second, None]
    assert sizes(["a", "b", "c"], "--train-split c --val-split a") == [third, first, None]
    assert sizes(["training", "test", "valid"]) == [first, third, second]
    assert [name for name, _ in labelled(layouts.open_for_evaluation("x.csv", options()))] == third
    table("id,label,split", lambda i, name: f"{i},{name},train" if i < 4 else f"{i},,test")
    assert labelled(parts("x.csv")[0]) == EXPECTED[:4]


def test_every_part_has_all_splits_and_classes(in_folder_with_images):
    touch("set/train/b/1.jpg", "set/train/c/1.jpg", "set/val/B/1.jpg", "set/Testing/a/1.jpg")
    found = layouts.every_part(options("", "set"))
    assert {name: part.labels.tolist() for name, part in found.items()} == {"train": [1, 2], "val": [1], "test": [0]}


def test_labels_from_file_names(in_folder_with_images):
    touch(*(f"set/train/{name}.{i}.jpg" for i, name in ROWS), "set/test1/1.jpg", "set/test/1.jpg")
    for data in ("set", "set/train"):
        with pytest.raises(UserError, match="--label-pattern"):
            parts(data)
        train, val, _ = parts(data, r"--label-pattern '^([a-z]+)\.'")
        assert train.classes == NAMES and train.counts().tolist() == [2, 2, 2] and val is None
    with pytest.raises(UserError, match=r"no label in the name of .*green\.1\.jpg"):
        parts("set/train", "--label-pattern '(blue)'")
    touch("vehicles/train/1.jpg", "vehicles/bus/1.jpg")
    assert parts("vehicles")[0].classes == ["bus", "train"]


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.jpg", "masks/{}.jpg"])
def test_the_advice_on_masks_works(in_folder_with_images, mask, capsys):
    touch(*(f"my_masks/{name}/{file}" for i, name in ROWS for file in (f"{i}.jpg", mask.format(i))))
    assert len(parts("my_masks")[0]) == 12
    advice = capsys.readouterr().err.split("add ")[1]
    assert sorted(labelled(parts("my_masks", advice)[0])) == EXPECTED
    said = capsys.readouterr().err
    assert "left out 6 images" in said and "Warning" not in said


def test_exclude_by_list(in_folder_with_images, capsys):
    touch(*(f"set/{split}/{name}/{i}.jpg" for i, name in ROWS for split in ("train", "val")))
    write("lists/a.txt", "set/train/blue/0.jpg", "", "val/red/2.jpg")
    write("lists/b.csv", "reason,path", f"copy,{os.path.abspath('set/val/red/5.jpg')}")
    write("lists/none.csv", "path,reason")
    train, val, _ = parts("set", "--exclude lists/a.txt lists/b.csv lists/none.csv set/train/green/1.jpg '*.gif'")
    assert train.counts().tolist() == [1, 1, 2] and val.counts().tolist() == [2, 2, 0]
    said = capsys.readouterr().err
    assert "left out 4 images" in said and "'*.gif' matches no image" in said
    with pytest.raises(UserError, match="does not exist"):
        parts("set", "--exclude gone.csv")


def test_groups(in_folder_with_images, capsys):
    table("id,label,Patient ID", lambda i, name: f"{i},{name},p{i // 2}")
    assert parts("x.csv")[0].groups is None
    advice = capsys.readouterr().err.splitlines()[-1].split(": ")[-1]
    assert shlex.split(advice) == ["--group-column", "Patient ID"]
    groups = parts("x.csv", advice)[0].groups
    assert (groups[::2] == groups[1::2]).all() and len(set(groups)) == 3
    touch("p9/train/a/p0_1.jpg", "p9/train/b/p1_1.jpg", "p9/val/b/p2_1.jpg")
    train, val, _ = parts("p9", r"--group-pattern '(p\d)'")
    assert [*train.groups, *val.groups] == [*groups[::2]] and train.subset(np.array([1])).groups == groups[2]
    with pytest.raises(UserError, match=r"no group in train/b/p1_1\.jpg"):
        parts("p9", "--group-pattern '(p0)'")
    with pytest.raises(UserError, match=r"line 2: .*0\.jpg has no group"):
        parts(table("id,label,case", lambda i, name: f"{i},{name},{i or ''}"), "--group-column case")


def test_an_unreadable_folder_is_named(in_folder_with_images, monkeypatch):
    def scandir(folder, real=os.scandir):
        if os.path.basename(folder) in ("lost+found", "secret"):  # root may read anything, so chmod would not do
            raise PermissionError(13, "Permission denied")
        return real(folder)

    touch("set/a/1.jpg", "set/b/1.jpg", "set/lost+found/1")
    monkeypatch.setattr(os, "scandir", scandir)
    assert parts("set")[0].classes == ["a", "b"]
    os.mkdir("set/b/secret")
    with pytest.raises(UserError, match=r"no permission to read the folder .*secret"):
        parts("set")


def test_runs_of_the_first_format_keep_their_data(in_folder_with_images):
    touch("set/Training/a/1.jpg", "set/Training/b/1.jpg", "set/Testing/a/1.jpg")
    assert parts("set", version=1)[1] is None
    labels = ["1", "1.0", "#N/A"]
    table("id,label,split", lambda i, _: f"{i},{labels[i % 3]},{'train' if i < 3 else 'test'}")
    train, val, _ = parts("x.csv", version=1)
    assert labelled(train) == [(f"{i}.jpg", labels[i % 3]) for i in range(6)] and val is None
    shard("x.tar", ["{}.cls", "{}.depth.png", "{}.jpg"])
    assert [parts("x.tar", version=v)[0].read(0) for v in (1, 2)] == [b"0 {}.depth.png", b"0 {}.jpg"]


def test_train_split_picks_the_part(tmp_path):
    for seed, (part, per_class) in enumerate({"train": 2, "extra": 3, "val": 1}.items()):
        draw_set(tmp_path / "data" / part, per_class, seed)
    out = train(tmp_path / "data", tmp_path / "out", f"{TINY} --train-split extra")
    assert history(out)[0]["train_images"] == 9


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION", "test", "Testing"])
def test_splits_are_found(tmp_path, capsys, name):
    draw_set(tmp_path / "Train", 2)
    draw_set(tmp_path / name, 1, seed=1, colours={"RED": (200, 0, 0)})
    assert labelled(splits_of(tmp_path).val) == [("RED1_0.png", "red")]
    assert f"from {tmp_path / name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "said"),
    [("{top}/images/{name}", "each holds the same folders"), ("{top}/{top}_{name}", "6 folders further down")],
)
def test_folders_below_the_classes_are_named_with_the_way_to_use_them(tmp_path, monkeypatch, capsys, place, said):
    monkeypatch.chdir(tmp_path)
    touch(*(f"set/{place.format(top=top, name=name)}/{top}.jpg" for top in "ab" for name in NAMES))
    assert parts("set")[0].classes == ["a", "b"]
    err = capsys.readouterr().err
    assert said in err
    classes = parts("set", re.search(r"--label-pattern '.*?'", err)[0])[0].classes
    assert {name.split("_")[-1] for name in classes} == set(NAMES) and not capsys.readouterr().err


def test_folders_of_unlabelled_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    touch(*(f"set/{name}/1.jpg" for name in ("a", "b", "no_label", "_unsure", "_unfamiliar")))
    assert parts("set")[0].classes == ["a", "b", "no_label"] and "--exclude 'no_label'" in capsys.readouterr().err
    assert len(parts("set", version=2)[0].classes) == 5  # a stopped run goes on with what it had


@pytest.mark.parametrize("test", ["test", "test.csv"])
def test_only_the_training_part_needs_groups(in_folder_with_images, test):
    table("id,label,patient", lambda i, name: f"{i},{name},{i // 2}")
    touch("test/red/9.jpg")
    write("test.csv", "path,label", "test/red/9.jpg,red")
    train_part, _, test_part = parts("x.csv", f"--group-column patient --test-path {test}")
    assert len(set(train_part.groups)) == 3 and len(test_part) == 1
