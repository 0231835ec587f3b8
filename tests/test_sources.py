"""Sets as people have them: folders, CSV files, shards and torchvision's."""

import csv
import gzip
import os
import shutil
import tarfile
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import webdataset

import cache
import evaluate as evaluate_script
import loaders
import shards
import tables
from errors import UserError
from helpers import COLOURS, TINY, assert_same_run, draw_set, evaluate, history, options, run, saved, train
from preprocess import Preprocess
from sources import open_source
from splits import open_splits

FASHION = Path("/usr/share/datasets/fashion-mnist")
VIEW = partial(Preprocess([8, 8], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic").training_view, scale=2)


def splits_of(data, flags=""):
    return open_splits(options(flags, data))


def labelled(source):
    return [(Path(name).name, source.classes[label]) for name, label in zip(source.names, source.labels, strict=True)]


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION", "test", "Testing"])
def test_splits_are_found(tmp_path, capsys, name):
    draw_set(tmp_path / "Train", 2)
    draw_set(tmp_path / name, 1, seed=1, colours={"RED": (200, 0, 0)})
    assert labelled(splits_of(tmp_path).val) == [("RED1_0.png", "red")]
    assert f"from {tmp_path / name}" in capsys.readouterr().err


def test_class_folders_alone_get_a_recorded_stratified_split(tmp_path, capsys):
    data = draw_set(tmp_path / "data", 10)
    draw_set(data, 1, colours={"single": (0, 0, 0)})
    (data / "empty").mkdir()
    for i in range(4):
        shutil.copy(data / "red/red0_0.png", data / f"red/copy{i}.png")
    splits = splits_of(data)
    assert splits.train.classes == ["blue", "green", "red", "single"] and splits.val.counts().tolist() == [2, 2, 3, 0]
    assert not {*splits.val.names} & {*splits.train.names} and not any("copy" in name for name in splits.val.names)
    assert labelled(splits.val) == labelled(splits_of(data).val) != labelled(splits_of(data, "--seed 1").val)
    out = train(data, tmp_path / "out", f"{TINY} --batch-size 64")
    assert evaluate(capsys, out / "checkpoint.pth", out / "val_split.csv")["loss"] == history(out)[-1]["test_loss"]
    evaluate_script.main(evaluate_script.parse_args([str(out), str(data)]))
    assert "was trained on these images" in capsys.readouterr().err


def test_clutter_links_and_names(tmp_path, capsys):
    decomposed = unicodedata.normalize("NFD", "café")
    data = draw_set(tmp_path / "train", 1, colours=dict.fromkeys(["10", "2", "a, b", decomposed, "猫"], (9, 9, 9)))
    draw_set(tmp_path / "val", 1, seed=1, colours={"café": (9, 9, 9)})
    draw_set(data, 1, seed=2, colours=dict.fromkeys([".ipynb_checkpoints", "__MACOSX", "2/.hidden"], (9, 9, 9)))
    for name in ("._20_0.png", "Thumbs.db", "notes.txt", "more.txt"):
        (data / "2" / name).write_text("x")
    os.mkfifo(data / "2/pipe.png")
    (data / "2/20_0.png").rename(data / "2/no_extension")
    for name, target in (
        ("loop", "."),
        ("up", "../.."),
        ("self", "self"),
        ("out", draw_set(tmp_path / "far", 1, seed=3)),
    ):
        (data / "10" / name).symlink_to(target)
    splits = splits_of(tmp_path)
    assert dict(zip(splits.train.classes, splits.train.counts(), strict=True)) == {
        "2": 1,
        "10": 4,
        "a, b": 1,
        "café": 1,
        "猫": 1,
    }
    assert splits.train.classes[:2] == ["2", "10"] and splits.val.labels.tolist() == [3]
    assert "Passed over 4 files that are not images: 2 .txt" in capsys.readouterr().err


def test_sets_that_cannot_train_are_refused(data, tmp_path):
    one_class = draw_set(tmp_path / "one", 3, colours={"red": (200, 0, 0)})
    for where in (data / "train/red", tmp_path / "missing", one_class, draw_set(tmp_path / "singles", 1)):
        with pytest.raises(UserError, match="Expected one folder of images for each class"):
            splits_of(where)
    for flags in ("--val-split train", f"--test-path {data / 'train'}"):
        with pytest.raises(UserError, match="must be separate"):
            splits_of(data, flags)
    with pytest.raises(UserError, match="classes that the model does not: pink"):
        splits_of(data, f"--val-split {draw_set(tmp_path / 'pink', 1, colours={'pink': (9, 9, 9)})}")
    for path in shutil.copytree(data, tmp_path / "broken").glob("train/*/*"):
        path.write_text(path.name)
    with pytest.raises(UserError, match="no training image"):
        train(tmp_path / "broken", tmp_path / "out")


def test_duplicates_and_bad_files_are_reported(data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(copy / "train/red/red0_0.png", copy / "val/red/leak.png")
    shutil.copy(copy / "train/red/red0_1.png", copy / "train/blue/twice.png")
    (copy / "train/red/empty.jpg").touch()
    (copy / "val/red/cut.png").write_bytes((copy / "val/red/red1_0.png").read_bytes()[:200])
    out = train(copy, tmp_path / "out", f"{TINY} --batch-size 23")  # 47 files: a last batch of one
    for text in (capsys.readouterr().err, (out / "report.html").read_text()):
        assert all(name in text for name in ("leak.png", "twice.png", "empty.jpg", "cut.png"))
    assert history(out)[0]["train_images"] == 46
    assert_same_run(out, train(copy, tmp_path / "uncached", f"{TINY} --batch-size 23 --cache false"))


def test_class_map_orders_and_picks(data, tmp_path):
    (tmp_path / "map.txt").write_bytes("\ufeffred\r\n\r\nblue \r\n".encode())
    splits = splits_of(data, f"--class-map {tmp_path / 'map.txt'}")
    assert splits.train.classes == ["red", "blue"] and len(splits.val) == 10
    assert all(name.startswith(label) for name, label in labelled(splits.train))
    (tmp_path / "map.txt").write_text("red\nbleu")
    with pytest.raises(UserError, match="lacks: bleu"):
        splits_of(data, f"--class-map {tmp_path / 'map.txt'}")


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


def test_safe_cells_read_back_as_they_were(tmp_path):
    labels = ["=1+1", "@x", "-1", "'=quoted", "'tis", "+a"]
    (tmp_path / "x.csv").write_bytes(
        tables.csv_bytes([("id", "label"), *(("a", tables.safe_text(name)) for name in labels)])
    )
    assert [label for _, label in tables.labelled_rows(str(tmp_path / "x.csv"), options())] == labels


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


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(tmp_path, capsys):
    root = f"--data-root {tmp_path}"
    with pytest.raises(UserError, match="--data-download"):
        splits_of("torch/fashion_mnist", root)
    (tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for file in FASHION.glob("*.gz"):
        (tmp_path / "FashionMNIST/raw" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    (tmp_path / "map.txt").write_text("Trouser\nBag")
    flags = f"{root} --class-map {tmp_path / 'map.txt'}"
    out = train(
        "torch/fashion_mnist",
        tmp_path / "out",
        f"{TINY} {flags} --data-download --in-chans 1 --epochs 1 --batch-size 128",
    )
    scores = evaluate(capsys, out, "torch/fashion_mnist", *flags.split())
    assert scores["count"] == 2000 and scores["top1"] == history(out)[0]["test_top1"] > 95
    assert saved(out)["classes"] == ["Trouser", "Bag"]


def test_the_cache(tmp_path, monkeypatch, capsys):
    data, folder = draw_set(tmp_path / "data", 2), tmp_path / "cache"
    cfg = options(f"--cache-dir {folder}", data)

    def pixels(cfg=cfg):
        return cache.cached(open_source(str(data), cfg), VIEW, cfg)

    first = pixels()
    for row in range(6):
        assert (first[row] == VIEW(first.source.read(row))).all() and min(first[row].shape[:2]) == 16
    assert any(first[row].shape[0] != first[row].shape[1] for row in range(6))
    first.file.rename(f"{first.file}.part")  # as a kill would leave it
    assert pixels().file == first.file and not list(folder.glob("*.part"))
    shutil.copy(data / "red/red0_0.png", data / "blue/blue0_0.png")
    assert pixels().file != first.file and pixels()[0].mean((0, 1)) == pytest.approx(COLOURS["red"], abs=9)

    (folder / "notes.txt").touch()
    cache.main(["--clear", "--cache-dir", str(folder)])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    monkeypatch.setattr(cache, "FREE_DISK_SHARE", 0)
    assert pixels().file is None and "no cache" in capsys.readouterr().err
    assert pixels(options(f"--cache-dir {folder} --cache true")).file
    with pytest.raises(UserError, match="inside the data folder"):
        pixels(options(f"--cache-dir {data / 'c'}", data))


def test_a_cache_larger_than_the_memory_opens(data, tmp_path):
    source = open_source(str(data / "val"), options())
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(2**39)
        file.write(np.array([[0, 2, 2, 3]] * len(source), np.int64).tobytes())
    assert cache.Pixels(source, VIEW, tmp_path / "sparse")[0].shape == (2, 2, 3)


@pytest.mark.parametrize("prefix", ["", "val/red/"])
def test_a_missing_csv_image_gets_no_stand_in(tmp_path, prefix):
    for split in ("train/val", "val"):
        draw_set(tmp_path / split, 3)
    (tmp_path / "val/red/red0_0.png").unlink()
    (tmp_path / "val.csv").write_text("id,label\n" + "".join(f"{prefix}red0_{i}.png,red\n" for i in range(3)))
    names = open_source(str(tmp_path / "val.csv"), options()).names
    assert [os.path.isfile(name) for name in names] == [False, True, True]


def test_a_link_to_the_training_folder_is_no_validation_set(tmp_path):
    (tmp_path / "val").symlink_to(draw_set(tmp_path / "train", 2))
    with pytest.raises(UserError, match="must be separate"):
        splits_of(tmp_path)


def test_shards_that_began_from_the_cache_need_it(packed, tmp_path):
    train(packed / "train-*.tar", tmp_path, f"{TINY} --epochs 1")
    with pytest.raises(UserError, match="--cache true"):
        train(packed / "train-*.tar", tmp_path, f"{TINY} --cache false")
