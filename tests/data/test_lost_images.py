"""A set that has lost many of its images."""

import shlex
import shutil

import pytest

from helpers import ONE_EPOCH, draw_set, evaluate, history, train
from listings import write
from plainfit.errors import UserError


def advice_of(refusal):
    return str(refusal.value).split("add ")[-1]


def test_many_missing_files_stop_training_until_the_flag_confirms(data, tmp_path):
    rows = [f"{path}{'x' * (i % 5 == 0)},{path.parent.name}" for i, path in enumerate(sorted(data.glob("train/*/*")))]
    table = write(tmp_path / "set.csv", "path,label", *rows)
    with pytest.raises(UserError, match=r"9 of the 45 images .* No such file") as refusal:
        train(table, tmp_path / "out", ONE_EPOCH)
    out = train(table, tmp_path / "out", f"{ONE_EPOCH} {advice_of(refusal)}")
    assert history(out)[0]["train_images"] == 30 and len(history(train(table, out, f"{ONE_EPOCH} --epochs 2"))) == 2


def test_a_class_without_a_readable_image_is_named_and_seen_again_once_it_is_mended(tmp_path):
    data = draw_set(tmp_path / "data", 15)
    (data / "rare").mkdir()
    (data / "rare/1.png").write_text("broken")
    with pytest.raises(UserError, match="all of rare"):
        train(data, tmp_path / "out", ONE_EPOCH)
    shutil.copy(data / "red/red0_0.png", data / "rare/1.png")
    assert history(train(data, tmp_path / "out", ONE_EPOCH))


def test_evaluation_stops_too(trained, tmp_path, capsys):
    data = draw_set(tmp_path / "data", 4, seed=9)
    for path in sorted(data.glob("*/*"))[::4]:
        path.write_text("version https://git-lfs")
    with pytest.raises(UserError, match="3 of the 12 images") as refusal:
        evaluate(capsys, trained, data)
    assert evaluate(capsys, trained, data, *shlex.split(advice_of(refusal)))["count"] == 9
