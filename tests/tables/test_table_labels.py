"""What a table's label cells mean."""

import pytest

from listings import labelled, parts, table, touch, write
from plainfit.data import image_set
from plainfit.data.class_maps import with_classes
from plainfit.errors import UserError


@pytest.mark.parametrize(
    ("labels", "classes", "warning"),
    [
        (["rust", "scab", "rust scab"], 3, "--multi-label"),
        (["0.25", "0.5", "1"], 3, "amounts"),
        (["1", "1.0", "0"], 2, None),
        (["sea lion", "lion", "None"], 3, None),
    ],
)
def test_doubtful_labels_get_a_warning(in_folder_with_images, labels, classes, warning, capsys):
    assert len(parts(table("id,label", lambda i, _: f"{i},{labels[i % 3]}"))[0].classes) == classes
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said


def test_uncertain_findings_are_absent_and_named(in_folder_with_images, capsys):
    table("path,a,b,c", lambda i, _: f"images/{i}.jpg,{i % 2}.0,1.0,{['-1.0', '1.0', '-1.0'][i % 3]}")
    assert labelled(parts("x.csv", "--multi-label")[0])[:2] == [("0.jpg", ("b",)), ("1.jpg", ("a", "b", "c"))]
    assert "-1.0 in column 'c' is taken for absent, in 4 rows" in capsys.readouterr().err


def test_label_studios_choices(in_folder_with_images, capsys):
    cells = ["leaf rust", "scab", '"{""choices"": [""leaf rust"", ""scab""]}"']
    table("image,label", lambda i, _: f"images/{i}.jpg,{cells[i % 3]}")
    source = parts("x.csv", "--multi-label")[0]
    assert source.classes == ["leaf rust", "scab"] and source.counts().tolist() == [4, 4]
    assert len(parts("x.csv")[0].classes) == 3 and "add --multi-label" in capsys.readouterr().err


def test_several_labels_in_other_shapes(in_folder_with_images, monkeypatch):
    write("long.csv", "id,label", "0,a", "1,b", "0,b")
    write("bare.txt", "0.jpg a b", "1.jpg b")
    write("numbers.txt", "0.jpg 0 1", "1.jpg 1")
    assert parts("numbers.txt", "--multi-label true")[0].labels.tolist() == [[1, 1], [0, 1]]
    write("x.jsonl", '{"id": 0, "labels": ["a", "b"]}', '{"labels": ["b"], "id": 1}')
    for file in ("long.csv", "bare.txt", "x.jsonl"):
        source = parts(file, "--multi-label true")[0]
        assert labelled(source) == [("0.jpg", ("a", "b")), ("1.jpg", ("b",))]
    assert with_classes(source, ["c", "a"], drop_others=True).labels.tolist() == [[0, 1], [0, 0]]
    touch("set/a/x.jpg", "set/b/x.jpg")
    assert parts("set", "--multi-label true")[0].labels.tolist() == [[1, 0], [0, 1]]
    monkeypatch.setattr(image_set, "MAX_LABEL_CELLS", 3)
    with pytest.raises(UserError, match="over the limit"):
        parts("long.csv", "--multi-label true")
