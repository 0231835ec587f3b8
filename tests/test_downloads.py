"""Data as it is downloaded, in forms that no script reads."""

import pytest

import config
from helpers import predict
from listings import labelled, parts, touch, write
from plainfit.errors import UserError

NUMBERS = [str(number) for number in range(100)]


@pytest.mark.parametrize(
    ("files", "data", "said"),
    [
        (["a.ZIP"], "a.ZIP", "a.ZIP is an archive"),
        (["set/data/train-0.arrow", "set/info.json"], "set", "train-0.arrow is an Arrow"),
        (["set/data/1.jpg", "set/labels.json"], "set", "labels.json may be a JSON export"),
        (["set/cat/1.mp4", "set/dog/1.mp4"], "set", "1.mp4 is a video"),
    ],
)
def test_the_refusal_says_what_it_is(in_folder_with_images, capsys, files, data, said):
    touch(*files)
    with pytest.raises(UserError, match=said):
        parts(data)
    assert "top folders" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("emotion,pixels", f"1,{' '.join(NUMBERS)}", ""),
        ("emotion,pixels", f"1,{' '.join(NUMBERS)}", "--path-column pixels --label-column emotion"),
        ("label," + ",".join(f"pixel{number}" for number in NUMBERS), f"1,{','.join(NUMBERS)}", ""),
    ],
    ids=["one cell", "named", "a column each"],
)
def test_a_table_of_pixels(in_folder_with_images, header, row, flags):
    with pytest.raises(UserError, match="table of pixel values"):
        parts(write("x.csv", header, row, row), flags)


def test_a_video_to_predict(trained, in_folder_with_images, capsys):
    touch("clips/clip.avi")
    assert "ffmpeg" in predict(capsys, trained, "clips/clip.avi")[1][0]["error"]
    with pytest.raises(UserError, match="is a video"):
        predict(capsys, trained, "clips")


@pytest.mark.parametrize("words", [["--resume", "run/checkpoint.pth"], ["--config", "x.yaml"]])
def test_resume_is_no_option(in_folder_with_images, words):
    write("x.yaml", "resume: true")
    with pytest.raises(UserError, match="same command resumes"):
        config.parse(["--data", "x", *words])


def test_label_studios_export_as_it_comes(in_folder_with_images):
    touch("up/my photo (1).jpg", "up/café.jpg", "up/c.jpg", "up/d.jpg")
    rows = ["1,rust,my_photo_1", "2,scab,caf%C3%A9", "3,,c", ",,d"]
    rows = [",/data/upload/3/d1c528b1-".join(row.rsplit(",", 1)) + ".jpg,7" for row in rows]
    found = labelled(parts(write("x.csv", "annotation_id,choice,image,lead_time", *rows), "--multi-label")[0])
    assert found == [("my photo (1).jpg", ("rust",)), ("café.jpg", ("scab",)), ("c.jpg", ())]
