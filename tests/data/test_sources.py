"""Class folders and torchvision's sets."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from helpers import (
    TINY,
    draw_set,
    evaluate,
    history,
    saved,
    splits_of,
    train,
)
from listings import labelled
from plainfit.data import sources
from plainfit.errors import UserError

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_sets_that_cannot_train_are_refused(data, tmp_path):
    one_class = draw_set(tmp_path / "one", 3, colours={"red": (200, 0, 0)})
    for where in (data / "train/red", tmp_path / "missing", one_class):
        with pytest.raises(UserError, match="Expected one folder of images for each class"):
            splits_of(where)
    with pytest.raises(UserError, match=r"too few different images.*--val-fraction 0"):
        splits_of(draw_set(tmp_path / "singles", 1))
    for flags in ("--val-split train", f"--test-path {data / 'train'}"):
        with pytest.raises(UserError, match="must be separate"):
            splits_of(data, flags)
    with pytest.raises(UserError, match="classes that the model does not: pink"):
        splits_of(data, f"--val-split {draw_set(tmp_path / 'pink', 1, colours={'pink': (9, 9, 9)})}")
    for path in shutil.copytree(data, tmp_path / "broken").glob("train/*/*"):
        path.write_text(path.name)
    with pytest.raises(UserError, match=r"45 of the 45 images .* cannot be read"):
        train(tmp_path / "broken", tmp_path / "out")


def test_class_map_orders_and_picks(data, tmp_path):
    (tmp_path / "map.txt").write_bytes("\ufeffred\r\n\r\nblue \r\n".encode())
    splits = splits_of(data, f"--class-map {tmp_path / 'map.txt'}")
    assert splits.train.classes == ["red", "blue"] and len(splits.val) == 10
    assert all(name.startswith(label) for name, label in labelled(splits.train))
    (tmp_path / "map.txt").write_text("red\nbleu")
    with pytest.raises(UserError, match="lacks: bleu"):
        splits_of(data, f"--class-map {tmp_path / 'map.txt'}")


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(tmp_path, capsys):
    root = f"--data-root {tmp_path}"
    with pytest.raises(UserError, match="--data-download"):
        splits_of("torch/fashion_mnist", root)
    (tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for file in FASHION.glob("*.gz"):
        content, (header, each) = gzip.decompress(file.read_bytes()), (16, 784) if "images" in file.name else (8, 1)
        first_images = content[:4] + (4000).to_bytes(4, "big") + content[8 : header + 4000 * each]
        (tmp_path / "FashionMNIST/raw" / file.stem).write_bytes(first_images)
    (tmp_path / "map.txt").write_text("Trouser\nBag")
    flags = f"{root} --class-map {tmp_path / 'map.txt'}"
    out = train(
        "torch/fashion_mnist",
        tmp_path / "out",
        f"{TINY} {flags} --in-chans 1 --epochs 1",
    )
    scores = evaluate(capsys, out, "torch/fashion_mnist", *flags.split())
    assert 700 < scores["count"] < 900 and scores["top1"] == json.loads((out / "test.json").read_text())["top1"] > 95
    assert (
        history(out)[0]["train_images"] < 700
        and len(splits_of("torch/fashion_mnist", f"{flags} --val-split test").val) == scores["count"]
    )
    assert saved(out)["classes"] == ["Trouser", "Bag"]


def test_a_source_of_ones_own_may_have_relative_paths_and_numbers_for_labels(data, tmp_path, monkeypatch, capsys):
    pairs = [(str(path.relative_to(data)), len(path.parent.name)) for path in sorted(data.glob("train/*/*"))]
    monkeypatch.setattr(sources, "from_folder", lambda root, *_: sources.from_pairs(pairs))
    with pytest.raises(UserError, match="none of the images"):
        train(data / "train", tmp_path)
    monkeypatch.chdir(data)
    assert evaluate(capsys, train(data / "train", tmp_path), tmp_path / "val_split.csv")["classes"] == ["3", "4", "5"]
