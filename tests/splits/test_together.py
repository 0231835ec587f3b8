"""Nothing that gives a scored image away may train."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import ONE_EPOCH, assert_same_run, draw_set, evaluate, fixed_view, history, scene, splits_of, train
from listings import write
from plainfit.errors import UserError
from plainfit.splits import series


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
    return path


def subjects(part):
    """A file's name begins with its subject."""
    return {Path(name).name.split("_")[0] for name in part.names}


def assert_apart(splits, scored=None):
    assert len(splits.val) and not subjects(splits.train) & subjects(scored or splits.val)


def patients(place="images", count=10, each=4, first=0):
    """(path, label, patient) of unrelated pictures."""
    rows = []
    for p in range(first, first + count):
        for i in range(each):
            path = f"{place.format(label='ab'[p % 2], p=p)}/{p}_{i}.png"
            rows.append((save(scene(list(path.encode()), (48, 48)), path), "ab"[p % 2], p))
    return rows


def as_table(name, column, rows):
    return write(name, f"path,label,{column}", *(",".join(map(str, row)) for row in rows))


@pytest.mark.parametrize(
    "column", ["patient_id", "Subject", "PatientID", "lesion id", "patient_name", "StudyInstanceUID"]
)
def test_a_column_of_subjects_keeps_them_together(column):
    table = as_table("x.csv", column, patients())
    assert_apart(splits_of(table))
    assert_apart(splits_of(table, "--folds 3 --fold 2"))
    off = splits_of(table, "--group-column none")
    assert subjects(off.train) & subjects(off.val)


def test_other_ids_are_no_groups():
    splits = splits_of(as_table("x.csv", "hospital_id", patients()))
    assert subjects(splits.train) & subjects(splits.val)


def test_a_column_that_repeats_the_label_is_no_group():
    assert len(splits_of(as_table("x.csv", "person", [(path, p, p) for path, _, p in patients()])).val) == 10


def test_subjects_that_are_too_few_to_split_stop_the_command():
    table = as_table("x.csv", "patient", [(path, label, min(p, 1) + 1) for path, label, p in patients()])
    with pytest.raises(UserError, match=r"the column 'patient'.*--group-column none"):
        splits_of(table)
    assert len(splits_of(table, "--group-column none").val) == 8


@pytest.mark.parametrize("folder", ["patient{p}", "{p:03}", "site/scan_{p}/left", "patient{p}_{label}x{p}y"])
def test_numbered_folders_keep_their_images_together(folder):
    patients("set/{label}/" + folder)
    assert_apart(splits_of("set"))


def test_subclasses_are_on_both_sides():
    for path, label, p in patients(each=10):
        save(Image.open(path), f"set/{label}/{'abcdefghij'[p]}kind/{Path(path).name}")
    assert len(subjects(splits_of("set").val)) > 4


def test_roboflows_versions_of_a_photo_stay_together():
    for path, label, p in patients():
        save(Image.open(path), f"set/{label}/{p}_jpg.rf.{Path(path).name}")
    assert_apart(splits_of("set"))


def shots(folder, count, each, change):
    rng = np.random.default_rng(len(str(folder)))
    for subject in range(count):
        for i in range(each):
            pixels = change(
                np.asarray(scene(subject, (96, 96)), float), rng, 1000 * subject + i + 77 * len(str(folder))
            )
            save(
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), f"{folder}/{'ab'[subject % 2]}/{subject}_{i}.png"
            )
    return folder


def next_frame(pixels, rng, _):
    return pixels + rng.normal(0, 2, pixels.shape)


def other_shot(pixels, rng, seed):
    """Under other light, and with much that differs."""
    return (0.62 * pixels + 0.38 * np.asarray(scene(10_000 + seed, (96, 96)))) * rng.uniform(0.6, 1.2)


def test_frames_stay_together_by_the_dozen(capsys):
    shots("set", 10, 14, next_frame)
    for flags in ("", "--group-column none"):
        assert_apart(splits_of("set", flags))
    assert "140 images stay together in 10 groups" in capsys.readouterr().err


def test_a_series_of_shots_stays_together_though_they_are_no_copies():
    shots("set", 24, 4, other_shot)
    assert_apart(splits_of("set"))
    off = splits_of("set", "--group-column none")
    assert subjects(off.train) & subjects(off.val)


def test_series_are_found_block_by_block_in_a_large_set(monkeypatch):
    monkeypatch.setattr(series, "BLOCK", 96)
    assert_apart(splits_of(shots("set", 48, 4, other_shot), "--cache false"))


