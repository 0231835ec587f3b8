"""Tables of labels as people save them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import layouts
import sources
from errors import UserError, read_text
from extras import label_tables
from helpers import (
    draw_set,
    options,
)
from listings import EXPECTED, NAMES, ROWS, labelled, parts, table, touch, write
from sources import open_source

SEVERAL = [("a", "b c"), (), ("a",), ("b c",), ("a", "b c", "d"), ("d",)]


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
def test_table_forms_give_the_same(in_folder_with_images, header, row, flags, capsys):
    assert labelled(parts(table(header, row), flags)[0]) == EXPECTED
    assert f"in {os.path.abspath('images')}; labels from" in capsys.readouterr().err


def test_paths_with_spaces_in_a_table_split_by_spaces(in_folder_with_images):
    touch("my photos/a b.jpg", "my photos/c.jpg")
    write("x.txt", "my photos/a b.jpg 0", "my photos/c.jpg 1")
    assert labelled(parts("x.txt")[0]) == [("a b.jpg", "0"), ("c.jpg", "1")]
    write("lists/paths.txt", "my photos/a b.jpg", "", "my photos/c.jpg")
    write("paths.csv", "id,size", "a b,1", "c,2")
    for file in ("x.txt", "lists/paths.txt", "paths.csv"):
        assert sources.is_table(file)
        assert label_tables.listed_paths(file, options()) == ["my photos/a b.jpg", "my photos/c.jpg"]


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
def test_doubtful_tables_are_refused_by_cause(in_folder_with_images, header, row, message):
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
def test_doubtful_labels_get_a_warning(in_folder_with_images, labels, classes, warning, capsys):
    assert len(parts(table("id,label", lambda i, _: f"{i},{labels[i % 3]}"))[0].classes) == classes
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(in_folder_with_images, encoding):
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
def test_a_splits_folder_holds_its_table(in_folder_with_images, name, header, row, capsys):
    for split in ("train", "valid"):
        touch(*(f"set/{split}/{f'b{i % 2}/' * name.endswith('l')}{i}.jpg" for i in range(7)), "set/extra/a/1.jpg")
        table(header, row, f"set/{split}/{name}")
        write(f"set/{split}/README.txt", "Photos of things", "Enjoy")
    train, val, _ = parts("set")
    assert labelled(train) == labelled(val) == EXPECTED and "valid" in val.names[0]
    said = capsys.readouterr().err
    assert "extra/" in said and "6.jpg" in said
    assert list(layouts.open_for_evaluation("set", options()).names) == [os.path.relpath(name) for name in val.names]


def test_ids_that_fit_masks_too_are_refused(in_folder_with_images):
    touch(*(f"train_masks/{i}.png" for i, _ in ROWS))
    table("id,label", lambda i, name: f"{i},{name}", "train.csv")
    with pytest.raises(UserError, match="fits 2 files"):
        parts("train.csv")
    for flags in ("--image-dir images", "--exclude train_masks"):
        assert labelled(parts("train.csv", flags)[0]) == EXPECTED


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *(("id,labels", lambda labels, mark=mark: f'"{mark.join(labels)}"') for mark in ("|", "; ", ",")),
        ("id,Genre", lambda labels: f'"{list(labels)}"'),
        ("id,tags", lambda labels: str(np.array(labels))),
        ("id,Genre,a,b c,d", lambda labels: "x y," + ",".join(str(int(n in labels)) for n in ("a", "b c", "d"))),
    ],
)
def test_several_labels(in_folder_with_images, header, cells):
    source = parts(table(header, lambda i, _: f"{i},{cells(SEVERAL[i])}"), "--multi-label true")[0]
    assert [labels for _, labels in labelled(source)] == SEVERAL and source.counts().tolist() == [3, 3, 2]


def test_several_labels_in_other_shapes(in_folder_with_images, monkeypatch):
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


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("path,label\ntrain/red/red0_0.png,red\ntrain/blue/blue0_0.png,blue\n", ""),
        ("\ufeffMy photos\r\n\r\nLabel;File Name\r\nred;train\\red\\red0_0.png\r\n;\r\n blue ; blue0_0.png\r\n", ""),
        ('sep=\t\nid\tsize\tbreed\n"red0_0"\t3\tred\nblue0_0\t4\tblue', ""),
        ("photo,kind\nred/red0_0,red\nblue/blue0_0,blue", "--path-column photo --label-column Kind"),
    ],
)
def test_csv_files_as_people_save_them(data, tmp_path, text, flags):
    (tmp_path / "train").symlink_to(data / "train")
    (tmp_path / "x.csv").write_bytes(text.encode())
    source = open_source(str(tmp_path / "x.csv"), options(flags))
    assert labelled(source) == [("red0_0.png", "red"), ("blue0_0.png", "blue")] and all(
        map(os.path.isfile, source.names)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("red0_0,red", "--path-column"),
        ("id,label\nred0_0,red\nred0_1,", "line 3"),
        ("id,label\nred0_0,red, dark", "more cells"),
        ('id,label\nred0_0,"red\nred0_1,red\n', "one image and one label"),
        ("id,label\nred0_0,red\nred0_1,Red", "letter case"),
        ("id,label\nnope,red", "not there"),
        ("id,label\n\n", "no rows"),
    ],
)
def test_ambiguous_csv_files_name_the_cause(data, tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_source(str(tmp_path / "x.csv"), options(f"--image-dir {data}"))


@pytest.mark.parametrize("prefix", ["", "val/red/"])
def test_a_missing_csv_image_gets_no_stand_in(tmp_path, prefix):
    for split in ("train/val", "val"):
        draw_set(tmp_path / split, 3)
    (tmp_path / "val/red/red0_0.png").unlink()
    (tmp_path / "val.csv").write_text("id,label\n" + "".join(f"{prefix}red0_{i}.png,red\n" for i in range(3)))
    names = open_source(str(tmp_path / "val.csv"), options()).names
    assert [os.path.isfile(name) for name in names] == [False, True, True]


@pytest.mark.parametrize(
    ("header", "row", "last_line"),
    [
        ("```csv\nid,label", lambda i, name: f"{i},{name}", "```"),
        ("id,label,mask", lambda i, name: f"{i},{name},{'1 ' * 70_000}", ""),
        ("image,label", lambda i, name: f"/data/upload/3/d1c528b{i}-{i}.jpg,{name}", ""),
        ("image,label", lambda i, name: f"/data/local-files/?d=images%2F{i}.jpg,{name}", ""),
        ("id,label", lambda i, name: f"00{i},{name}", ""),
    ],
    ids=["fence", "huge cell", "upload", "local file", "zeros"],
)
def test_exports_of_other_tools(in_folder_with_images, header, row, last_line):
    write("x.csv", header, *(row(i, name) for i, name in ROWS), last_line)
    assert labelled(parts("x.csv")[0]) == EXPECTED


def test_ids_that_lost_their_zeros(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(f"images/{i:02}.bmp" for i in range(30)))
    write("x.csv", "id,label", *(f"{i},{NAMES[i % 3]}" for i in range(30)))
    assert [name for name, _ in labelled(parts("x.csv")[0])] == [f"{i:02}.bmp" for i in range(30)]
    assert labelled(parts("x.csv", version=2)[0])[0][0] == "0"  # a stopped run goes on with what it had


def test_uncertain_findings_are_absent_and_named(in_folder_with_images, capsys):
    table("path,a,b,c", lambda i, _: f"images/{i}.jpg,{i % 2}.0,1.0,{['-1.0', '1.0', '-1.0'][i % 3]}")
    assert labelled(parts("x.csv", "--multi-label")[0])[:2] == [("0.jpg", ("b",)), ("1.jpg", ("a", "b", "c"))]
    assert "-1.0 in column 'c' is taken for absent, in 4 rows" in capsys.readouterr().err


def test_label_studios_choices(in_folder_with_images, capsys):
    cells = ["leaf rust", "scab", '"{""choices"": [""leaf rust"", ""scab""]}"']
    table("image,label", lambda i, _: f"images/{i}.jpg,{cells[i % 3]}")
    source = parts("x.csv", "--multi-label")[0]
    assert source.classes == ["leaf rust", "scab"] and source.counts().tolist() == [4, 4]
    assert len(parts("x.csv")[0].classes) == 3 and "add --multi-label" in capsys.readouterr().err


def test_empty_image_cells_are_named(in_folder_with_images):
    table("number,image,label", lambda i, name: f"{i},{f'images/{i}.jpg' * (i % 3 > 0)},{name}")
    with pytest.raises(UserError, match="column 'image' is empty in lines 2, 5"):
        parts("x.csv")
