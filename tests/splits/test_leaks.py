"""A training part that the user gave trains whole. Proof takes a scored image out, and a guess adds a figure."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from helpers import (
    ONE_EPOCH,
    TINY,
    assert_same_run,
    draw_set,
    evaluate,
    fixed_view,
    history,
    rows_of,
    scene,
    splits_of,
    train,
)
from plainfit.errors import UserError
from related import as_table, next_frame, patients, save, shots

pytestmark = pytest.mark.usefixtures("in_own_folder")


def test_duplicates_and_bad_files_are_reported(data, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(copy / "train/red/red0_0.png", copy / "val/red/leak.png")
    shutil.copy(copy / "train/red/red0_1.png", copy / "train/blue/twice.png")
    (copy / "train/red/empty.jpg").touch()
    (copy / "val/red/cut.png").write_bytes((copy / "val/red/red1_0.png").read_bytes()[:200])
    out = train(copy, tmp_path / "out", f"{TINY} --batch-size 15")
    for text in (capsys.readouterr().err, (out / "report.html").read_text()):
        assert all(name in text for name in ("leak.png", "twice.png", "empty.jpg", "cut.png"))
    assert history(out)[0]["train_images"] == 46
    assert_same_run(out, train(copy, tmp_path / "uncached", f"{TINY} --batch-size 15 --cache false"))


def test_a_link_to_the_training_folder_is_no_validation_set(tmp_path):
    (tmp_path / "val").symlink_to(draw_set(tmp_path / "train", 2))
    with pytest.raises(UserError, match="must be separate"):
        splits_of(tmp_path)


def with_planted_images():
    """Each scored part has 12 new images, 3 proven copies, 1 cropped one, and 1 copy under another label."""
    for number in range(48):
        save(scene(number), f"set/{('train', 'train', 'val', 'test')[number // 12]}/{'ab'[number % 2]}/{number}.png")
    for first, part in ((0, "val"), (10, "test")):
        shutil.copy(f"set/train/a/{first}.png", f"set/{part}/a/same.png")
        scene(first + 2).resize((80, 60)).save(f"set/{part}/a/small.jpg")
        ImageOps.mirror(scene(first + 4).rotate(90, expand=True)).save(f"set/{part}/a/turned.png")
        scene(first + 6).crop((12, 0, 160, 112)).save(f"set/{part}/a/cropped.png")
        scene(first + 8).save(f"set/{part}/b/relabelled.jpg")


def test_proof_leaves_the_score_and_a_guess_adds_a_figure(capsys):
    with_planted_images()
    out = train("set", Path("out"), ONE_EPOCH)
    rows, (line,) = rows_of(out / "images.csv"), history(out)
    for column, names in (("leak", ["same", "small", "turned"]), ("lookalike", ["cropped"])):
        assert [Path(row["path"]).stem for row in rows if row[column]] == 2 * names
    assert line["train_images"] == 24

    shutil.copytree("set/test", "elsewhere")
    test = json.loads((out / "test.json").read_text())
    for found in (test, evaluate(capsys, out, "set/test"), evaluate(capsys, out, "elsewhere")):
        counts = found["count"], found["trained_on"], found["as_given"]["count"], found["without_lookalikes"]["count"]
        assert counts == (14, 3, 17, 13) and (found["top1"], found["as_given"]) == (test["top1"], test["as_given"])
    val = evaluate(capsys, out, "set")
    assert (line["test_top1"], line["test_top1_as_given"]) == (val["top1"], val["as_given"]["top1"])
    for key, left_out in ((None, "same small turned"), ("without_lookalikes", "same small turned cropped")):
        clean = evaluate(capsys, out, "set/test", "--exclude", *(f"{name}.*" for name in left_out.split()))
        assert clean["top1"] == test.get(key, test)["top1"] and "as_given" not in clean


def test_without_a_search_every_image_counts(capsys, monkeypatch):
    with_planted_images()
    monkeypatch.setattr("plainfit.similarity.thumbnails.thumbnail", None)
    out = train("set", Path("out"), f"{ONE_EPOCH} --find-copies false")
    for found in (json.loads((out / "test.json").read_text()), evaluate(capsys, out, "set/test")):
        assert (found["count"], found["trained_on"]) == (17, None)


@pytest.mark.parametrize("flags", ["", "--find-copies false", "--group-column patient"])
def test_scored_images_of_a_training_patient_do_not_count(flags):
    as_table("train.csv", "patient", patients())
    as_table("val.csv", "patient", patients("other", count=8, each=2, first=8))
    splits = splits_of("train.csv", f"--val-split val.csv {flags}")
    assert (len(splits.train), len(splits.val), len(splits.val.counted())) == (40, 16, 12)
    assert {leak.split()[1] for leak in splits.table.leak if leak} == {"8", "9"}


@pytest.mark.parametrize(("first", "message"), [(0, "none of a, b"), (6, "too few")])
def test_a_part_that_leaks_too_much_stops_the_command(first, message):
    as_table("train.csv", "patient", patients())
    as_table("val.csv", "patient", patients("other", count=8, each=2, first=first))
    with pytest.raises(UserError, match=rf"leaves {message} to score.*cut anew.*--group-column none"):
        splits_of("train.csv", "--val-split val.csv")
    assert len(splits_of("train.csv", "--val-split val.csv --group-column none").val.counted()) == 16


def test_numbered_folders_and_a_fixed_view_are_only_guesses():
    patients("set/train/{label}/{p}"), patients("set/val/{label}/{p}", each=1)
    for number, path in enumerate(sorted(fixed_view(Path("all"), 30).glob("*/*"))):
        save(Image.open(path), f"view/{'val' if number % 5 == 0 else 'train'}/{path.parent.name}/{path.name}")
    for data, sizes in (("set", (40, 10)), ("view", (24, 6))):
        splits = splits_of(data)
        assert (len(splits.train), len(splits.val.counted())) == sizes and any(splits.table.lookalike)


def test_a_test_part_does_not_affect_the_model():
    shots("set/train", 10, 4, next_frame), shots("set/test", 16, 2, lambda pixels, *_: pixels[4:, 4:] + _[1] % 2)
    assert_same_run(train("set", Path("with"), ONE_EPOCH), train("set/train", Path("without"), ONE_EPOCH))


def test_a_large_part_goes_on_without_a_class_that_leaks_wholly(capsys, monkeypatch):
    draw_set(Path("set/train"), 4), draw_set(Path("set/val"), 6, seed=1)
    shutil.rmtree("set/val/red"), shutil.copytree("set/train/red", "set/val/red")
    with pytest.raises(UserError, match="leaves none of red"):
        splits_of("set")
    monkeypatch.setattr("plainfit.splits.leaks.ENOUGH_WITHOUT_A_CLASS", 12)
    assert len(splits_of("set").val.counted()) == 12 and "no validation image of red" in capsys.readouterr().err


def test_a_held_out_image_gives_a_test_image_away(tmp_path):
    draw_set(tmp_path / "train", 15), draw_set(tmp_path / "test", 6, seed=2)
    held_out = Path(splits_of(tmp_path).val.names[0])
    shutil.copy(held_out, tmp_path / "test" / held_out.parent.name / "copy.png")
    table = splits_of(tmp_path).table
    assert [Path(path).name for path in table.path[table.leak != ""]] == ["copy.png"]
