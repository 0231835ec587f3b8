"""The docs' code, as it stands there: each edit is applied to a copy of the scripts, and run."""

import json
import random
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import export
import train as train_script
from helpers import (
    ALWAYS_SAVE,
    ROOT,
    TINY,
    Killed,
    apply_edit,
    assert_same_run,
    copy_of_project,
    history,
    on_call,
    predict,
    raising,
    run,
    saved,
    tracked,
    train,
)
from listings import write
from plainfit.errors import UserError
from plainfit.training import augment, edits, loop


def blocks(page):
    return re.findall(r"```(?:python|yaml)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_every_edit_of_the_page_works(data, trained, tmp_path):
    copy_of_project(tmp_path)

    def insert(name, before, code, indent=""):
        text = (tmp_path / name).read_text()
        assert text.count(before) == 1
        (tmp_path / name).write_text(text.replace(before, textwrap.indent(code, indent) + before))

    _, focal_option, focal, kd_options, teacher, distillation, metric, source = blocks("editing.md")
    insert("default.yaml", "  patience:", focal_option + kd_options)
    insert("train.py", "def compute_loss", teacher)
    insert("train.py", "    return (losses * image_weights)", focal + distillation, "    ")
    insert("plainfit/data/sources.py", "import os\n", "import json\n")
    insert("plainfit/data/sources.py", "import re\n", "from plainfit.errors import read_text\n")
    insert("plainfit/data/sources.py", "    elif shards.is_shards(location)", source, "    ")
    insert("plainfit/scores/metrics.py", "    def confusion(", metric, "    ")  # the later definition wins
    insert("plainfit/options/options.py", '"balanced_accuracy", "macro_f1"', '"worst_recall", ')

    (tmp_path / "set.json").write_text(json.dumps({str(path): path.parent.name for path in data.glob("train/*/*")}))
    jobs = {
        "plain": "",
        "focal": "--focal-gamma 2 --eval-metric worst_recall",
        "taught": f"--teacher {trained} --kd-weight 1e-1",
        "listed": f"--data {tmp_path / 'set.json'}",
    }
    (tmp_path / "jobs.py").write_text(
        "import sys, config, train\nfor job in sys.argv[1:]: train.main(config.parse(job.split()))"
    )
    words = [f"'--data {data} {TINY} {flags} --output-dir {tmp_path / name}'" for name, flags in jobs.items()]
    run(tmp_path / "jobs.py", " ".join(words), PYTHONPATH="")
    losses = [history(tmp_path / name)[-1]["train_loss"] for name in jobs]
    assert len(set(losses)) == len(jobs) and history(tmp_path / "listed")[0]["train_images"] == 36
    assert 0 <= history(tmp_path / "focal")[-1]["test_worst_recall"] <= history(tmp_path / "focal")[-1]["test_top1"]
    assert losses[0] == pytest.approx(history(train(data, tmp_path / "unedited"))[-1]["train_loss"], rel=1e-4)


@pytest.mark.parametrize("view", ["", "--crop-mode squash --in-chans 1 --img-size 12 20"])
def test_the_recipe_for_onnx_callers(data, tmp_path, monkeypatch, capsys, view):
    monkeypatch.chdir(tmp_path)
    export.main(export.parse_args([str(train(data, tmp_path / "run", f"{TINY} {view}")), "model.onnx"]))
    recipe = {}
    exec(blocks("inference.md")[-1], recipe)
    Image.new("RGBA", (20, 30), (200, 50, 40, 60)).save("faint.png")
    for row in predict(capsys, "run", data / "val", "faint.png")[1]:
        assert recipe["predict"](row["path"]) == (row["label"], pytest.approx(row["probability"], abs=2e-3))


AUXILIARY = """
import config, timm, torch, train

class WithAuxiliaryHead(torch.nn.Sequential):
    def forward(self, images):
        pooled = images.mean((2, 3))
        return self[0](pooled) + self[1](pooled) if self.training else self[0](pooled)

@timm.models.register_model
def auxiliary(num_classes=3, **_):
    return WithAuxiliaryHead(torch.nn.Linear(3, num_classes), torch.nn.Linear(3, num_classes))

train.main(config.parse())
"""


def test_a_head_that_runs_only_in_training_learns_on_two_ranks(data, tmp_path):
    (tmp_path / "edited.py").write_text(AUXILIARY)
    flags = f"--data {data} {TINY} --model auxiliary --checkpoint-freq 1 --output-dir {tmp_path / 'out'}"
    run(tmp_path / "edited.py", flags, processes=2)
    first, second = (saved(tmp_path / "out", f"checkpoint000{epoch}.pth")["model"]["1.weight"] for epoch in (1, 2))
    assert not first.equal(second)


@pytest.mark.parametrize("flags", ["--batch-size 8", "--batch-size 1", "--freeze-backbone --no-aug"])
def test_a_batchs_rows_stay_in_step_with_its_labels(data, trained, tmp_path, monkeypatch, flags):
    copy, compute_loss, seen = shutil.copytree(data, tmp_path / "data"), train_script.compute_loss, set()
    (copy / "train/blue/blue0_0.png").write_text("broken")

    def checking(cfg, logits, labels, *others):
        batch = others[-1]
        assert (batch.rows // 15).tolist() == labels.tolist()
        seen.update(batch.rows[: batch.readable].tolist())
        return compute_loss(cfg, logits, labels, *others)

    monkeypatch.setattr(train_script, "compute_loss", checking)
    train(copy, tmp_path / "out", f"--init-checkpoint {trained} --epochs 1 --device cpu --find-copies false {flags}")
    assert seen == set(range(1, 45))


def test_unfreezing_in_mid_run_is_not_ignored(data, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "set_training", lambda model, *_: model.requires_grad_(True))
    with pytest.raises(UserError, match=r"features\.0\.weight.* not in the optimizer"):
        train(data, tmp_path, f"--init-checkpoint {trained} --freeze-backbone --device cpu")


@pytest.fixture(scope="module")
def unedited(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unedited")
    run("train.py", f"--data {data} {TINY} --output-dir {out}", processes=2)
    return out


HEADINGS = ["A transform", "Your own model", "A lower rate", "A schedule", "A tracker", "What changes", "A weight of"]


@pytest.mark.parametrize("heading", HEADINGS)
def test_the_short_edits_on_two_ranks_and_across_a_resume(data, unedited, tmp_path, heading):
    project, (own_model, *_) = copy_of_project(tmp_path), blocks("editing.md")
    flags = {"A schedule": "--sched linear"}.get(heading, "")
    if heading == "Your own model":
        flags = f"--model mynet --extra-import {write(tmp_path / 'lib/mynet.py', own_model)}"
    else:
        apply_edit(project, ROOT / "docs/editing.md", heading)
    job = f"'train --data {data} {TINY} {flags} --output-dir {tmp_path}"
    stop = {"PYTHONPATH": str(project), "FAULT": "term 1 4", "FAULT_MARK": str(tmp_path / "stopped")}
    run("tests/jobs.py", f"{job}/broken --workers 1'", processes=2, status=None, **stop)
    run("tests/jobs.py", f"{job}/broken' {job}/whole'", processes=2, **stop)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert (history(tmp_path / "whole") == history(unedited)) == (heading == "A tracker")
    if heading == "A tracker":
        for calls in tracked(project):
            losses = [figures["validation/loss"] for _, figures in calls if "validation/loss" in figures]
            assert losses == [line["test_loss"] for line in history(unedited)] and calls[-1][0] == 6
    if heading == "A lower rate":
        backbone, head = saved(tmp_path / "broken")["training"]["optimizer"]["param_groups"]
        assert backbone["lr"] == pytest.approx(head["lr"] / 10)
    if heading == "A weight of":
        assert abs(saved(tmp_path / "broken")["training"]["extra_state"]["scale"] - 1) > 0.01
    if heading == "A schedule":
        assert history(tmp_path / "whole")[0]["train_lr"] == pytest.approx(0.02 * (1 - (32 / 45 - 0.5) / 1.5))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_has_its_own_size_mixing_and_frozen_layers(data, tmp_path, monkeypatch, workers):
    plan = {1: {"img_size": 12, "freeze_backbone": True}, 2: {"img_size": [8, 20]}, 3: {"mixup": 0}}
    compute_loss, seen = train_script.compute_loss, set()

    def noting(cfg, logits, labels, targets, weights, inputs, run, batch):
        is_mixed, learns = bool(targets.max() < 1), next(run.model.parameters()).requires_grad
        seen.add((run.progress.epoch, *inputs.shape[2:], is_mixed, learns))
        return compute_loss(cfg, logits, labels, targets, weights, inputs, run, batch)

    monkeypatch.setattr(train_script, "begin_epoch", lambda run, epoch: plan[epoch])
    monkeypatch.setattr(train_script, "compute_loss", noting)
    train(data, tmp_path, f"{TINY} --img-size 16 --epochs 3 --mixup 8 --smoothing 0 --workers {workers}")
    assert {(epoch, *size, learns) for epoch, *size, _, learns in seen} == {
        (1, 12, 12, False),
        (2, 8, 20, True),
        (3, 16, 16, True),
    }
    assert {epoch for epoch, _, _, is_mixed, _ in seen if is_mixed} == {1, 2}
    assert saved(tmp_path)["preprocess"]["img_size"] == [16, 16]


@pytest.mark.parametrize(
    ("begin_epoch", "flags", "cause"),
    [
        (lambda run, epoch: {"opt": "sgd"}, "", "read only at the start"),
        (lambda run, epoch: run.extra_state.update(late=torch.ones(1)), "", "Do that in build_run"),
        (lambda run, epoch: {"image_size": 8}, "", "no option"),
        (lambda run, epoch: setattr(run.cfg, "mixup", 1), "", "Return the new values"),
        (lambda run, epoch: {"freeze_backbone": epoch == 1}, "--freeze-backbone", "not in the optimizer"),
    ],
)
def test_a_change_that_an_epoch_cannot_make_is_refused(data, trained, tmp_path, monkeypatch, begin_epoch, flags, cause):
    monkeypatch.setattr(train_script, "begin_epoch", begin_epoch)
    with pytest.raises(UserError, match=cause):
        train(data, tmp_path, f"--init-checkpoint {trained} --epochs 2 --workers 0 {flags}")


def with_extra_state(monkeypatch, make):
    build_run = train_script.build_run
    monkeypatch.setattr(
        train_script, "build_run", lambda *given: (run := build_run(*given), run.extra_state.update(make()))[0]
    )


def test_begin_epoch_acts_once_and_draws_alike_across_a_resume(data, tmp_path, monkeypatch):
    def begin_epoch(run, epoch):
        run.extra_state["margin"] += 1
        run.extra_state["queue"] = torch.cat([run.extra_state["queue"], torch.rand(1)])
        run.model.features[0].requires_grad_(epoch > 2)
        return {"img_size": random.randrange(8, 40), "freeze_backbone": epoch == 1}

    with_extra_state(monkeypatch, lambda: {"margin": torch.zeros(()), "queue": torch.zeros(0)})
    monkeypatch.setattr(train_script, "begin_epoch", begin_epoch)
    flags = f"{TINY} --epochs 3 --checkpoint-freq 1 {ALWAYS_SAVE}"
    whole = train(data, tmp_path / "whole", flags)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, train_script, "compute_loss", 9, raising(Killed()))
        train(data, tmp_path / "broken", flags)
    assert_same_run(whole, train(data, tmp_path / "broken", flags))
    states = [saved(tmp_path / name)["training"]["extra_state"] for name in ("whole", "broken")]
    torch.testing.assert_close(*states)
    first, second, third = (
        saved(whole, f"checkpoint000{epoch}.pth")["model"]["features.0.weight"] for epoch in (1, 2, 3)
    )
    assert states[0]["margin"] == 3 and first.equal(second) and not second.equal(third)


def test_an_optimizer_that_nothing_steps_is_refused(data, tmp_path, monkeypatch):
    scale, compute_loss = torch.nn.Parameter(torch.ones(())), train_script.compute_loss
    with_extra_state(monkeypatch, lambda: {"scale": scale, "its optimizer": torch.optim.SGD([scale])})
    monkeypatch.setattr(train_script, "compute_loss", lambda *given: scale * compute_loss(*given))
    with pytest.raises(UserError, match="does not step"):
        train(data, tmp_path)


def test_an_optimized_weight_outside_extra_state_is_refused(data, tmp_path, monkeypatch):
    def with_a_stray_weight(cfg, model, *_):
        return torch.optim.AdamW([*model.parameters(), torch.nn.Parameter(torch.ones(()))])

    monkeypatch.setattr(train_script, "build_optimizer", with_a_stray_weight)
    with pytest.raises(UserError, match="into extra_state"):
        train(data, tmp_path)
    assert not list(tmp_path.glob("*.pth"))


CENTRES = """
import config, torch, train
from plainfit.job import ranks
from plainfit.job.process import RANK

build_run, compute_loss = train.build_run, train.compute_loss

def with_centres(*given):
    run = build_run(*given)
    torch.manual_seed(RANK)
    run.extra_state["centres"] = centres = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    run.optimizer.add_param_group({"params": list(centres.parameters())})
    return run

def through_centres(cfg, logits, *others):
    centres = others[-2].extra_state["centres"]
    torch.testing.assert_close(*ranks.gather(centres.state_dict()), rtol=0, atol=0)
    return compute_loss(cfg, centres(logits), *others)

train.build_run, train.compute_loss = with_centres, through_centres
train.main(config.parse())
"""


def test_extra_state_is_equal_on_all_ranks_at_every_step(data, tmp_path):
    (tmp_path / "edited.py").write_text(CENTRES)
    run(tmp_path / "edited.py", f"--data {data} {TINY} --output-dir {tmp_path / 'out'}", processes=2)
    assert saved(tmp_path / "out")["training"]["extra_state"]["centres"]["1.num_batches_tracked"] == 6
    with pytest.raises(UserError, match="extra_state"):
        train(data, tmp_path / "out", f"{TINY} --epochs 3")


@pytest.mark.parametrize("layer", ["nn.LazyLinear(num_classes)", "nn.utils.weight_norm(nn.Linear(192, num_classes))"])
def test_lazy_layers_and_weight_norm(data, tmp_path, layer):
    source = blocks("editing.md")[0].replace("nn.Linear(64 * in_chans, num_classes)", layer)
    flags = f"--extra-import {write(tmp_path / 'mynet.py', source)}"
    jobs = f"'train --data {data} {TINY} --model mynet --ema {flags} --output-dir {tmp_path / 'out'}'"
    out = run("tests/jobs.py", f"{jobs} 'evaluate {tmp_path / 'out'} {data} --json {flags}'")[0]
    assert json.loads(out)["top1"] == saved(tmp_path / "out", "best.pth")["scores"]["top1"]


def test_a_model_in_the_users_file(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("my lib/layers.py", blocks("editing.md")[0].replace("@register_model", "").replace("mynet", "layers"))
    lines = ["import timm, layers", "@timm.models.register_model", "def mynet(**given): return layers.layers(**given)"]
    write("my lib/config.py", *lines), write("configs/x.yaml", "ExtraImport: ../my lib/config.py", "model: mynet")
    err = run("train.py", f"--config configs/x.yaml --data {data} --img-size 16 --epochs 1 --output-dir out")[1]
    assert "as one from scratch" in err and saved(Path("out"))["config"]["lr"] == 1e-3

    for script, words in {"predict.py": data / "val", "evaluate.py": data, "export.py": "m.onnx"}.items():
        advice = run(script, f"out {words}", status=1)[1].rpartition("add ")[2]
        assert advice == f"--extra-import '{tmp_path}/my lib/config.py'\n"
        run(script, f"out {words} {advice}")
    layers = Path("my lib/layers.py").read_text()
    write("my lib/layers.py", layers.replace("nn.AdaptiveAvgPool2d", "nn.AdaptiveMaxPool2d"))
    assert "with another 'mynet'" in run("evaluate.py", f"out {data} {advice}", status=1)[1]
    write("my lib/layers.py", layers, "")
    run("train.py", "--config out/config.yaml --init-checkpoint out --freeze-backbone --output-dir again")
    write("app.py", "import plainfit", "print(plainfit.load('out', extra_import='my lib/config.py').classes)")
    assert "'green'" in run(tmp_path / "app.py", "")[0]


class Albumentations:
    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, image):
        return {"image": np.rot90(image, self.generator.integers(4))[:12]}


@pytest.mark.parametrize("transform", [Albumentations(), transforms.PILToTensor(), lambda image: image.convert("L")])
@pytest.mark.parametrize("flags", ["", "--freeze-backbone --no-aug"])
def test_a_transform_is_never_passed_over(data, trained, tmp_path, monkeypatch, transform, flags):
    calls, apply = [], augment.OwnTransform.__call__
    monkeypatch.setattr(train_script, "own_transform", lambda cfg: transform)
    monkeypatch.setattr(augment.OwnTransform, "__call__", lambda *given: calls.append(given[2]) or apply(*given))
    train(data, tmp_path, f"--init-checkpoint {trained} --epochs 1 --workers 0 {flags}")
    assert len(set(calls)) == 45 + augment.TRIAL_SEEDS


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_each_image_has_draws_of_its_own(data, tmp_path, monkeypatch, draw):
    draws = []
    monkeypatch.setattr(train_script, "own_transform", lambda cfg: lambda image: draws.append(draw()) or image)
    train(data, tmp_path, f"{TINY} --epochs 1 --workers 0")
    assert len(set(draws)) == 45 + augment.TRIAL_SEEDS


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (transforms.ToTensor(), "Drop ToTensor and Normalize"),
        (lambda image: image.rotate(np.random.default_rng().uniform(0, 90)), "a generator of its own"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(data, tmp_path, monkeypatch, transform, cause):
    monkeypatch.setattr(train_script, "own_transform", lambda cfg: transform)
    with pytest.raises(UserError, match=cause):
        train(data, tmp_path)


def test_a_schedule_that_would_be_ignored_is_refused(data, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="sched must be one of cosine, step, constant, not 'linear'"):
        train(data, tmp_path, f"{TINY} --sched linear")
    build = train_script.build_optimizer
    monkeypatch.setattr(
        train_script, "build_optimizer", lambda *given: torch.optim.lr_scheduler.StepLR(build(*given), 1).optimizer
    )
    with pytest.raises(UserError, match="overwrite your scheduler"):
        train(data, tmp_path)


def test_a_rate_that_something_else_has_set_is_not_overwritten():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)
    edits.set_rates(optimizer, 0.2), edits.set_rates(optimizer, 0.3)
    optimizer.param_groups[0]["lr"] /= 10  # as ReduceLROnPlateau does
    with pytest.raises(UserError, match="overwrite your scheduler"):
        edits.set_rates(optimizer, 0.3)


def test_edits_that_would_be_undone_are_refused(data, plain, tmp_path, monkeypatch, capsys):
    build = train_script.build_optimizer
    monkeypatch.setattr(train_script, "build_optimizer", lambda cfg, model, *_: torch.optim.AdamW(model.parameters()))
    with pytest.raises(UserError, match="other parameter groups"):
        train(data, shutil.copytree(plain, tmp_path / "resumed"), f"{TINY} --epochs 3")
    train(data, tmp_path / "decayed", f"{TINY} --layer-decay 0.5")
    assert "layer_decay has no effect" in capsys.readouterr().err

    def with_another_layer(cfg, model, *rest):
        model.drop = torch.nn.Tanh()
        return build(cfg, model, *rest)

    monkeypatch.setattr(train_script, "build_optimizer", with_another_layer)
    with pytest.raises(UserError, match="has changed the model's layers"):
        train(data, tmp_path / "changed")
