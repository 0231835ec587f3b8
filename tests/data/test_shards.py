"""Tar shards."""

import csv
import os
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import webdataset

from helpers import (
    TINY,
    assert_same_run,
    evaluate,
    history,
    open_source,
    options,
    run,
    train,
)
from listings import parts, shard
from plainfit.data import shards
from plainfit.errors import UserError
from plainfit.training import loaders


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
def test_a_shards_photo_is_found(in_folder_with_images, endings, key):
    source = parts(shard("x.tar", endings, key))[0]
    assert [source.read(row) for row in range(len(source))] == [f"{i} {{}}.jpg".encode() for i in range(12)]
    assert source.labels.tolist() == [0, 1] * 6


def test_an_incomplete_shard_is_an_error_and_not_remembered(in_folder_with_images):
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


def test_windows_paths_and_rising_rows_open_each_shard_once(in_folder_with_images, monkeypatch):
    os.makedirs("C:/data")
    for number in range(2):
        shard(f"C:/data/{number}.tar", ["{}.cls", "{}.jpg"])
    source = open_source(r"C:\data\{0..1}.tar", options()).subset(np.arange(1, 24, 3))
    opened, stream = Counter(), shards.stream
    monkeypatch.setattr(shards, "stream", lambda url: opened.update([url]) or stream(url))
    assert [int(source.read(row).split()[0]) for row in range(8)] == [1, 4, 7, 10] * 2
    assert list(opened.values()) == [1, 1]


@pytest.fixture(scope="module")
def packed(data, tmp_path_factory):
    """The same images as two CSV files, and as shards of very uneven length."""
    root = tmp_path_factory.mktemp("packed")
    for split, cuts in (("train", [30, 31]), ("val", [1, 13])):
        paths = sorted(data.glob(f"{split}/*/*"), key=lambda path: path.stem.split("_")[1])
        with (root / f"{split}.csv").open("w") as file:
            csv.writer(file).writerows([("path", "label"), *((path, path.parent.name) for path in paths)])
        for number, part in enumerate(np.split(np.array(paths), cuts)):
            with (
                (root / f"{split}-{number}.tar").open("wb") as file,
                webdataset.TarWriter(file, encoder=False) as shard,
            ):
                for path in part:
                    shard.write({"__key__": path.stem, "png": path.read_bytes(), "cls": path.parent.name.encode()})
    return root


@pytest.mark.parametrize(("train_part", "val_part"), [("train.csv", "val.csv"), ("train-{0..2}.tar", "val-{0..2}.tar")])
def test_every_source_learns_and_scores_alike(packed, data, trained, tmp_path, capsys, train_part, val_part):
    train(packed / train_part, tmp_path, f"{TINY} --epochs 4 --val-split {val_part} --cache false")
    assert history(tmp_path)[-1]["test_top1"] == 100
    model = [trained, "--mean", 0.9, 0.1, 0.4]  # so that it makes mistakes
    confusion = evaluate(capsys, model[0], data / "val", *model[1:])["confusion"]
    assert evaluate(capsys, model[0], packed / val_part, *model[1:])["confusion"] == confusion
    assert np.trace(confusion) < 15


def test_uneven_piped_shards_under_ddp_resume_exactly(packed, tmp_path):
    def job(out, workers):
        parts = f"--data 'pipe:cat {packed}/train-{{0..2}}.tar' --val-split {packed}/val-{{0..2}}.tar"
        return f'"train {parts} {TINY} --batch-size 4 --cache false --workers {workers} --output-dir {tmp_path / out}"'

    fault = {"FAULT": "usr1 0 3", "FAULT_MARK": str(tmp_path / "mark")}
    run("tests/jobs.py", job("broken", 2), 2, status=None, **fault)
    run("tests/jobs.py", f"{job('broken', 0)} {job('whole', 2)}", 2)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert [line["train_images"] for line in history(tmp_path / "whole")] == [45, 45]


def test_each_lane_reads_its_shards_once(packed, monkeypatch):
    cfg = options()
    source, opened, stream = open_source(f"{packed}/train-*.tar", cfg), Counter(), shards.stream
    monkeypatch.setattr(shards, "stream", lambda url: opened.update([url]) or stream(url))
    order = loaders.epoch_order(cfg, source, 1, [3, 5])
    assert sorted(order) == list(range(45))
    for lane in range(3):
        store = source.store.subset(np.arange(45))
        opened.clear()
        for row in order.reshape(-1, 5)[lane::3].flatten():
            assert shards.content_stamp(store[row]) == tuple(source.stamps[row])
        assert set(opened.values()) == {1}


def test_bad_shards_are_named(packed, data, tmp_path):
    (tmp_path / "cut.tar").write_bytes((packed / "train-0.tar").read_bytes()[:9000])
    with tarfile.open(tmp_path / "unlabelled.tar", "w") as archive:
        archive.add(data / "val/red/red1_0.png", "a.png")
    for name, message in (
        ("cut.tar", "cannot read the shard"),
        ("gone.tar", "gone.tar"),
        ("unlabelled.tar", "no label"),
    ):
        with pytest.raises(UserError, match=message):
            open_source(str(tmp_path / name), options())


def test_shards_that_began_from_the_cache_need_it(packed, tmp_path):
    train(packed / "train-*.tar", tmp_path, f"{TINY} --epochs 1")
    with pytest.raises(UserError, match="--cache true"):
        train(packed / "train-*.tar", tmp_path, f"{TINY} --cache false")


def test_the_held_out_samples_of_shards_can_be_evaluated(data, tmp_path, capsys):
    with webdataset.TarWriter(str(tmp_path / "all.tar")) as writer:
        for path in sorted(data.glob("train/*/*"), key=lambda path: path.name[-5]):
            writer.write({"__key__": path.stem, "png": path.read_bytes(), "cls": path.parent.name})
    out = train(tmp_path / "all.tar", tmp_path / "out")
    scores = evaluate(capsys, out / "checkpoint.pth", out / "val_split.csv")
    assert (scores["count"], scores["loss"]) == (9, pytest.approx(history(out)[-1]["test_loss"]))
    (tmp_path / "x.csv").write_text(f"path,label\npipe:touch {tmp_path}/ran.tar/0,red\n")
    with pytest.raises(UserError, match="not a file on this machine"):
        evaluate(capsys, out, tmp_path / "x.csv")
    assert not (tmp_path / "ran.tar").exists()
