"""export.py --int8."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pytest

from helpers import TINY, listed, load, run_export, train
from plainfit.errors import UserError
from plainfit.export import int8


def test_int8_tries_gentler_ways_and_refuses_what_is_still_lost(trained, tmp_path, capsys, monkeypatch):
    measure = int8.measure

    def damaged(path, compared):
        measured = measure(path, compared)
        measured.answers[: 0 if path.stem == "float32" else 3] += 1
        return measured

    monkeypatch.setattr(int8, "measure", damaged)
    with pytest.raises(UserError, match=r"int8 loses 5\.0 points"):
        run_export(trained, tmp_path / "int8.onnx", "--int8")
    out, err = capsys.readouterr()
    assert err.count("3 of 60 answers change") == 3 and "On 60 images" in out and not list(tmp_path.iterdir())


def test_a_transformers_answer_does_not_depend_on_its_batch(data, tmp_path, capsys):
    flags = f"{TINY} --model test_vit --model-kwargs patch_size=8 depth=2 --lr 1e-3"
    out, file = train(data, tmp_path / "out", flags), tmp_path / "int8.onnx"
    run_export(out, file, "--int8", "--threshold", "red=0.2")
    sizes = re.findall(r"(?m)^int8 +([\d.]+)|\(([\d.]+) MB", capsys.readouterr().out)
    assert sizes[0][0] == sizes[1][1] == f"{file.stat().st_size / 1e6:.1f}"
    assert b"MatMulInteger" in file.read_bytes() and json.loads(file.with_suffix(".json").read_text())["thresholds"]

    paths, model = sorted(data.glob("val/*/*")), load(file)
    together, alone = model.probabilities(paths), np.vstack([model.probabilities([path]) for path in paths])
    assert np.abs(together - alone).max() < 1e-6 < np.abs(together - load(out).probabilities(paths)).max() < 0.02


def test_fewer_false_alarms_do_not_make_up_for_missed_defects(trained):
    labels, flagged = np.arange(500) < 20, np.arange(500) < 60
    results = [
        int8.Measured(None, 1 * answers, 1 * labels, np.ones(500, bool), np.zeros(500, int), 1.0)
        for answers in (flagged, flagged & False)
    ]
    with pytest.raises(UserError, match="misses 20 of the 20"):
        int8.report(
            results,
            [trained / "best.pth"] * 2,
            int8.Samples(None, [listed(1 * labels)], None),
            load(trained, threshold={"green": 0.5}),
        )


@pytest.mark.parametrize(
    ("sureness", "changed", "thresholded", "refusal"),
    [
        (0.55, 40, {}, None),
        (0.9, 15, {}, "loses 2.4 points"),
        (0.55, 15, {"green": 0.5}, "loses 3.0 points"),
        (0.51, 60, {}, "changes 12% of the answers"),
    ],
)
def test_without_labels_only_close_calls_may_change(trained, capsys, sureness, changed, thresholded, refusal):
    probabilities, rows = np.tile([sureness, 1 - sureness], (500, 1)), np.arange(500)
    results = [
        int8.Measured(probabilities, 1 * (rows < count), 0 * rows, rows < 0, 0 * rows, 1.0) for count in (0, changed)
    ]
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        int8.report(
            results,
            [trained / "best.pth"] * 2,
            int8.Samples(None, [listed(0 * rows)], None),
            load(trained, threshold=thresholded),
        )
    assert f"no labels   {100 - changed / 5:.2f}" in capsys.readouterr().out
