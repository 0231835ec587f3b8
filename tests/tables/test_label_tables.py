"""Tables of labels as people save them."""

import json
import os

import numpy as np
import pytest

from helpers import (
    options,
)
from listings import EXPECTED, NAMES, ROWS, labelled, parts, table, to_evaluate, touch, write
from plainfit.errors import UserError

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
    assert list(to_evaluate("set", options()).names) == [os.path.relpath(name) for name in val.names]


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


def test_empty_image_cells_are_named(in_folder_with_images):
    table("number,image,label", lambda i, name: f"{i},{f'images/{i}.jpg' * (i % 3 > 0)},{name}")
    with pytest.raises(UserError, match="column 'image' is empty in lines 2, 5"):
        parts("x.csv")
