"""Where the images that --amend adds go."""

import json
from pathlib import Path

import pytest
from PIL import Image

from helpers import COLOURS, TINY, draw_set, history, saved, scene, splits_of, train
from listings import write
from plainfit.runs import run_table


def names(source):
    return {Path(name).name for name in source.names}


@pytest.fixture
def patients(tmp_path, monkeypatch):
    """Ten of them, with three images each. more/ has a fourth, under other folders."""
    monkeypatch.chdir(tmp_path)
    for number in range(40):
        folder = Path("photos" if number < 30 else "later/more", "ab"[number % 2], f"p{number % 10}")
        folder.mkdir(parents=True, exist_ok=True)
        scene(number).save(folder / f"{number}.png")
    return write("more.csv", "path,label", *(f"{path},{path.parts[2]}" for path in Path("later").rglob("*.png")))


@pytest.mark.parametrize("flags", ["", "--folds 3 --fold 2"])
def test_every_round_scores_the_same_images(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    draw_set(tmp_path / "photos", 12), draw_set(tmp_path / "new", 20, seed=3, colours=COLOURS | {"ash": (9, 9, 9)})
    first = splits_of("photos", flags)
    gone = first.val.names[0]
    write("x.csv", "path,label", *(f"photos/red/red0_{i}.png,green" for i in range(6)), f"{gone},_leave_out")
    second = splits_of("photos", f"{flags} --amend x.csv --amend new")
    of_new_class = {name for name in names(second.val) if name.startswith("ash")}
    assert of_new_class and names(second.val) - of_new_class == names(first.val) - {Path(gone).name}
    assert len(second.train) == len(first.train) + 80 - len(of_new_class)


@pytest.mark.parametrize("amendment", ["more.csv", "later/more"])
def test_added_images_of_a_held_out_group_do_not_train(patients, capsys, amendment):
    splits = splits_of("photos", f"--group-pattern '(.+)/' --amend {amendment}")
    trained, scored = ({Path(name).parent.name for name in part.names} for part in (splits.train, splits.val))
    assert not trained & scored and (len(splits.train), len(splits.val)) == (32, 6)
    assert "Left out 2 added images" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--val-split later/more"])
def test_an_added_copy_of_a_scored_image_does_not_train(patients, tmp_path, flags):
    first = splits_of("photos", flags)
    Path("new/a").mkdir(parents=True)
    for name, part in (("scored", first.val), ("trained", first.train)):
        Image.open(part.names[part.labels.argmin()]).save(f"new/a/{name}.jpg")
    out = train("photos", tmp_path / "out", f"{TINY} --epochs 1 {flags} --amend new")
    train("photos", out, f"{TINY} {flags}")
    assert [line["train_images"] for line in history(out)] == [len(first.train) + 1] * 2


def test_in_folds_added_images_train_only_where_their_group_does(patients, tmp_path):
    flags = f"{TINY} --epochs 1 --group-pattern '(.+)/' --folds 2 --fold all --amend more.csv"
    out = train("photos", tmp_path / "out", flags)
    assert json.loads((out / "folds.json").read_text())["count"] == 30 and history(out)[0]["train_images"] == 40
    assert sum(history(out / "folds" / fold)[0]["train_images"] for fold in "12") == 40
    content = saved(out / "folds/1")
    again = run_table.for_model(str(out / "folds/1"), content["config"] | {"split": content["split"]})
    assert len(again.train) == history(out / "folds/1")[0]["train_images"]
