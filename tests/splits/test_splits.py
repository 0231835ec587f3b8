"""Which images train and which validate, and the copies among them."""

import json
import shutil
from pathlib import Path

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
from plainfit.data.image_table import ImageTable
from plainfit.errors import UserError
from plainfit.export import int8
from plainfit.models import checkpoint
from plainfit.options.options import Config, completed
from plainfit.similarity import trained_on
from plainfit.similarity.search import Similar
from plainfit.splits import groups as grouping
from plainfit.splits import splits


def split_options(**changes):
    return completed(Config(data="set", group_column="named", **changes))


def held_out_of(source, cfg, copies=()):
    rows = np.arange(len(source))
    subjects = "" if source.groups is None else [f"group {group}" for group in source.groups]
    columns = {"split": "train", "subject": subjects, "multi_label": source.multi_label, "locations": {"train": "set"}}
    table = ImageTable.of(source.names, map(source.label_names, rows), source.stamps, **columns).as_first()
    table = grouping.grouped(table, rows, table.label, Similar([], [own for own in copies if own], [], []), cfg)
    grouping.describe(table, rows)
    table = splits.cut(table, rows, cfg, splits.EarlierRun())
    return table.fold == cfg.fold if cfg.folds else table.split == "val"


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
            cfg = split_options(seed=seed, folds=folds, fold=fold)
            try:
                held_out = held_out_of(listed(labels, groups), cfg, copies)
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
    rng, cfg = np.random.default_rng(0), split_options()
    groups = rng.integers(300, size=2000)
    labels = np.digitize(groups, [200, 280])
    held_out = held_out_of(listed(labels, groups), cfg, [])
    assert np.bincount(labels[held_out]) / np.bincount(labels) == pytest.approx([0.2] * 3, abs=0.03)
    tags = rng.random((500, 6)) < 0.3
    tags[2:, 4], tags[:2, 4], tags[:-3, 5], tags[-3:, 5] = False, True, False, True
    held_out = held_out_of(listed(tags), cfg, [])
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
    splits = splits_of(tmp_path)
    stems = [{name[:-4] for name in part.names} for part in (splits.train, splits.val)]
    assert len(splits.val) == 8 and not stems[0] & stems[1]


def test_a_test_part_that_a_resume_brings_is_scored_without_its_leaks(tmp_path, capsys):
    data, test = blotchy_set(tmp_path / "data", 6), blotchy_set(tmp_path / "test", 5, seed=1)
    out = train(data, tmp_path / "out", f"{TINY} --seed 1")
    held_out = Path((out / "val_split.csv").read_text().splitlines()[1].split(",")[0])
    trained = next(path for path in data.glob("a/*") if path != held_out)
    Image.open(trained).save(test / "a/one.bmp"), Image.open(held_out).save(test / "a/two.jpg")
    train(data, out, f"{TINY} --test-path {test}")
    err, result = capsys.readouterr().err, json.loads((out / "test.json").read_text())
    assert "The score leaves out the 1 images" in err and "too few to choose a model" in err
    assert result["leaks"] == [str(test / "a/one.bmp"), str(test / "a/two.jpg")]
    clean = evaluate(capsys, out, test, "--exclude", "*.bmp", "*.jpg")
    assert (result["count"], result["top1"], result["trained_on"]) == (10, clean["top1"], 1)
    assert result["as_given"]["count"] == 12


