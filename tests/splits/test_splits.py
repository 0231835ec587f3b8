"""Which images train and which validate, and the copies among them."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import evaluate as evaluate_script
import export
from helpers import (
    TINY,
    draw_set,
    evaluate,
    fixed_view,
    history,
    listed,
    options,
    splits_of,
    train,
)
from listings import labelled
from plainfit.data import trained_on
from plainfit.errors import UserError
from plainfit.models import checkpoint
from plainfit.outputs import int8
from plainfit.splits import cutting
from plainfit.splits import splits as splits_module
from plainfit.splits.splits import open_splits


def test_no_split_parts_a_group_or_a_copy():
    splits_made = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        count = int(rng.choice([1, 2, 5, 40]))
        labels = rng.integers(4, size=count) if seed % 3 else rng.random((count, 3)) < 0.3
        groups = rng.integers(-9, 9, size=count) if seed % 2 else None
        copies = [rows.tolist() for rows in np.array_split(rng.permutation(count)[: rng.integers(count + 1)], 9)]
        sides = []
        for folds, fold in [(0, 1), (3, 1), (3, 2), (3, 3)]:
            cfg = SimpleNamespace(seed=seed, val_fraction=0.2, folds=folds, fold=fold)
            try:
                held_out = cutting.choose_held_out(listed(labels, groups), cfg, copies)
            except UserError as refusal:
                assert "too few" in str(refusal)
                continue
            splits_made += 1
            together = [rows for rows in copies if groups is None or len(set(groups[rows])) <= 2]
            together += [] if groups is None else [np.flatnonzero(groups == group) for group in groups]
            assert 0 < held_out.sum() < count and all(len(set(held_out[rows])) <= 1 for rows in together)
            sides += [held_out] * bool(folds)
        assert len(sides) < 3 or (np.sum(sides, axis=0) == 1).all()
    assert splits_made > 400  # of 800; a quarter of the sets have one image


def test_groups_are_stratified_and_rare_labels_reach_both_sides():
    rng, cfg = np.random.default_rng(0), SimpleNamespace(seed=0, val_fraction=0.2, folds=0)
    groups = rng.integers(300, size=2000)
    labels = np.digitize(groups, [200, 280])
    held_out = cutting.choose_held_out(listed(labels, groups), cfg, [])
    assert np.bincount(labels[held_out]) / np.bincount(labels) == pytest.approx([0.2] * 3, abs=0.03)
    tags = rng.random((500, 6)) < 0.3
    tags[2:, 4], tags[:2, 4], tags[:-3, 5], tags[-3:, 5] = False, True, False, True
    held_out = cutting.choose_held_out(listed(tags), cfg, [])
    assert tags[held_out].sum(0)[4:].tolist() == [1, 1] and held_out.mean() == pytest.approx(0.2, abs=0.02)


def blotchy_set(folder, per_class, seed=0):
    rng = np.random.default_rng(seed)
    for name in "ab":
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            blotches = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8))
            blotches.resize((64, 64), Image.Resampling.BICUBIC).save(folder / name / f"{name}{seed}{i}.png")
    return folder


def test_the_automatic_split_keeps_near_copies_together(tmp_path):
    for path in list(blotchy_set(tmp_path, 10).glob("*/*")):
        Image.open(path).resize((48, 48)).save(path.with_suffix(".jpg"), quality=90)
    splits = open_splits(options("", tmp_path))
    stems = [{name[:-4] for name in part.names} for part in (splits.train, splits.val)]
    assert len(splits.val) == 8 and not stems[0] & stems[1] and not splits.val_leaks


def test_leaks_are_counted_as_images_and_scored_apart(tmp_path, capsys, monkeypatch):
    data, test = blotchy_set(tmp_path / "data", 6), blotchy_set(tmp_path / "test", 3, seed=1)
    for name in ("one.bmp", "two.jpg"):
        Image.open(data / "a/a00.png").save(test / "a" / name)
    out = train(data, tmp_path / "out", f"{TINY} --test-path {test} --seed 1")
    err, result = capsys.readouterr().err, json.loads((out / "test.json").read_text())
    assert "2 of 8 test images have a copy" in err and "too few to choose a model" in err
    assert result["leaks"] == [str(test / "a/one.bmp"), str(test / "a/two.jpg")]
    clean = evaluate(capsys, out, test, "--exclude", "*.bmp", "*.jpg")
    assert result["without_leaks"] == {"count": 6, "top1": pytest.approx(clean["top1"])}
    monkeypatch.setattr(splits_module, "MOST_CHECKED", 5)
    page = (train(data, tmp_path / "large", f"{TINY} --test-path {test}") / "report.html").read_text()
    assert "Only identical files were looked for" in page and "two.jpg" not in page


def test_a_test_image_leaks_through_a_held_out_copy_too(tmp_path):
    data, test = blotchy_set(tmp_path / "data", 6), tmp_path / "test"
    for path in data.glob("*/*"):
        (test / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(test / path.parent.name / f"{path.stem}.bmp")
    splits = open_splits(options(f"--test-path {test}", data))
    assert len(splits.val) == 2 and splits.test_leaks == list(range(12))


def test_folds_cover_each_image_once_and_keep_groups(tmp_path, monkeypatch):
    draw_set(tmp_path / "data", 3), draw_set(tmp_path / "data", 3, seed=1)
    monkeypatch.chdir(tmp_path)
    folds = []
    for fold in (1, 2, 3):
        cfg = options(f"{TINY} --epochs 1 --folds 3 --fold {fold} --group-pattern '_(\\d)'", "data")
        out = train(
            "data", tmp_path / cfg.output_dir, f"{TINY} --epochs 1 --folds 3 --fold {fold} --group-pattern '_(\\d)'"
        )
        folds.append((out / "val_split.csv").read_text().splitlines()[1:])
    assert len({row for fold in folds for row in fold}) == 18 and out.name == "data_fold3"
    assert [len({row.split(".png")[0][-1] for row in fold}) for fold in folds] == [1, 1, 1]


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


def held_out_names(source, **options):
    cfg = SimpleNamespace(**{"seed": 0, "val_fraction": 0.2, "folds": 0, "fold": 1} | options)
    return {source.names[row] for row in np.flatnonzero(cutting.choose_held_out(source, cfg, []))}


@pytest.mark.parametrize("kind", ["plain", "folds", "several labels", "groups"])
def test_changing_a_few_images_moves_only_a_few_others(kind):
    options, moved = {"folds": 5, "fold": 3} if kind == "folds" else {}, []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = rng.random((300, 4)) < [0.1, 0.2, 0.4, 0.6] if kind == "several labels" else rng.integers(6, size=300)
        groups = np.arange(300) // 3 if kind == "groups" else None
        source, rows = listed(labels, groups), np.sort(rng.permutation(300)[5:])
        before, fewer = held_out_names(source, **options), source.subset(rows)
        moved.append(len((before ^ held_out_names(fewer, **options)) & set(fewer.names)))
        source.labels[:5] = source.labels[5:10]
        moved.append(len(before ^ held_out_names(source, **options)))
    assert np.mean(moved) <= 5 and max(moved) <= (15 if kind == "groups" else 10)


def test_moving_the_folder_moves_no_image(data, tmp_path):
    assert labelled(splits_of(data / "train").val) == labelled(
        splits_of(shutil.copytree(data / "train", tmp_path / "x")).val
    )


@pytest.mark.parametrize("count", [6, 30])
def test_a_fixed_view_is_split_like_any_set(tmp_path, capsys, count):
    assert len(splits_of(fixed_view(tmp_path, count)).val) == max(2, count // 5)
    assert "identical files stay together" in (err := capsys.readouterr().err) or "--group-pattern" in err


def test_a_blank_joins_no_groups_and_a_huge_group_is_named(capsys):
    cfg, labels = SimpleNamespace(seed=0, val_fraction=0.2, folds=5, fold=1), np.arange(400) % 2
    blanks = [list(range(0, 360, 20))]
    assert cutting.choose_held_out(listed(labels, np.arange(400) // 20), cfg, blanks).sum() == 80
    assert not capsys.readouterr().err
    cutting.choose_held_out(listed(labels, np.arange(400).clip(max=40) // 10), cfg, [])
    assert "the largest such group has 360 images" in capsys.readouterr().err


def test_roboflows_versions_of_a_photo_are_noticed(tmp_path, capsys):
    for path in list(draw_set(tmp_path, 10).glob("*/*")):
        path.rename(path.with_name(f"{path.parent.name}{int(path.stem[-1]) // 2}_jpg.rf.{path.name}"))
    splits_of(tmp_path)
    flag = re.search("--group-pattern '.*'", capsys.readouterr().err)[0]
    assert len({name.split(".rf.")[0] for name in splits_of(tmp_path, flag).val.names}) == 3


def test_a_chain_of_runs_validates_only_on_images_that_it_has_not_trained_on(tmp_path, capsys):
    data, start = draw_set(tmp_path / "data", 10), "--epochs 1 --device cpu --init-checkpoint"
    first = train(data, tmp_path / "first", f"{TINY} --epochs 1")
    for path in list(data.glob("*/*")):
        path.rename(path.with_name(f"renamed_{path.name}"))
    other = train(draw_set(tmp_path / "other", 5, seed=3), tmp_path / "second", f"{start} {first}")
    third = train(
        draw_set(data, 2, seed=4), tmp_path / "third", f"{start} {other} --seed 1 --test-path {tmp_path / 'other'}"
    )
    assert "has trained on 12 of the 15 test images" in capsys.readouterr().err
    test = json.loads((third / "test.json").read_text())
    clean = evaluate(capsys, third, other / "val_split.csv")
    assert (test["trained_on"], clean["trained_on"]) == (12, 0)
    assert test["without_trained_on"] == {"count": 3, "top1": pytest.approx(clean["top1"])}
    assert {"count": 6, "trained_on": 0}.items() <= evaluate(capsys, third, third / "val_split.csv").items()

    everything = train(data, tmp_path / "all", f"{TINY} --epochs 1 --val-fraction 0")
    train(data, tmp_path / "again", f"{start} {everything}")
    assert "too few to hold out" in (err := capsys.readouterr().err) and "has trained on all 6 validation images" in err


def test_a_model_of_too_many_images_cannot_tell(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trained_on, "MOST_REMEMBERED", 44)
    assert evaluate(capsys, train(data, tmp_path, f"{TINY} --epochs 1"), data)["trained_on"] is None


def test_a_stored_split_is_not_applied_to_changed_images(tmp_path):
    data = draw_set(tmp_path / "data", 5)
    out = train(data, tmp_path / "out", f"{TINY} --epochs 1 --test-path {draw_set(tmp_path / 'test', 1, seed=2)}")
    assert (
        len(int8.calibration_and_comparison(export.parse_args([str(out), "x.onnx", "--int8"]), checkpoint.load(out))[0])
        == 12
    )
    draw_set(data, 1, seed=1, colours={"blue": (0, 0, 200)})
    with pytest.raises(UserError, match=r"--quantization-path.*have changed since the run"):
        export.main(export.parse_args([str(out), str(tmp_path / "x.onnx"), "--int8"]))
