"""Labels as people really have them: table forms, split folders, patterns, groups and shards."""

import io
import json
import os
import shlex
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import layouts
import shards
import sources
import tables
from errors import UserError, read_text
from helpers import options

NAMES = ["blue", "green", "red"]
ROWS = [(i, NAMES[i % 3]) for i in range(6)]
EXPECTED = [(f"{i}.jpg", name) for i, name in ROWS]
SEVERAL = [("a", "b c"), (), ("a",), ("b c",), ("a", "b c", "d"), ("d",)]


@pytest.fixture(autouse=True)
def in_folder_with_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(f"images/{i}.jpg" for i, _ in ROWS))


def touch(*paths):
    for path in paths:
        write(path, os.fsencode(path).hex())


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def table(header, row, name="x.csv"):
    return write(name, *([header] if header else []), *(row(i, label) for i, label in ROWS))


def parts(data, flags="", version=2):
    return layouts.open_parts(options(flags, data), version)


def labelled(source):
    classes = np.array(source.classes, object)
    labels = [tuple(classes[row]) if source.multi_label else classes[row] for row in source.labels]
    return [(os.path.basename(name), label) for name, label in zip(source.names, labels, strict=True)]


def one_hot(label, separator=",", form="{:d}"):
    return separator.join(form.format(label == name) for name in NAMES)


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("", lambda i, name: f"images/{i}.jpg,{name}", ""),
        ("My photos;;\n", lambda i, name: f'{name};"images\\{i}.JPG"', ""),
        ("Photos of 2020", lambda i, name: f"  images/{i}.jpg   {name}   mono", ""),
        ("", lambda i, name: f"{name} images/{i}.jpg", ""),
        ("", lambda i, name: f"{i}.jpg\t{name}\t0\t3", ""),
        ("", lambda i, name: f"{i},7,{name}", "--path-column 1 --label-column 3"),
        ("size file label", lambda i, name: f"7 {i}.jpg {name}", ""),
        (",photo,kind", lambda i, name: f"{i},{i}.jpg,{name}", ""),
        ("id,label", lambda i, name: f"{i}.0,{name}", ""),
        ("filename, blue, green, red", lambda i, name: f"{i}.jpg, {one_hot(name, ', ')}", ""),
        ("id;age;blue;green;red", lambda i, name: f"{i};{40 + i};{one_hot(name, ';', '{:.2e}')}", ""),
        (
            "id,blue,green,red,blurry",
            lambda i, name: f"{i},{one_hot(name, form='{}')},1",
            "--label-column blue,green,red",
        ),
        ("path,note,label", lambda i, name: f'{i}.jpg,"two\nlines, or so",{name}', ""),
    ],
)
def test_table_forms_give_the_same(header, row, flags, capsys):
    assert labelled(parts(table(header, row), flags)[0]) == EXPECTED
    assert f"in {os.path.abspath('images')}; labels from" in capsys.readouterr().err


def test_paths_with_spaces_in_a_table_split_by_spaces():
    touch("my photos/a b.jpg", "my photos/c.jpg")
    write("x.txt", "my photos/a b.jpg 0", "my photos/c.jpg 1")
    assert labelled(parts("x.txt")[0]) == [("a b.jpg", "0"), ("c.jpg", "1")]
    write("lists/paths.txt", "my photos/a b.jpg", "", "my photos/c.jpg")
    write("paths.csv", "id,size", "a b,1", "c,2")
    for file in ("x.txt", "lists/paths.txt", "paths.csv"):
        assert sources.is_table(file)
        assert sources.listed_paths(file, options()) == ["my photos/a b.jpg", "my photos/c.jpg"]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,label,note", lambda i, name: f"{i}.jpg,{name},{chr(34) * (i == 2)}x", "line 4: a quote"),
        ("id,label,note", lambda i, name: f"{i},{name},{chr(34) * (i in (1, 4))}x", "line 3: a quote"),
        ("id,label", lambda i, name: f"{i},{'#N/A' if i == 3 else name}", "line 5.*missing value"),
        ("id,age,kind", lambda i, name: f"{i},{i},{name}", "age, kind with --label-column"),
        ("id,blue,green,red", lambda i, name: f"{i},1,1,0", "line 2.*--multi-label"),
        ("id,blue,green,red", lambda i, name: f"{i},{one_hot(name) if i else '2,0,0'}", "line 2.*0 or 1"),
        ("id,label,split", lambda i, name: f"{i},{name},{'train' if i else 'trian'}", "line 2.*trian"),
        ("", lambda i, name: f"{i}.jpg,{name}{',more' * (i == 1)}", "line 2 has more cells"),
    ],
)
def test_doubtful_tables_are_refused_by_cause(header, row, message):
    with pytest.raises(UserError, match=message):
        parts(table(header, row))


