"""--class-map on a trained model."""

import numpy as np
import pytest

from helpers import load, predict, run_export
from listings import write
from plainfit.errors import UserError
from plainfit.scores import answers


@pytest.fixture(scope="module")
def file(trained, tmp_path_factory):
    run_export(trained, path := tmp_path_factory.mktemp("exported") / "m.onnx")
    return path


@pytest.mark.parametrize(
    ("lines", "answers"),
    [
        ("blue green rot", "blue green rot"),
        ("blau grün rot", "blau grün rot"),
        ("red green blue", "blue green red"),
        ("rouge green blue", "blue green rouge"),
        ("RED Blue Green", "Blue Green RED"),
    ],
)
def test_a_list_renames_and_never_swaps(trained, file, data, tmp_path, capsys, lines, answers):
    names = write(tmp_path / "names.txt", *lines.split())
    for model in (trained, file):
        rows = predict(capsys, model, data / "val", "--class-map", names, "--all-probabilities")[1]
        assert [row["label"] for row in rows[::5]] == answers.split()
        assert all(row[f"p_{row['label']}"] == pytest.approx(row["probability"], abs=1e-5) for row in rows)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("rot blue grün", "another order"),
        ("reds greens blues", "another order"),
        ("is_a_red_thing is_a_green_thing is_a_blue_thing", "another order"),
        ("red pink", "pink"),
        ("red", "one class"),
    ],
)
def test_a_doubtful_list_is_refused(trained, tmp_path, lines, cause):
    with pytest.raises(UserError, match=cause):
        load(trained, class_map=write(tmp_path / "names.txt", *lines.split()))


def test_a_model_is_held_to_some_classes(trained, file, data, tmp_path, capsys):
    names, paths = write(tmp_path / "two.txt", "red", "blue"), sorted(data.glob("val/*/*"))
    expected = load(trained).probabilities(paths)[:, [2, 0]]
    expected /= expected.sum(1, keepdims=True)
    run_export(trained, tmp_path / "two.onnx", "--class-map", names)
    for model in (load(trained, class_map=names), load(file, class_map=names), load(tmp_path / "two.onnx")):
        assert model.classes == ["red", "blue"] and np.allclose(model.probabilities(paths), expected, atol=1e-3)
    rows = predict(capsys, trained, data / "val", "--class-map", names, "--unfamiliar", "--explain", tmp_path)[1]
    assert np.allclose([row["probability"] for row in rows], expected.max(1), atol=1e-4)


def test_a_published_models_classes_go_by_id_or_by_any_name(file, tmp_path):
    model = load(file)
    model.classes, model.descriptions = ["n01", "n02", "n03"], ["tabby, tabby cat", "crane", "crane"]
    held = answers.with_class_map(model, write(tmp_path / "x.txt", "n03", "Tabby"))
    assert (held.kept_outputs, held.classes, held.descriptions) == ([2, 0], ["n03", "n01"], ["crane", "Tabby"])
    with pytest.raises(UserError, match="crane"):
        answers.with_class_map(model, write(tmp_path / "x.txt", "crane", "tabby"))
