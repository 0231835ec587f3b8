"""export.py --int8."""

from helpers import run_export
from plainfit.outputs import int8


def test_int8_tries_gentler_ways_and_warns_of_what_is_still_lost(trained, tmp_path, capsys, monkeypatch):
    measure = int8.measure

    def damaged(path, source):
        predicted, labels, speed = measure(path, source)
        predicted[: 0 if path.stem == "float32" else 3] += 1
        return predicted, labels, speed

    monkeypatch.setattr(int8, "measure", damaged)
    run_export(trained, tmp_path / "int8.onnx", "--int8")
    err = capsys.readouterr().err
    assert err.count("20.0% of the answers change") == 3 and "Warning: int8 loses 20.0 points" in err
