"""Folders that do not hold what they seem to."""

import shutil

import pytest
from PIL import Image

from helpers import COLOURS, draw_set, options, scene, splits_of
from listings import EXPECTED, NAMES, ROWS, labelled, parts, touch, write
from plainfit.data import layouts
from plainfit.errors import UserError


def advice(data):
    with pytest.raises(UserError) as refusal:
        parts(data)
    return str(refusal.value).split("add ")[-1]


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.jpg", "masks/{}.jpg"])
def test_masks_stop_the_command_and_the_advice_works(in_folder_with_images, mask, capsys):
    touch(*(f"my_masks/{name}/{file}" for i, name in ROWS for file in (f"{i}.jpg", mask.format(i))))
    for i, name in ROWS:
        scene(i).convert("L").point(lambda tone: 255 * (tone > 128)).save(f"my_masks/{name}/{mask.format(i)}")
    assert sorted(labelled(parts("my_masks", advice("my_masks"))[0])) == EXPECTED
    said = capsys.readouterr().err
    assert "left out 6 images" in said and "Warning" not in said
    assert len(layouts.read_for_audit(options("", "my_masks"))) == 12  # the audit goes on


def test_photos_with_one_name_in_two_formats_are_no_masks(tmp_path):
    for path in list(draw_set(tmp_path, 4).glob("*/*")):
        Image.open(path).rotate(90).save(path.with_suffix(".jpg"))
    assert len(parts(tmp_path)[0]) == 24


@pytest.mark.parametrize("names", [NAMES, ["0", "1", "2"]])
def test_cameras_above_the_classes(in_folder_with_images, names):
    touch(*(f"set/{top}/images/{name}/{top}.jpg" for top in ("cam1", "cam2") for name in names))
    assert parts("set", advice("set"))[0].classes == names
    assert parts("set", f"--class-map {write('classes.txt', 'cam1', 'cam2')}")[0].classes == ["cam1", "cam2"]


@pytest.mark.parametrize("place", ["{top}/{top}_{name}", "{top}/patient{number}", "{top}/{number}", "{top}/images"])
def test_subclasses_and_subjects_need_no_flag(in_folder_with_images, place):
    touch(*(f"set/{place.format(top=top, name=name, number=i)}/{i}.jpg" for top in "ab" for i, name in ROWS))
    assert parts("set")[0].classes == ["a", "b"]


def test_folders_of_unlabelled_images(in_folder_with_images):
    touch(*(f"set/{name}/1.jpg" for name in ("a", "b", "no_label", "_unsure", "_unfamiliar")))
    assert parts("set", advice("set"))[0].classes == ["a", "b"]
    assert len(parts("set", f"--class-map {write('classes.txt', 'a', 'b', 'no_label')}")[0].classes) == 3
    assert len(parts("set", version=2)[0].classes) == 5  # a stopped run goes on with what it had


def test_a_set_that_holds_a_copy_of_itself(tmp_path):
    shutil.copytree(draw_set(tmp_path / "set", 5), tmp_path / "copy").rename(tmp_path / "set/set")
    assert splits_of(tmp_path / "set", advice(tmp_path / "set")).train.classes == ["blue", "green", "red"]


def test_photos_that_are_only_named_like_masks_can_be_confirmed(tmp_path):
    for number, path in enumerate(list(draw_set(tmp_path / "set", 4).glob("*/*"))):
        scene(number).save(path.with_stem(f"{path.stem}_label"))
    with pytest.raises(UserError, match="If they are photos"):
        parts(tmp_path / "set")
    assert len(parts(tmp_path / "set", f"--class-map {write(tmp_path / 'classes.txt', *COLOURS)}")[0]) == 24


@pytest.mark.parametrize("names", [["images", "masks"], ["a", "b", "unlabeled_images"], ["a", "b", "To sort"]])
def test_other_folders_that_are_no_classes(in_folder_with_images, names):
    touch(*(f"set/{name}/{number}.jpg" for number, name in enumerate(names)))
    with pytest.raises(UserError, match="--class-map"):
        parts("set")


@pytest.mark.parametrize(
    ("labels", "stops"), [("xyxy", True), ("bbaa", True), ("xxxx", True), ("aabb", False), ("0011", False)]
)
def test_a_table_that_contradicts_the_folders_stops_the_command(tmp_path, monkeypatch, labels, stops):
    monkeypatch.chdir(tmp_path)
    touch("set/a/0.jpg", "set/a/1.jpg", "set/b/2.jpg", "set/b/3.jpg")
    write("set/labels.csv", "image_id,label", *(f"{i},{label}" for i, label in enumerate(labels)))
    if stops:
        with pytest.raises(UserError, match=r"labels.csv labels their images otherwise.*--class-map"):
            parts("set")
        assert parts("set", "--amend set/labels.csv" if labels != "xxxx" else f"--class-map {write('c.txt', *'ab')}")
    else:
        assert parts("set").train.classes == ["a", "b"]
