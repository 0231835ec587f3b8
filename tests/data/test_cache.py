"""Decoded pixels on disk, and images that vanish."""

import os
import pickle
import shutil
import statistics
from collections import Counter
from functools import partial

import pytest

import cache as cache_script
import train as train_script
from helpers import (
    ALWAYS_SAVE,
    COLOURS,
    TINY,
    assert_same_run,
    draw_set,
    history,
    on_call,
    open_source,
    options,
    scene,
    train,
)
from plainfit.data import cache
from plainfit.errors import UserError
from plainfit.imaging import images
from plainfit.imaging.preprocess import Preprocess
from plainfit.recipes import views
from plainfit.training import loop
from related import save


@pytest.mark.parametrize(
    ("gone", "during", "call"),
    [(".", "compute_loss", 3), ("train/red", "compute_loss", 8), ("val/red", "evaluate", 2)],
)
def test_vanishing_images_stop_the_run_and_it_resumes_exactly(data, plain, tmp_path, gone, during, call):
    copy, flags = shutil.copytree(data, tmp_path / "data"), f"{TINY} --cache false {ALWAYS_SAVE}"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="gone or changed"):
        on_call(
            patch,
            loop if during == "evaluate" else train_script,
            during,
            call,
            lambda: (copy / gone).rename(tmp_path / "away"),
        )
        train(copy, tmp_path / "out", flags)
    (tmp_path / "away").rename(copy / gone)
    assert_same_run(plain, train(copy, tmp_path / "out", flags))


def test_one_deleted_image_is_only_skipped(data, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    on_call(monkeypatch, loop, "evaluate", 1, (copy / "train/red/red0_0.png").unlink)
    assert history(train(copy, tmp_path / "out", f"{TINY} --cache false"))[1]["train_images"] == 44


def test_a_cut_or_cleared_cache_changes_nothing(data, plain, tmp_path, monkeypatch):
    flags = f"{TINY} --cache-dir {tmp_path / 'cache'}"
    train(data, tmp_path / "first", flags)
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3000])
    on_call(monkeypatch, loop, "wrapped", 1, lambda: shutil.rmtree(tmp_path / "cache"))
    assert_same_run(plain, train(data, tmp_path / "second", flags))


CACHED_AND_NOT = ("cached", ""), ("afresh", "--cache false")
VIEW = partial(Preprocess([8, 8], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic").training_view, scale=2)


def test_the_cache(tmp_path, monkeypatch, capsys):
    data, folder = draw_set(tmp_path / "data", 2), tmp_path / "cache"
    cfg = options(f"--cache-dir {folder}", data)

    def pixels(cfg=cfg):
        return cache.cached(open_source(str(data), cfg), VIEW, cfg)

    first = pixels()
    for row in range(6):
        assert (first[row] == VIEW(first.source.read(row))).all() and min(first[row].shape[:2]) == 16
    assert any(first[row].shape[0] != first[row].shape[1] for row in range(6))
    size, index = first.file.stat().st_size, first.file.with_suffix(".index")
    index.write_bytes(index.read_bytes()[:-50])  # as a kill would leave it
    assert (pixels()[5] == first[5]).all() and "Caching 2 decoded" in capsys.readouterr().err
    shutil.copy(data / "red/red0_0.png", data / "blue/blue0_0.png")
    assert pixels()[0].mean((0, 1)) == pytest.approx(COLOURS["red"], abs=9) and first.file.stat().st_size < 1.7 * size

    in_spawned_worker = pickle.loads(pickle.dumps(first))
    first.pack.discard(), pixels()
    assert (in_spawned_worker[5] == first[5]).all() and in_spawned_worker.file is None

    (folder / "notes.txt").touch()
    cache_script.main(["--clear", "--cache-dir", str(folder)])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    monkeypatch.setattr(cache, "FREE_DISK_SHARE", 0)
    assert pixels().file is None and "no cache" in capsys.readouterr().err
    assert pixels(options(f"--cache-dir {folder} --cache true")).file
    with pytest.raises(UserError, match="inside the data folder"):
        pixels(options(f"--cache-dir {data / 'c'}", data))


def test_a_cache_larger_than_the_memory_opens(data, tmp_path):
    cfg = options(f"--cache-dir {tmp_path}")
    first = cache.cached(source := open_source(str(data / "val"), cfg), VIEW, cfg)
    os.truncate(first.file, 2**39)
    assert (cache.cached(source, VIEW, cfg)[0] == first[0]).all()


@pytest.mark.parametrize(
    ("ending", "side", "decodes"), [("png", 300, 1), ("jpg", 40, 1), ("jpg", 100, 2), ("jpg", 600, 2)]
)
def test_the_search_fills_the_cache_with_the_same_pixels(tmp_path, monkeypatch, ending, side, decodes):
    for number in range(24):
        save(scene(number, (side, side)), tmp_path / f"set/{'ab'[number % 2]}/{number}.{ending}")
    read_file, read = images.read_file, Counter()
    monkeypatch.setattr(images, "read_file", lambda file, *rest: read.update([file]) or read_file(file, *rest))
    monkeypatch.setattr(views, "with_pixel_range", lambda cfg, _: cfg)  # which looks at a sample
    flags = f"{TINY} --img-size 16 --crop-mode squash --val-fraction 0 --cache-dir {tmp_path / 'cache'}"
    train(tmp_path / "set", tmp_path / "cached", f"{flags} --epochs 0")
    assert statistics.mode(read.values()) == decodes
    cached, afresh = (train(tmp_path / "set", tmp_path / name, f"{flags} {more}") for name, more in CACHED_AND_NOT)
    assert_same_run(cached, afresh)


def test_the_decoders_code_is_part_of_the_key():
    assert any(b"def decode(" in code for code in cache.decoding_code())
    assert any(b"def evaluation_view(" in code for code in cache.decoding_code())
