"""The class names as a prior."""

import sys

from helpers import (
    COLOURS,
    assert_same_run,
    draw_set,
    evaluate,
    history,
    train,
)
from plainfit.models import siglip


def test_names_settle_what_one_image_a_class_cannot(tiny_siglip, data, tmp_path, capsys):
    few = draw_set(tmp_path / "few", 1, seed=4)
    out = train(few, tmp_path / "out", "--model auto --val-fraction 0")
    assert "does not help" not in capsys.readouterr().err and evaluate(capsys, out, data)["top1"] == 100
    assert_same_run(out, train(few, tmp_path / "again", f"--config {out / 'config.yaml'}"))


def test_misleading_names_get_no_weight(tiny_siglip, tmp_path, capsys):
    swapped = draw_set(tmp_path / "set", 8, colours=dict(zip(["red", "blue", "green"], COLOURS.values(), strict=True)))
    assert history(train(swapped, tmp_path / "out", "--model auto"))[0]["best_top1"] == 100
    assert "does not help" in capsys.readouterr().err


def test_without_the_text_side_it_says_so_and_goes_on(tiny_siglip, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(siglip, "embed_texts", tiny_siglip)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert history(train(data, tmp_path, "--model auto --cache false"))[0]["best_top1"] == 100
    assert capsys.readouterr().err.count("pip install transformers") == 1
