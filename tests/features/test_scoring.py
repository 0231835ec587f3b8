"""Scoring a set, and the test set of a run."""

import json

from helpers import (
    ONE_EPOCH,
    TINY,
    draw_set,
    evaluate,
    train,
)
from plainfit.models import inference


def test_a_test_score_is_always_of_the_present_model(data, tmp_path, capsys):
    test, out = draw_set(tmp_path / "test", 2, seed=7), tmp_path / "out"
    for flags in ("--lr 1e-5", ""):
        for path in [*out.glob("*.pth"), *out.glob("log.txt")]:
            path.unlink()
        train(data, out, f"{ONE_EPOCH} --test-path {test} {flags}")
        assert json.loads((out / "test.json").read_text())["loss"] == evaluate(capsys, out, test)["loss"]
    page = (out / "report.html").read_text()
    assert page.index("Test score") < page.index("Top-1 accuracy") and len(list(out.glob("*.log.json"))) == 1
    train(data, out, f"{TINY} --epochs 4")
    assert json.loads((out / "test.json").read_text())["loss"] == evaluate(capsys, out, test)["loss"]


def test_validation_batch_size_reaches_the_model(data, tmp_path, monkeypatch):
    sizes, logits_of = [], inference.logits_of

    def watched(classifier, pixels, settings):
        sizes.append(len(pixels))
        return logits_of(classifier, pixels, settings)

    monkeypatch.setattr(inference, "logits_of", watched)
    train(data, tmp_path, f"{TINY} --epochs 1 --validation-batch-size 4")
    assert sorted(sizes[:4]) == [3, 4, 4, 4] and max(sizes) == 4