@pytest.mark.parametrize(
    ("labels", "classes", "warning"),
    [
        (["rust", "scab", "rust scab"], 3, "--multi-label"),
        (["0.25", "0.5", "1"], 3, "amounts"),
        (["1", "1.0", "0"], 2, None),
        (["sea lion", "lion", "None"], 3, None),
    ],
)
def test_doubtful_labels_get_a_warning(labels, classes, warning, capsys):
    assert len(parts(table("id,label", lambda i, _: f"{i},{labels[i % 3]}"))[0].classes) == classes
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(encoding):
    Path("x.csv").write_text("café", encoding=encoding)
    with pytest.raises(UserError, match=f"x.csv.*(?i:{encoding[:6]})"):
        read_text("x.csv")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", lambda i, name: f"{i}.jpg,{name}"),
        ("metadata.jsonl", "", lambda i, name: json.dumps({"file_name": f"b{i % 2}/{i}.jpg", "label": name})),
        ("_classes.csv", "filename,blue,green,red", lambda i, name: f"{i}.jpg,{one_hot(name)}"),
        ("annotations.txt", "", lambda i, name: f"{i}.jpg\t{name}\t0"),
    ],
)
def test_a_splits_folder_holds_its_table(name, header, row, capsys):
    for split in ("train", "valid"):
        touch(*(f"set/{split}/{f'b{i % 2}/' * name.endswith('l')}{i}.jpg" for i in range(7)), "set/extra/a/1.jpg")
        table(header, row, f"set/{split}/{name}")
        write(f"set/{split}/README.txt", "Photos of things", "Enjoy")
    train, val, _ = parts("set")
    assert labelled(train) == labelled(val) == EXPECTED and "valid" in val.names[0]
    said = capsys.readouterr().err
    assert "extra/" in said and "6.jpg" in said
    assert list(layouts.open_for_evaluation("set", options()).names) == [os.path.relpath(name) for name in val.names]


def test_a_split_column_decides():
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


def test_every_part_has_all_splits_and_classes():
    touch("set/train/b/1.jpg", "set/train/c/1.jpg", "set/val/B/1.jpg", "set/Testing/a/1.jpg")
    found = layouts.every_part(options("", "set"))
    assert {name: part.labels.tolist() for name, part in found.items()} == {"train": [1, 2], "val": [1], "test": [0]}


def test_labels_from_file_names():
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


def test_ids_that_fit_masks_too_are_refused():
    touch(*(f"train_masks/{i}.png" for i, _ in ROWS))
    table("id,label", lambda i, name: f"{i},{name}", "train.csv")
    with pytest.raises(UserError, match="fits 2 files"):
        parts("train.csv")
    for flags in ("--image-dir images", "--exclude train_masks"):
        assert labelled(parts("train.csv", flags)[0]) == EXPECTED


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.jpg", "masks/{}.jpg"])
def test_the_advice_on_masks_works(mask, capsys):
    touch(*(f"my_masks/{name}/{file}" for i, name in ROWS for file in (f"{i}.jpg", mask.format(i))))
    assert len(parts("my_masks")[0]) == 12
    advice = capsys.readouterr().err.split("add ")[1]
    assert sorted(labelled(parts("my_masks", advice)[0])) == EXPECTED
    said = capsys.readouterr().err
    assert "left out 6 images" in said and "Warning" not in said


def test_exclude_by_list(capsys):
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


def test_groups(capsys):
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


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *(("id,labels", lambda labels, mark=mark: f'"{mark.join(labels)}"') for mark in ("|", "; ", ",")),
        ("id,Genre", lambda labels: f'"{list(labels)}"'),
        ("id,tags", lambda labels: str(np.array(labels))),
        ("id,Genre,a,b c,d", lambda labels: "x y," + ",".join(str(int(n in labels)) for n in ("a", "b c", "d"))),
    ],
)
def test_several_labels(header, cells):
    source = parts(table(header, lambda i, _: f"{i},{cells(SEVERAL[i])}"), "--multi-label true")[0]
    assert [labels for _, labels in labelled(source)] == SEVERAL and source.counts().tolist() == [3, 3, 2]


def test_several_labels_in_other_shapes(monkeypatch):
    write("long.csv", "id,label", "0,a", "1,b", "0,b")
    write("bare.txt", "0.jpg a b", "1.jpg b")
    write("numbers.txt", "0.jpg 0 1", "1.jpg 1")
    assert parts("numbers.txt", "--multi-label true")[0].labels.tolist() == [[1, 1], [0, 1]]
    write("x.jsonl", '{"id": 0, "labels": ["a", "b"]}', '{"labels": ["b"], "id": 1}')
    for file in ("long.csv", "bare.txt", "x.jsonl"):
        source = parts(file, "--multi-label true")[0]
        assert labelled(source) == [("0.jpg", ("a", "b")), ("1.jpg", ("b",))]
    assert sources.with_classes(source, ["c", "a"], drop_others=True).labels.tolist() == [[0, 1], [0, 0]]
    touch("set/a/x.jpg", "set/b/x.jpg")
    assert parts("set", "--multi-label true")[0].labels.tolist() == [[1, 0], [0, 1]]
    monkeypatch.setattr(sources, "MAX_LABEL_CELLS", 3)
    with pytest.raises(UserError, match="over the limit"):
        parts("long.csv", "--multi-label true")


