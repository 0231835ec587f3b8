"""Which epoch becomes best.pth."""

import json
from types import SimpleNamespace

import pytest

from helpers import (
    TINY,
    draw_set,
    evaluate,
    history,
    options,
    saved,
    train,
)
from plainfit.runs import best_model
from plainfit.runs.run_state import Progress


def steady_choice(images, *epochs):
    """The epoch that steady_loss keeps. Each is (top-1, loss at its own temperature), from the head fit on."""
    cfg, progress = options(f"--eval-metric steady_loss --epochs {len(epochs) - 1}"), Progress([])
    for epoch, (top1, loss) in enumerate(epochs):
        plain = {"top1": top1, "loss": loss + 0.3 * bool(epoch)}  # label smoothing raises it
        scores = SimpleNamespace(count=images, loss=plain["loss"], calibrated_loss=loss, headline=plain.copy)
        candidate = {"epoch": epoch, **best_model.figures_to_choose_by(cfg, scores, epoch)}
        if not progress.best or best_model.replaces_best(cfg, progress, candidate, images):
            progress.best = candidate
        progress.history.append({"test_top1": top1})
    return progress.best["epoch"]


@pytest.mark.parametrize("metric", ["loss", "top1", "balanced_accuracy", "macro_f1"])
def test_the_chosen_metric_picks_the_best(metric):
    plain = {"loss": 1.0, "top1": 50, "balanced_accuracy": 50, "macro_f1": 50}
    rivals = {name: plain | {"loss": 1.1} | {name: 0.5 if name == "loss" else 60} for name in plain}
    cfg = options(f"--eval-metric {metric}")
    assert max(rivals, key=lambda name: best_model.ranking_key(cfg, rivals[name])) == metric


@pytest.mark.parametrize(
    ("images", "epochs", "winner"),
    [
        (60, [(80, 0.6), (85, 0.44), (85, 0.49)], 2),  # on few images, an early epoch must win by more than chance
        (60, [(80, 0.6), (85, 0.3), (85, 0.49)], 1),
        (5000, [(80, 0.6), (85, 0.44), (85, 0.49)], 1),
        (528, [(95.7, 0.14), (97, 0.1), (98.5, 0.06), (99.2, 0.04)], 3),
        (30, [(96.7, 0.4), (86.7, 0.4), (83.3, 0.4)], 0),  # never one that is clearly less accurate
        (40, [(70, 0.5), (92.5, 0.9), (80, 0.4)], 1),
        (20, [(100, 0.1), (95, 0.2), (95, 0.15)], 2),  # one image is no clear difference
    ],
)
def test_what_steady_loss_chooses(images, epochs, winner):
    assert steady_choice(images, *epochs) == winner


def test_label_smoothing_does_not_keep_the_head_fit_over_better_epochs(trained, tmp_path):
    reds = {"red": (200, 50, 40), "rust": (188, 56, 40), "cyan": (30, 200, 200)}
    data = draw_set(tmp_path / "data", 60, colours=reds)
    flags = f"--init-checkpoint {trained} --eval-metric steady_loss --smoothing 0.7 --lr 3e-3 --batch-size 8 --epochs 4"
    out = train(data, tmp_path / "out", f"{flags} --device cpu --amp false --head-penalty 100 --val-fraction 0.4")
    head_fit, best = saved(out)["training"]["progress"]["head_fit"], saved(out, "best.pth")["scores"]
    assert best["loss"] > head_fit["loss"] and best["top1"] > head_fit["top1"]


def test_early_stopping_and_the_test_set(data, tmp_path, capsys):
    test = draw_set(tmp_path / "test", 2, seed=7)
    out = train(data, tmp_path / "out", f"{TINY} --epochs 40 --patience 2 --sched constant --lr 0.1 --test-path {test}")
    assert len(history(out)) == saved(out, "best.pth")["epoch"] + 2 < 40
    result = json.loads((out / "test.json").read_text())
    assert result["count"] == 6 and result["loss"] == evaluate(capsys, out, test)["loss"]