def test_a_shared_frame_makes_no_series():
    for number in range(60):
        pixels = np.array(scene(number, (96, 96)))
        if number < 6:
            pixels[:4] = pixels[-4:] = pixels[:, :4] = pixels[:, -4:] = 255
        save(Image.fromarray(pixels), f"set/{'ab'[number % 2]}/{number}.png")
    assert max(Counter(splits_of("set", "--val-fraction 0").train.groups).values()) <= 2


def test_training_images_of_a_given_parts_subjects_are_left_out_and_counted(capsys):
    as_table("train.csv", "patient", patients())
    as_table("val.csv", "patient", patients("other", count=4, each=1, first=8))
    splits = splits_of("train.csv", "--val-split val.csv")
    assert_apart(splits)
    assert (len(splits.train), len(splits.val)) == (32, 4) and "Left out 8 training images" in capsys.readouterr().err
    as_table("val.csv", "patient", patients("other", each=1))
    with pytest.raises(UserError, match=r"40 of the 40 training images.*--group-column none"):
        splits_of("train.csv", "--val-split val.csv")


def test_a_guess_starves_no_class():
    """Here the numbers start again in each part, and say nothing."""
    patients("set/train/{label}/{p}"), patients("set/val/{label}/{p}", each=1)
    assert len(splits_of("set").train) == 40


def test_a_fixed_view_in_given_parts_trains_whole():
    for number, path in enumerate(sorted(fixed_view(Path("all"), 30).glob("*/*"))):
        save(Image.open(path), f"set/{'val' if number % 5 == 0 else 'train'}/{path.parent.name}/{path.name}")
    assert len(splits_of("set").train) == 24


def test_a_run_without_its_leaks_resumes_and_ignores_the_test_labels(tmp_path):
    draw_set(tmp_path / "set/train", 10), draw_set(tmp_path / "set/test", 2, seed=1)
    for number in range(3):
        shutil.copy(f"set/train/red/red0_{number}.png", "set/test/red")
    shutil.copytree("set", "swapped")
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        Path("swapped/test", old).rename(Path("swapped/test", new))
    out = train("set", tmp_path / "out", ONE_EPOCH)
    assert_same_run(out, train("swapped", tmp_path / "other", ONE_EPOCH))
    held_out = len((out / "val_split.csv").read_text().splitlines()) - 1
    assert [line["train_images"] + held_out for line in history(train("set", out))] == [27, 27]


def test_subjects_above_the_classes_or_in_a_tables_paths_stay_together():
    rows = [row for label in "ab" for row in patients(f"set/patient{{p}}/{label}", each=3)]
    assert_apart(splits_of("set", "--label-pattern '([^/]+)/[^/]+$'"))
    assert_apart(splits_of(as_table("x.csv", "note", rows)))


def test_an_empty_column_and_one_of_flags_are_no_subjects():
    rows = patients()
    assert_apart(
        splits_of(as_table("x.csv", "patient_id,lesion_id", [(path, label, "", p) for path, label, p in rows]))
    )
    table = write("y.csv", "path,person,car", *(f"{path},{i % 2},{i // 2 % 2}" for i, (path, *_) in enumerate(rows)))
    assert splits_of(table, "--multi-label").train.classes == ["car", "person"]


def test_subclasses_with_numbers_are_on_both_sides():
    for path, label, p in patients(count=6, each=15):
        save(Image.open(path), f"set/{label}/{320 + 20 * p}/{Path(path).name}")
    assert len(subjects(splits_of("set").train)) == 6


def test_given_parts_are_checked_against_each_other(capsys):
    for number, (path, label, p) in enumerate(patients()):
        part = "valid" if number % 4 == 0 and p < 2 else "train"
        save(Image.open(path), f"set/{part}/{label}/{p}_jpg.rf.{Path(path).name}")
    shutil.copytree("set/valid", "set/test")
    splits = splits_of("set")
    assert_apart(splits)
    assert splits.test_leaks == [0, 1]


def test_a_guess_that_is_not_followed_is_named(capsys):
    patients("set/train/{label}/session{p}"), patients("set/val/{label}/session{p}", each=1)
    assert len(splits_of("set").train) == 40 and "40 training images may belong" in capsys.readouterr().err


def test_frames_that_were_saved_again_are_no_new_images(capsys):
    out = train(shots("set", 10, 14, next_frame), Path("out"), ONE_EPOCH)
    for path in Path("set").glob("*/*"):
        save(Image.open(path), Path("again", *path.parts[1:]).with_suffix(".jpg"))
    assert evaluate(capsys, out, "again")["count"] == evaluate(capsys, out, "set")["count"] < 50


def test_patient_007_is_patient_7():
    table = as_table(
        "x.csv", "patient", [(path, label, f"{p:0{1 + i % 3}}") for i, (path, label, p) in enumerate(patients())]
    )
    assert_apart(splits_of(table))
