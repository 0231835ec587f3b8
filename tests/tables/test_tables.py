"""The tables that the scripts write read back exactly."""

import os
from pathlib import Path

from helpers import (
    ONE_EPOCH,
    draw_set,
    evaluate,
    history,
    options,
    train,
)
from listings import labelled, to_evaluate, touch, write
from plainfit.tables import label_tables
from plainfit.tables.table_cells import csv_bytes, listing_bytes, safe_text


def test_a_run_reads_back_its_own_split_whatever_the_names(tmp_path, capsys):
    names = [os.fsdecode(b"caf\xe9"), "space ", "back\\slash", "new\nline", "Case", "case"]
    data = draw_set(tmp_path / "data", 3, colours={name: (40 * i, 0, 0) for i, name in enumerate(names)})
    out = train(data, tmp_path / "out", ONE_EPOCH)
    scores = evaluate(capsys, out, out / "val_split.csv")
    assert (scores["count"], scores["loss"]) == (6, history(out)[0]["test_loss"])


def test_safe_cells_read_back_as_they_were(tmp_path):
    labels = ["=1+1", "@x", "-1", "'=quoted", "'tis", "+a"]
    (tmp_path / "x.csv").write_bytes(csv_bytes([("id", "label"), *(("a", safe_text(name)) for name in labels)]))
    (tmp_path / "a").write_text("an image")
    assert [
        row.label
        for row in label_tables.rows_of(
            label_tables.open_table(str(tmp_path / "x.csv"), options()), options(), None
        ).rows
    ] == labels


def test_a_listing_reads_back_exactly(in_folder_with_images):
    names = [os.fsdecode(b"caf\xe9"), "a ", "a", "b\\c", "d\ne", "Cat", "cat", "NA", "1", "1.0", "=x", "50%25", "\r"]
    rows = [(os.path.abspath(f"set/{name}/{name}.jpg"), name) for name in names]
    touch(*(path for path, _ in rows))
    Path("x.csv").write_bytes(listing_bytes(rows))
    source = to_evaluate("x.csv", options())
    assert list(zip(source.names, (source.classes[label] for label in source.labels), strict=True)) == rows
    assert listing_bytes([("/a,b.jpg", "=sea lion")]) == b'path,label\r\n"/a,b.jpg",\'=sea lion\r\n'
    write("config.yaml")
    Path("val_split.csv").write_bytes(listing_bytes([("images/0.jpg", "b c"), ("images/1.jpg", "")]))
    cfg = options("--multi-label true --path-column photo --label-column Genre")
    assert labelled(to_evaluate("val_split.csv", cfg)) == [("0.jpg", ("b c",)), ("1.jpg", ())]
