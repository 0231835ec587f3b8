"""--model auto, on tiny stand-ins for its candidates, and the real DINOv2."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import export
from helpers import (
    assert_same_run,
    draw_parts,
    draw_set,
    evaluate,
    history,
    load,
    options,
    predict,
    saved,
    splits_of,
    train,
)
from plainfit.errors import UserError
from plainfit.features import head_fit, scoring
from plainfit.imaging import images as images_module
from plainfit.imaging.images import open_file
from plainfit.models import models
from plainfit.models.backbones import GRID_SMALL
from plainfit.recipes import auto, choosing

AUTO = "--model auto --device cpu --amp false --epochs 2"


@pytest.fixture
def tiny(monkeypatch):
    """test_vit is blind, so it must lose. test_vit2 and the fallback cannot be downloaded."""
    build = models.build

    def offline(name, kwargs, classes, pretrained=False):
        kwargs = kwargs | ({"embed_dim": 48, "depth": 2} if name == GRID_SMALL.name else {})
        model = build(name, kwargs, classes, pretrained=pretrained and name in ("test_vit2", "test_resnet"))
        if name == "test_vit":
            torch.nn.init.zeros_(model.patch_embed.proj.weight)
        return model

    monkeypatch.setattr(models, "build", offline)
    candidates = [
        auto.Candidate(GRID_SMALL.name, 42, 1),
        *(auto.Candidate(name, 32, 1) for name in ("test_vit", "test_vit2")),
    ]
    monkeypatch.setattr(auto, "CANDIDATES", candidates)
    monkeypatch.setattr(auto, "FALLBACK", auto.Candidate("test_resnet", 32, 1))


def test_it_compares_chooses_and_never_chooses_again(tiny, data, tmp_path, capsys, monkeypatch):
    choose, opened, decode = auto.choose, [], open_file

    def watched_choose(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(images_module, "open_file", lambda file, *rest: opened.append(file) or decode(file, *rest))
            return choose(*arguments)

    monkeypatch.setattr(auto, "choose", watched_choose)
    test = draw_set(tmp_path / "test", 2, seed=5)
    out = train(data, tmp_path / "out", f"{AUTO} --lr 1e-4 --vflip 0.3 --test-path {test}")
    err, chosen = capsys.readouterr().err, saved(out)["config"]
    assert "Skipped test_vit2: cannot fetch" in err and "file, MB" in err and "should be on disk in about" in err
    assert opened and all("/train/" in path for path in opened) and "--model auto" not in err
    expected = {
        "model": GRID_SMALL.name,
        "lr": 1e-4,
        "epochs": 2,
        "layer_decay": 0.85,
        "vflip": 0.3,
        "aa": None,
    }
    assert expected.items() <= chosen.items()  # grey images have lost their class

    monkeypatch.setattr(auto, "choose", None)
    assert_same_run(out, train(data, tmp_path / "again", f"--config {out / 'config.yaml'}"))
    assert len(history(train(data, out, f"{AUTO} --lr 1e-4 --epochs 3"))) == 3

    rows = predict(capsys, out, test, "--unfamiliar", "--explain", tmp_path / "why")[1]
    assert all(f"/{row['label']}/" in row["path"] for row in rows) and len(list(tmp_path.glob("why/*/*"))) == 6
    export.main(export.parse_args([str(out), str(tmp_path / "int8.onnx"), "--int8"]))
    assert b"MatMulInteger" in (tmp_path / "int8.onnx").read_bytes()
    assert evaluate(capsys, tmp_path / "int8.onnx", test)["top1"] == 100


@pytest.fixture
def sides(tmp_path):
    """A light patch on the left or the right, at any height."""
    rng = np.random.default_rng(0)
    for number in range(40):
        pixels, top, side = rng.integers(0, 60, (42, 42), np.uint8), number // 2 % 3 * 14, number % 2
        pixels[top : top + 14, 28 * side : 28 * side + 14] += 180
        (tmp_path / f"sides/{side}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"sides/{side}/{number}.png")
    return tmp_path / "sides"


@pytest.mark.parametrize(("flags", "aa"), [("", auto.TRANSFORMER_RECIPE["aa"]), ("--aa null", None)])
def test_changes_are_used_only_if_they_keep_the_class(tiny, sides, tmp_path, flags, aa):
    out = train(sides, tmp_path / "out", f"{AUTO} --epochs 1 --val-fraction 0 {flags}")
    assert {"hflip": 0, "aa": aa}.items() <= saved(out)["config"].items()
    assert saved(out, "best.pth")["temperature"] == 0.6


def test_a_flip_is_used_where_it_teaches_what_other_groups_show(tiny, sides):
    """One group has its patches at the top and the other at the bottom, so only a flip carries the lesson over."""
    cfg, sample = options("--amp false", sides), splits_of(sides, "--val-fraction 0 --find-copies false").train
    heights = np.array([int(Path(name).stem) // 2 % 3 for name in sample.names])
    sample = replace(sample, groups=heights).subset(np.flatnonzero(heights != 1))
    chosen = {"model": GRID_SMALL.name, "img_size": [42], "crop_mode": "squash"}
    trial = auto.run_trial(cfg, auto.CANDIDATES[0], chosen, sample, torch.device("cpu"))
    assert [auto.flip_probability(cfg, trial, key) for key in ("hflip", "vflip")] == [0, 0.5]


def test_a_second_search_reads_only_new_images(tiny, data, tmp_path, monkeypatch):
    copy, read, over_set = shutil.copytree(data / "train", tmp_path / "data"), [], scoring.over_set
    flags = f"{AUTO} --val-fraction 0 --cache-dir {tmp_path / 'cache'} --preview {tmp_path / 'x.png'}"
    train(copy, tmp_path / "out", flags)
    draw_set(copy, 1, seed=8)
    monkeypatch.setattr(scoring, "over_set", lambda *args: read.append(len(args[1].source)) or over_set(*args))
    train(copy.rename(tmp_path / "moved"), tmp_path / "out", flags)
    assert read == [3] * 5  # two models, and three changes


def test_given_options_bound_the_candidates_also_with_folds(tiny, data, tmp_path, capsys):
    flags = "--img-size 56 --crop-mode pad --freeze-backbone --no-aug --folds 2 --fold all"
    chosen = saved(train(data, tmp_path, f"{AUTO} {flags}"))["config"]
    assert {"img_size": [56, 56], "crop_mode": "pad", "layer_decay": None, "aa": None}.items() <= chosen.items()
    err = capsys.readouterr().err
    assert err.count("Trying each model") == 1 and "images of all folds" in err
    assert json.loads((tmp_path / "folds.json").read_text())["auto_saw_folds"]


@pytest.mark.parametrize(("flags", "is_tried"), [("", True), ("--epochs 3", True), ("--mixup 0.2", False)])
def test_siglip_stays_frozen_or_is_not_tried(tiny_siglip, data, capsys, flags, is_tried):
    cfg = choosing.resolve(options(f"--model auto --amp false {flags}", data), None, torch.device("cpu"))[0]
    assert (cfg.model == models.SIGLIP) == cfg.freeze_backbone == cfg.no_aug == is_tried
    err = capsys.readouterr().err
    assert ("815 MB will be downloaded" in err) == is_tried != ("no part for mixup" in err)


def test_siglip_reads_each_image_once_and_validates_in_float32(tiny_siglip, data, tmp_path, monkeypatch):
    read, over_set = Counter(), scoring.over_set

    def counted(backbone, pixels, settings, title):
        read[backbone.name, settings.dtype] += len(pixels.source) * (pixels.features is None)
        return over_set(backbone, pixels, settings, title)

    monkeypatch.setattr(scoring, "over_set", counted)
    train(data, tmp_path / "out", f"--model auto --device cpu --amp bf16 --cache-dir {tmp_path / 'cache'}")
    assert (read[models.SIGLIP, torch.bfloat16], read[models.SIGLIP, None]) == (45, 15)


def test_without_any_candidate_it_says_so(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "CANDIDATES", auto.CANDIDATES[2:])
    with pytest.raises(UserError, match="could try none"):
        train(data, tmp_path / "out", AUTO)
    assert not (tmp_path / "out").exists()


def trial_of(candidate, score, loss, share_left=0.2, by_group=None):
    trial = auto.Trial(candidate, {}, None, None, None, None, None)
    trial.evidence = auto.Evidence(score, loss, share_left, np.full((100, 2), loss) if by_group is None else by_group)
    return trial


def test_epochs_go_where_there_is_much_to_learn():
    def epochs(candidate, images, score=80, share_left=0.1):
        evidence = trial_of(None, score, 1, share_left).evidence
        return auto.epochs_for(auto.CANDIDATES[candidate], images, torch.device("cpu"), evidence)

    assert epochs(0, 50) > epochs(0, 500) == epochs(0, 50_000) > epochs(1, 500) == auto.FEWEST_EPOCHS
    assert epochs(1, 240, share_left=0.7) == 8 and epochs(1, 50_000, share_left=0.7) == auto.FEWEST_EPOCHS
    assert epochs(0, 50, score=99) == auto.FEWEST_EPOCHS


@pytest.mark.parametrize(
    ("loss_gain", "fewer_mistakes", "share_left", "takes_larger"),
    [(0.01, 0, 0.2, False), (0.09, 0, 0.2, True), (0.01, 12, 0.2, True), (-0.01, 0, 0.9, True), (-0.09, 0, 0.9, False)],
)
def test_the_cheaper_model_wins_only_where_the_lead_could_be_chance(
    loss_gain, fewer_mistakes, share_left, takes_larger
):
    small = np.column_stack([np.ones(100), np.arange(100) < 50])
    large = np.column_stack([1 - loss_gain + np.tile([-0.5, 0.5], 50), np.arange(100) < 50 - fewer_mistakes])
    trials = [
        trial_of(candidate, 50, by_group[:, 0].mean(), share_left, by_group)
        for candidate, by_group in zip(auto.CANDIDATES, (small, large), strict=False)
    ]
    assert auto.winner(options(), trials) is trials[takes_larger]


@pytest.mark.parametrize(("share_left", "lr"), [(0.1, 3e-5), (0.6, 5e-5)])
def test_the_patch_head_learns_quickly_only_where_much_is_left(share_left, lr):
    trial = trial_of(auto.CANDIDATES[1], 80, 1, share_left)
    trial.tokens = torch.zeros(1)
    assert {"lr": lr, "aa": None, "scale": [0.9, 1]}.items() <= auto.recipe(trial, {}, 200, 3).items()


def test_the_patch_head_sees_the_whole_image_even_where_the_centre_would_do(tiny_dinov2, tmp_path, monkeypatch):
    for name, spot in (("good", None), ("stained", (60, 20, 200))):
        for path in draw_parts(tmp_path / name, 6, spot).iterdir():
            Image.open(path).resize((56, 140)).save(path)

    def trial(cfg, candidate, chosen, *_):
        found = trial_of(candidate, 90, 0.5 if chosen["crop_mode"] == "squash" else 0.2)
        found.options = chosen
        return found

    monkeypatch.setattr(auto, "run_trial", trial)
    candidates = [auto.Candidate(GRID_SMALL.name, 28, 1), auto.Candidate(GRID_SMALL.name, 56, 3, has_patch_head=True)]
    monkeypatch.setattr(auto, "CANDIDATES", candidates)
    trials = auto.compare(options("--amp false"), {}, splits_of(tmp_path).train, 10, torch.device("cpu"))
    assert [each.options["crop_mode"] for each in trials] == ["center", "squash"]


def test_a_head_that_sees_a_spot(tiny_dinov2, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(auto, "CANDIDATES", [auto.Candidate(GRID_SMALL.name, 56, 1, has_patch_head=True)])
    for part, seed in (("train", 0), ("test", 1)):
        (
            draw_parts(tmp_path / part / "good", 20, seed=seed),
            draw_parts(tmp_path / part / "stained", 20, (60, 20, 200), seed),
        )
    out = train(tmp_path, tmp_path / "out", f"{AUTO} --scale 1 1 --checkpoint-freq 1")
    assert saved(out)["config"]["aa"] is None
    first, last = (saved(out, f"checkpoint000{epoch}.pth")["model"] for epoch in (1, 2))
    assert saved(out)["model_kwargs"]["spots"] == 2 and not first["spots.weight"].equal(last["spots.weight"])
    top1 = json.loads((out / "test.json").read_text())["top1"]
    assert history(out)[0]["head_fit_top1"] == 100 and top1 >= 90

    predict(capsys, out, tmp_path / "test", "--embeddings", tmp_path / "x.npz")
    assert np.load(tmp_path / "x.npz")["features"][:, -2:].argmax(1).tolist() == [0] * 20 + [1] * 20
    export.main(export.parse_args([str(out), str(tmp_path / "m.onnx")]))
    assert evaluate(capsys, tmp_path / "m.onnx", tmp_path / "test")["top1"] == top1
    train(draw_set(tmp_path / "three", 5), tmp_path / "next", f"--init-checkpoint {out} --epochs 1")


@pytest.mark.parametrize(
    ("frozen", "ratio", "is_tuned"),
    [
        ((70, 0.9), None, True),
        ((85, 0.55), None, True),
        ((98, 0.3), None, False),
        ((90, 0.1), None, False),
        ((90, 0.3), 0.65, True),
        ((90, 0.3), 0.7, False),
    ],
)
def test_fine_tuning_is_tried_only_where_it_can_decide(monkeypatch, frozen, ratio, is_tuned):
    monkeypatch.setattr(auto, "loss_ratio", lambda *_: ratio or pytest.fail("it is tried"))
    tunable = trial_of(auto.CANDIDATES[0], 80, 0.6)
    siglip = trial_of(auto.CANDIDATES[-1], *frozen)
    assert (auto.winner(options(), [tunable, siglip]) is tunable) == is_tuned


@pytest.mark.parametrize("model", [{"model": "test_vit"}, {"model": GRID_SMALL.name, "model_kwargs": {"spots": 2}}])
def test_a_short_fine_tuning_shows_what_frozen_features_lack(tiny_dinov2, sides, monkeypatch, model):
    monkeypatch.setattr(auto, "RATE", 1e-2)
    cfg, chosen = options("--amp false", sides), model | {"img_size": [32], "crop_mode": "squash"}
    sample = splits_of(sides, "--val-fraction 0").train
    sample.groups = np.arange(40) // 2
    assert all(len(set(pair)) == 1 for pair in head_fit.folds_of(sample, 3).reshape(-1, 2))
    trial = auto.run_trial(cfg, auto.Candidate(model["model"], 32, 1), chosen, sample, torch.device("cpu"))
    before = [weight.clone() for weight in trial.backbone.model.parameters()]
    assert auto.loss_ratio(trial, 0) < 0.7
    assert all(map(torch.equal, before, trial.backbone.model.parameters()))


@pytest.mark.parametrize(("processes", "batch_size"), [(1, 8), (3, 3), (16, 1)])
def test_the_total_batch_stays(monkeypatch, processes, batch_size):
    monkeypatch.setattr(auto, "WORLD_SIZE", processes)
    assert auto.recipe(trial_of(auto.CANDIDATES[0], 80, 1), {}, 100, 3)["batch_size"] == batch_size


def test_a_new_siglip_has_its_published_gelu_and_an_old_one_keeps_its_own(tiny_siglip, data, tmp_path):
    content = saved(train(data, tmp_path / "new", AUTO), "best.pth")
    assert content["model_kwargs"].pop("act_layer") == "gelu_tanh"
    torch.save(content, tmp_path / "old.pth")
    continued = train(data, tmp_path / "next", f"--init-checkpoint {tmp_path / 'old.pth'} --epochs 1")
    assert ["GELUTanh" in repr(load(at).model) for at in (tmp_path / "new", tmp_path / "old.pth", continued)] == [
        1,
        0,
        0,
    ]