def test_a_listing_reads_back_exactly():
    names = [os.fsdecode(b"caf\xe9"), "a ", "a", "b\\c", "d\ne", "Cat", "cat", "NA", "1", "1.0", "=x", "50%25", "\r"]
    rows = [(os.path.abspath(f"set/{name}/{name}.jpg"), name) for name in names]
    touch(*(path for path, _ in rows))
    Path("x.csv").write_bytes(tables.listing_bytes(rows))
    source = layouts.open_for_evaluation("x.csv", options())
    assert list(zip(source.names, (source.classes[label] for label in source.labels), strict=True)) == rows
    assert tables.listing_bytes([("/a,b.jpg", "=sea lion")]) == b'path,label\r\n"/a,b.jpg",\'=sea lion\r\n'
    write("config.yaml")
    Path("val_split.csv").write_bytes(tables.listing_bytes([("images/0.jpg", "b c"), ("images/1.jpg", "")]))
    cfg = options("--multi-label true --path-column photo --label-column Genre")
    assert labelled(layouts.open_for_evaluation("val_split.csv", cfg)) == [("0.jpg", ("b c",)), ("1.jpg", ())]


def test_an_unreadable_folder_is_named(monkeypatch):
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


def shard(name, endings, key="{}", label="{}"):
    with tarfile.open(name, "w", format=tarfile.USTAR_FORMAT) as archive:
        for i in range(12):
            for ending in endings:
                content = (label.format(i % 2) if ending == "{}.cls" else f"{i} {ending}").encode()
                member = tarfile.TarInfo(ending.format(key.format(i)))
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return name


@pytest.mark.parametrize(
    ("endings", "key"),
    [
        (["{}.cls", "{}.depth.png", "{}.jpg", "{}.json"], "{}"),
        (["{}.png", "{}.jpg", "{}.cls"], "./{}"),
        (["._{}.cls", "{}.cls", "._{}.jpg", "{}.jpg"], "{}"),
        (["{}.cls", "{}.jpg"], "{}.rf.ab12"),
        (["{}.jpg", "{}.cls"], "d/cat.{}"),
    ],
)
def test_a_shards_photo_is_found(endings, key):
    source = parts(shard("x.tar", endings, key))[0]
    assert [source.read(row) for row in range(len(source))] == [f"{i} {{}}.jpg".encode() for i in range(12)]
    assert source.labels.tolist() == [0, 1] * 6


def test_an_incomplete_shard_is_an_error_and_not_remembered():
    whole = Path(shard("x.tar", ["{}.cls", "{}.jpg"])).read_bytes()
    for content in (whole[:8192], whole[:8300], whole[:8192].ljust(len(whole), b"\0"), b""):
        Path("y.tar").write_bytes(content)
        with pytest.raises(UserError, match="incomplete"):
            parts("pipe:cat y.tar")
    Path("y.tar").write_bytes(whole)
    assert len(parts("pipe:cat y.tar")[0]) == 12
    with pytest.raises(UserError, match="status 3"):
        parts("pipe:cat y.tar; exit 3")
    with pytest.raises(UserError, match=r"z\.tar/0 has no label"):
        parts(shard("z.tar", ["{}.cls", "{}.jpg"], label=" "))


def test_windows_paths_and_rising_rows_open_each_shard_once(monkeypatch):
    os.makedirs("C:/data")
    for number in range(2):
        shard(f"C:/data/{number}.tar", ["{}.cls", "{}.jpg"])
    source = sources.open_source(r"C:\data\{0..1}.tar", options()).subset(np.arange(1, 24, 3))
    opened, stream = Counter(), shards.stream
    monkeypatch.setattr(shards, "stream", lambda url: opened.update([url]) or stream(url))
    assert [int(source.read(row).split()[0]) for row in range(8)] == [1, 4, 7, 10] * 2
    assert list(opened.values()) == [1, 1]


def test_runs_of_the_first_format_keep_their_data():
    touch("set/Training/a/1.jpg", "set/Training/b/1.jpg", "set/Testing/a/1.jpg")
    assert parts("set", version=1)[1] is None
    labels = ["1", "1.0", "#N/A"]
    table("id,label,split", lambda i, _: f"{i},{labels[i % 3]},{'train' if i < 3 else 'test'}")
    train, val, _ = parts("x.csv", version=1)
    assert labelled(train) == [(f"{i}.jpg", labels[i % 3]) for i in range(6)] and val is None
    shard("x.tar", ["{}.cls", "{}.depth.png", "{}.jpg"])
    assert [parts("x.tar", version=v)[0].read(0) for v in (1, 2)] == [b"0 {}.depth.png", b"0 {}.jpg"]