def test_a_test_part_that_repeats_the_training_part_is_refused(tmp_path):
    data, test = blotchy_set(tmp_path / "data", 6), tmp_path / "test"
    for path in data.glob("*/*"):
        (test / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(test / path.parent.name / f"{path.stem}.bmp")
    with pytest.raises(UserError, match=r"12 of the 12 test images.* by copies.*cut anew"):
        splits_of(data, f"--test-path {test}")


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
    said = capsys.readouterr().out
    assert "\n7 images\n" in said and "leaves out the 28 images that the model has trained on" in said


def held_out_names(source, **options):
    cfg = split_options(**options)
    return {source.names[row] for row in np.flatnonzero(held_out_of(source, cfg, []))}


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
def test_a_fixed_view_is_split_like_any_set(tmp_path, count):
    assert len(splits_of(fixed_view(tmp_path, count)).val) == max(2, count // 5)


def test_a_blank_joins_no_groups_and_a_huge_group_is_named(capsys):
    cfg, labels = split_options(folds=5), np.arange(400) % 2
    blanks = [list(range(0, 360, 20))]
    assert held_out_of(listed(labels, np.arange(400) // 20), cfg, blanks).sum() == 80
    held_out_of(listed(labels, np.arange(400).clip(max=40) // 10), cfg, [])
    assert "5 groups of up to 360" in capsys.readouterr().err


def test_a_chain_of_runs_validates_only_on_images_that_it_has_not_trained_on(tmp_path, capsys):
    data, start = draw_set(tmp_path / "data", 10), "--epochs 1 --device cpu --init-checkpoint"
    first = train(data, tmp_path / "first", f"{TINY} --epochs 1")
    for path in list(data.glob("*/*")):
        path.rename(path.with_name(f"renamed_{path.name}"))
    other = train(draw_set(tmp_path / "other", 5, seed=3), tmp_path / "second", f"{start} {first}")
    third = train(
        draw_set(data, 2, seed=4), tmp_path / "third", f"{start} {other} --seed 1 --test-path {tmp_path / 'other'}"
    )
    assert "leaves out the 12 images that the model has trained on" in capsys.readouterr().err
    test = json.loads((third / "test.json").read_text())
    clean = evaluate(capsys, third, other / "val_split.csv")
    assert (test["trained_on"], clean["trained_on"]) == (12, 0)
    assert (test["count"], test["top1"], test["as_given"]["count"]) == (3, pytest.approx(clean["top1"]), 15)
    assert {"count": 6, "trained_on": 0}.items() <= evaluate(capsys, third, third / "val_split.csv").items()

    everything = train(data, tmp_path / "all", f"{TINY} --epochs 1 --val-fraction 0")
    with pytest.raises(UserError, match=r"trained on 36 of the 36 images.*--val-fraction 0"):
        train(data, tmp_path / "again", f"{start} {everything}")
    with pytest.raises(UserError, match="trained on all 36 images"):
        train(tmp_path / "other", tmp_path / "again", f"{start} {everything} --val-split {data}")
    draw_set(data, 1, seed=6)
    again = train(tmp_path / "other", tmp_path / "again", f"{start} {everything} --val-split {data}")
    assert "36 validation images belong with training" in capsys.readouterr().err
    assert evaluate(capsys, again / "checkpoint.pth", data)["loss"] == pytest.approx(history(again)[0]["test_loss"])


def test_a_model_of_too_many_images_cannot_tell(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trained_on, "MOST_REMEMBERED", 44)
    out = train(data, tmp_path / "out", f"{TINY} --epochs 1")
    assert evaluate(capsys, out, draw_set(tmp_path / "new", 1, seed=5))["trained_on"] is None
    assert evaluate(capsys, out, data)["trained_on"] == 0 and evaluate(capsys, out, data / "train")["trained_on"] == 45


def test_a_stored_split_is_not_applied_to_changed_images(tmp_path):
    data = draw_set(tmp_path / "data", 5)
    out = train(data, tmp_path / "out", f"{TINY} --epochs 1 --test-path {draw_set(tmp_path / 'test', 1, seed=2)}")
    samples = int8.samples_for(export.parse_args([str(out), "x.onnx", "--int8"]), checkpoint.load(out))
    assert len(samples.calibration) == 12
    draw_set(data, 1, seed=0, colours={"blue": (0, 0, 200)})
    with pytest.raises(UserError, match=r"--quantization-path.*no longer those"):
        export.main(export.parse_args([str(out), str(tmp_path / "x.onnx"), "--int8"]))
