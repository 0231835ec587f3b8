"""--model auto, on tiny stand-ins for its candidates, and the real DINOv2."""

import pytest
import timm
import torch

import images
import models
from errors import UserError
from extras import auto
from helpers import SHARED, assert_same_run, draw_set, history, run, saved, train

AUTO = "--model auto --device cpu --amp false --epochs 2"


@pytest.fixture
def tiny(monkeypatch):
    """test_vit is blind, so it must lose. test_vit2 cannot be downloaded."""
    build = models.build

    def offline(name, kwargs, classes, pretrained=False):
        model = build(name, kwargs, classes, pretrained=pretrained and name == "test_vit2")
        if name == "test_vit":
            torch.nn.init.zeros_(model.patch_embed.proj.weight)
        return model

    monkeypatch.setattr(models, "build", offline)
    names = ["test_vit", "test_vit2", "vit_tiny_patch16_224"]
    monkeypatch.setattr(auto, "CANDIDATES", [auto.Candidate(name, 32, 1) for name in names])


def test_it_compares_chooses_and_never_chooses_again(tiny, data, tmp_path, capsys, monkeypatch):
    choose, opened, decode = auto.choose, [], images.open_file

    def watched_choose(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(images, "open_file", lambda file, *rest: opened.append(file) or decode(file, *rest))
            return choose(*arguments)

    monkeypatch.setattr(auto, "choose", watched_choose)
    test = draw_set(tmp_path / "test", 2, seed=5)
    out = train(data, tmp_path / "out", f"{AUTO} --lr 1e-4 --hflip 0.5 --test-path {test}")
    err, chosen = capsys.readouterr().err, saved(out)["config"]
    assert "Skipped test_vit2: cannot fetch" in err and "avgmax" in err
    assert opened and all("/train/" in path for path in opened)
    assert (chosen["model"], chosen["lr"], chosen["epochs"], chosen["layer_decay"]) == (
        "vit_tiny_patch16_224",
        1e-4,
        2,
        0.85,
    )
    best = saved(out, "best.pth")
    timm.create_model(best["model_name"], num_classes=3, **best["model_kwargs"]).load_state_dict(best["model"])

    monkeypatch.setattr(auto, "choose", None)
    assert_same_run(out, train(data, tmp_path / "again", f"--config {out / 'config.yaml'}"))
    assert len(history(train(data, out, f"{AUTO} --lr 1e-4 --epochs 3"))) == 3


def test_given_options_bound_the_candidates(tiny, data, tmp_path):
    chosen = saved(train(data, tmp_path, f"{AUTO} --img-size 16 --crop-mode pad --freeze-backbone --no-aug"))["config"]
    assert (chosen["img_size"], chosen["crop_mode"], chosen["layer_decay"], chosen["aa"]) == (
        [16, 16],
        "pad",
        None,
        None,
    )


def test_without_any_candidate_it_says_so(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "CANDIDATES", auto.CANDIDATES[1:2])
    with pytest.raises(UserError, match="could try none"):
        train(data, tmp_path / "out", AUTO)
    assert not (tmp_path / "out").exists()


def merit(loss, model=auto.SMALL, epochs=10, score=70):
    return auto.Trial({"model": model, "epochs": epochs}, None, None, None, 0, score, loss).merit


def test_a_costlier_candidate_must_be_clearly_better():
    assert merit(0.6, epochs=3) < merit(1.0) < merit(0.8, epochs=3)


def test_the_resnet_wins_only_where_little_is_left_to_gain():
    assert merit(0.2, auto.DEFAULT, score=94) < merit(1.0) < merit(0.6, auto.DEFAULT, score=78)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real photos")
def test_the_real_dinov2_under_torchrun(tmp_path):
    """Downloads the models. Wrongly mapped weights would score about 50%."""
    flags = f"--data {SHARED / 'data/hymenoptera'} --output-dir {tmp_path} {AUTO} --epochs 1 --img-size 56"
    (tmp_path / "two.py").write_text(
        "import config, train\nfrom extras import auto\n"
        "auto.CANDIDATES = auto.CANDIDATES[:1]\ntrain.main(config.parse())"
    )
    run(tmp_path / "two.py", f"{flags} --crop-mode center --freeze-backbone --no-aug", 2, HF_HUB_OFFLINE="0")
    assert saved(tmp_path)["model_name"] == "vit_small_patch14_dinov2" and history(tmp_path)[0]["best_top1"] > 68


def test_plain_attention_gives_the_same_output_and_ends_with_the_epoch():
    model, inputs = timm.create_model(auto.SMALL, img_size=28, depth=1), torch.randn(2, 3, 28, 28)
    fused = model(inputs)
    with models.quickest_attention(model, auto.SMALL, torch.device("cpu"), torch.bfloat16):
        assert not model.blocks[0].attn.fused_attn and torch.allclose(model(inputs), fused, atol=1e-5)
    assert model.blocks[0].attn.fused_attn
