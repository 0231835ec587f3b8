"""Which images belong together, and stay on one side of a split that is cut."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import scene, splits_of
from listings import write
from plainfit.errors import UserError
from plainfit.similarity import search
from plainfit.splits.groups import counters
from related import as_table, next_frame, other_shot, patients, save, shots

pytestmark = pytest.mark.usefixtures("in_own_folder")


def subjects(part):
    """A file's name begins with its subject."""
    return {Path(name).name.split("_")[0] for name in part.names}


def assert_apart(splits, scored=None):
    assert len(splits.val) and not subjects(splits.train) & subjects(scored or splits.val)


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
    table = as_table(
        "x.csv", "patient", [(path, label, label + str(p % 4 * (label == "a"))) for path, label, p in patients()]
    )
    with pytest.raises(UserError, match=r"ids such as 'patient a0'.*any of b.*--group-column none"):
        splits_of(table)
    assert len(splits_of(table, "--group-column none").val) == 8


@pytest.mark.parametrize(("column", "kinds"), [("case", ["upper", "lower"]), ("subject", ["food", "people", "sea"])])
def test_a_column_of_a_few_kinds_names_no_subjects(column, kinds):
    rows = [(path, label, kinds[i % len(kinds)], p) for i, (path, label, p) in enumerate(patients())]
    splits = splits_of(as_table("x.csv", column, [row[:3] for row in rows]))
    assert len(splits.val) == 8 and not any(splits.table.group)
    assert_apart(splits_of(as_table("y.csv", f"{column},lesion_id", rows)))


@pytest.mark.parametrize(
    "name", ["patient{p}_{i}", "xray-Patient_00{p}-{i}", "study{i}_patient{p}", "video{p}_frame{i}"]
)
def test_an_id_in_the_files_name_keeps_them_together(name):
    for path, label, p in patients():
        save(Image.open(path), f"set/{label}/{p}_{name.format(p=p, i=path[-5])}.png")
    assert_apart(splits_of("set"))


@pytest.mark.parametrize(("name", "classes"), [("case{i}", "ab"), ("person_{i}_small", ["person", "empty"])])
def test_a_word_that_only_counts_the_files_is_no_id(name, classes):
    for number, (path, _, _) in enumerate(patients(each=6)):
        save(
            Image.open(path),
            f"set/{('train', 'val')[number // 30]}/{classes[number % 2]}/{name.format(i=number % 30 // 2)}.png",
        )
    assert not any(splits_of("set").table.leak)


def test_turned_copies_stay_together():
    for number in range(20):
        for turn in Image.Transpose:
            save(scene(number, (64, 48)).transpose(turn), f"set/{'ab'[number % 2]}/{number}_{turn}.png")
    assert_apart(splits_of("set"))


def test_a_long_series_stays_together():
    assert_apart(splits_of(shots("set", 10, 30, other_shot)))


def test_a_guess_that_would_skew_the_split_only_adds_a_figure():
    splits = splits_of(shots("set", 4, 10, next_frame))
    assert len(splits.val) == 8 and all(splits.table.lookalike[splits.table.rows("val")]) and not any(splits.table.leak)


def test_no_guess_groups_good_parts():
    for path in list(Path(shots("all", 6, 10, next_frame)).glob("*/*")):
        save(Image.open(path), f"set/good/{path.name}")
    assert splits_of("set", "--model auto").train.groups is None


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
    monkeypatch.setattr(search, "MOST_IN_ONE_BLOCK", 96), monkeypatch.setattr(search, "BLOCK_IMAGES", 96)
    assert_apart(splits_of(shots("set", 48, 4, other_shot), "--cache false"))


def test_a_shared_frame_makes_no_series():
    for number in range(60):
        pixels = np.array(scene(number, (96, 96)))
        if number < 6:
            pixels[:4] = pixels[-4:] = pixels[:, :4] = pixels[:, -4:] = 255
        save(Image.fromarray(pixels), f"set/{'ab'[number % 2]}/{number}.png")
    assert not any(splits_of("set", "--val-fraction 0").table.group)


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


def test_patient_007_is_patient_7():
    table = as_table(
        "x.csv", "patient", [(path, label, f"{p:0{1 + i % 3}}") for i, (path, label, p) in enumerate(patients())]
    )
    assert_apart(splits_of(table))


@pytest.mark.parametrize(
    ("paths", "counting"),
    [
        (["a/case1.png", "b/case2.png"], {"case"}),
        (["person/person_1_small.png", "person/person_2_small.png"], {"person"}),
        (["a/phone-case-1.png", "a/phone-case-2.png", "b/phone-case-1.png", "b/phone-case-2.png"], {"case"}),
        (["a/xray_case_1.png", "b/xray_case_2.png"], set()),
        (["patient/patient7_0.png", "control/patient8_0.png"], set()),
        (["patient/patient7_0.png", "patient/patient7_1.png"], set()),
    ],
)
def test_a_number_that_only_counts_files_is_no_id(paths, counting):
    assert counters(paths, [(path.split("/")[0],) for path in paths]) == counting
