"""From a table's text to its cells."""

import os
from pathlib import Path

import pytest

from helpers import (
    open_source,
    options,
)
from listings import labelled, parts, touch, write
from plainfit.errors import UserError, read_text
from plainfit.imaging import folders
from plainfit.tables import label_tables


def test_paths_with_spaces_in_a_table_split_by_spaces(in_folder_with_images):
    touch("my photos/a b.jpg", "my photos/c.jpg")
    write("x.txt", "my photos/a b.jpg 0", "my photos/c.jpg 1")
    assert labelled(parts("x.txt")[0]) == [("a b.jpg", "0"), ("c.jpg", "1")]
    write("lists/paths.txt", "my photos/a b.jpg", "", "my photos/c.jpg")
    write("paths.csv", "id,size", "a b,1", "c,2")
    for file in ("x.txt", "lists/paths.txt", "paths.csv"):
        assert folders.is_table(file)
        assert label_tables.listed_paths(file, options()) == ["my photos/a b.jpg", "my photos/c.jpg"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(in_folder_with_images, encoding):
    Path("x.csv").write_text("café", encoding=encoding)
    with pytest.raises(UserError, match=f"x.csv.*(?i:{encoding[:6]})"):
        read_text("x.csv")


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
