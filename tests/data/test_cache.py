"""Decoded pixels on disk, and images that vanish."""

import shutil
from functools import partial

import numpy as np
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
    splits_of,
    train,
)
from plainfit.data import cache
from plainfit.errors import UserError
from plainfit.imaging.preprocess import Preprocess
from plainfit.training import loop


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
    source = splits_of(data).val
    assert cache.Pixels(source, lambda _: "decoded", tmp_path / "gone.pixels")[0] == "decoded"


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
    first.file.rename(f"{first.file}.part")  # as a kill would leave it
    assert pixels().file == first.file and not list(folder.glob("*.part"))
    shutil.copy(data / "red/red0_0.png", data / "blue/blue0_0.png")
    assert pixels().file != first.file and pixels()[0].mean((0, 1)) == pytest.approx(COLOURS["red"], abs=9)

    (folder / "notes.txt").touch()
    cache_script.main(["--clear", "--cache-dir", str(folder)])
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


def test_the_decoders_code_is_part_of_the_key():
    assert any(b"def decode(" in code for code in cache.decoding_code())
    assert any(b"def evaluation_view(" in code for code in cache.decoding_code())
