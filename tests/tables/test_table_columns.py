"""What a table's label cells mean."""

import pytest

from listings import labelled, parts, table, touch, write
from plainfit.data import image_set
from plainfit.data.layouts import with_classes
from plainfit.errors import UserError
from plainfit.tables import table_columns


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["rust", "scab", "rust scab"], "--multi-label"),
        (["rust|scab", "scab|mould", "healthy"], "--multi-label"),
        (["['a', 'b']", "['a']", "[]"], "--multi-label"),
        (["0.25", "0.5", "1", "0.31", "2.5", "7"], "amounts"),
        (["$1.25", "$0.50", "$1", "$0.31", "$2.50", "$7"], "amounts"),
    ],
)
def test_lists_and_amounts_stop_the_command_unless_a_class_map_confirms_them(in_folder_with_images, labels, cause):
    table("id,label", lambda i, _: f'{i},"{labels[i % len(labels)]}"')
    with pytest.raises(UserError, match=cause):
        parts("x.csv")
    assert parts("x.csv", f"--class-map {write('classes.txt', *labels)}")[0].classes == labels
    assert len(parts("x.csv", version=4)[0].classes) == len(labels)  # a stopped run goes on


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "1.0", "0"], 2),
        (["0.0", "0.5", "1.0"], 3),
        (["sea lion", "lion", "None"], 3),
        (["red apple", "green apple", "red pear", "green pear", "red fig", "green fig"], 6),
        (["tench, Tinca tinca", "goldfish"], 2),
    ],
)
def test_names_and_grades_are_classes(in_folder_with_images, labels, classes):
    assert len(parts(table("id,label", lambda i, _: f'{i},"{labels[i % len(labels)]}"'))[0].classes) == classes


def test_an_uncertain_finding_is_not_absent(in_folder_with_images, capsys):
    table("path,a,b,c", lambda i, _: f"images/{i}.jpg,{i % 2}.0,1.0,{['-1.0', '1.0', '0.0'][i % 3]}")
    found = labelled(parts("x.csv", "--multi-label")[0])
    assert found[:2] == [("1.jpg", ("a", "b", "c")), ("2.jpg", ("b",))] and len(found) == 4
    assert "left out 2 rows in which a label is marked as uncertain" in capsys.readouterr().err
    assert labelled(parts("x.csv", "--multi-label", version=4)[0])[0] == ("0.jpg", ("b",))
    table("path,a,b,c", lambda i, _: f"images/{i}.jpg,{i % 2},1,{['-1', '1', '?'][i % 3]}")
    with pytest.raises(UserError, match=r"4 rows .* --label-column"):
        parts("x.csv", "--multi-label")


def test_minus_one_is_absent_in_a_table_without_zeros(in_folder_with_images):
    table("path,a,b", lambda i, _: f"images/{i}.jpg,{(-1) ** i},1")
    assert labelled(parts("x.csv", "--multi-label")[0])[:2] == [("0.jpg", ("a", "b")), ("1.jpg", ("b",))]


def test_label_studios_choices(in_folder_with_images):
    cells = ["leaf rust", "scab", '"{""choices"": [""leaf rust"", ""scab""]}"']
    table("image,label", lambda i, _: f"images/{i}.jpg,{cells[i % 3]}")
    source = parts("x.csv", "--multi-label")[0]
    assert source.classes == ["leaf rust", "scab"] and source.counts().tolist() == [4, 4]
    with pytest.raises(UserError, match="add --multi-label"):
        parts("x.csv")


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


def test_whole_numbers_are_amounts_only_if_most_occur_once():
    numbers = set(map(str, range(50)))
    assert "amounts" in table_columns.doubt_of_classes("x.csv", numbers, rows=80)
    assert table_columns.doubt_of_classes("x.csv", numbers, rows=250) is None


def test_one_name_that_is_made_of_others_is_a_class(in_folder_with_images):
    names = ["goldfish", "hen", "mask", "ski", "ski mask", "tench"]
    assert parts(table("id,label", lambda i, _: f"{i},{names[i]}")).train.classes == names
