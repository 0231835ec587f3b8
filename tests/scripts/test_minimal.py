"""minimal/ against the root, and the edits of its README."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import export
from helpers import apply_edit, contents, draw_set, evaluate, history, load, predict, run, saved, scene, tracked, train
from listings import write
from minimal_jobs import FOLDER, MINIMAL, run_minimal
from plainfit.errors import UserError

EVENTFUL = f"{MINIMAL} --batch-size 5 --mixup 0.4 --cutmix 1 --aa rand-m5 --ema --epochs 3"
# A transformer has no BatchNorm, so which rank an image goes to does not matter.
ONE_BATCH = {"model": "test_vit", "pretrained": False, "img_size": 32, "no_aug": True, "amp": False, "device": "cpu"}
ONE_BATCH |= {"workers": 0, "epochs": 4, "opt": "sgd", "lr": 0.05}
OWN_FLAGS = {"root": " --crop-mode center", "minimal": ""}
SETTINGS = [
    {},
    {"opt": "adamw", "lr": 1e-4, "weight_decay": 5},
    {"warmup_epochs": 2.5},
    {"weight_decay": 0.5},
    {"smoothing": 0.3},
    {"clip_grad": 0.1},
    {"ema": True, "ema_decay": 0.45},
]


def assert_same_bits(one, other):
    assert history(one) == history(other)
    for name in ("checkpoint.pth", "best.pth"):
        torch.testing.assert_close(saved(one, name)["model"], saved(other, name)["model"], rtol=0, atol=0)


def exits(err):
    return re.findall(r"(?m)^exit: (.*)", err)


def test_it_stays_short():
    lines = {file.name: len(file.read_text().splitlines()) for file in FOLDER.glob("*.py")}
    assert len(lines) == 6 and sum(lines.values()) <= 900 and lines["train.py"] <= 336


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_versions_learn_the_same_weights(tmp_path, ranks):
    data = tmp_path / "data"
    for path in [*draw_set(data / "train", 15).glob("*/*"), *draw_set(data / "val", 2, seed=1).glob("*/*")]:
        Image.open(path).resize((33, 33)).save(path)  # neither version resamples these, which could round a pixel
    jobs = {"root": [], "minimal": []}
    for number, setting in enumerate(SETTINGS):
        file = tmp_path / f"{number}.yaml"
        options = ONE_BATCH | setting | {"data": str(data), "batch_size": 46 // ranks}
        file.write_text(json.dumps({"TrainerConfig": options}))
        for version, of_version in jobs.items():
            of_version.append(f"train --config {file} --output-dir {tmp_path / version}{number}{OWN_FLAGS[version]}")
    run_minimal(*jobs["minimal"], processes=2 * (ranks > 1))
    run("tests/jobs.py", shlex.join(jobs["root"]), processes=2 * (ranks > 1))

    plain = saved(tmp_path / "root0")["model"]
    for number in range(len(SETTINGS)):
        root, minimal = (tmp_path / f"{version}{number}" for version in jobs)
        weights = saved(root)["model"]
        torch.testing.assert_close(saved(minimal)["model"], weights, rtol=0, atol=1e-5)
        assert not number or max((weights[name] - plain[name]).abs().max() for name in plain) > 1e-3
        for ours, theirs in zip(history(minimal), history(root), strict=True):
            assert ours == pytest.approx({key: theirs[key] for key in ours}, rel=1e-4)


def test_a_run_that_dies_anywhere_resumes_to_the_same_bits(data, tmp_path):
    job = f"train --data {data} {EVENTFUL} --output-dir {tmp_path}"
    jobs = [f"{job}/whole"]
    for rename in (1, 2, 3, 5):
        jobs += [f"die {rename}", f"{job}/{rename}", f"{job}/{rename} --workers {rename // 5}"]
    assert exits(run_minimal(*jobs)[1]) == ["died"] * 4
    for rename in (1, 2, 3, 5):
        assert_same_bits(tmp_path / "whole", tmp_path / str(rename))


def test_three_ranks_resume_exactly_and_count_each_image_once(data, tmp_path, capsys):
    copy = shutil.copytree(data / "train", tmp_path / "data/train").parent
    draw_set(copy / "val", 1, colours={"red": (200, 50, 40), "blue": (40, 60, 200)}, seed=7)  # one rank gets none
    job = f"train --data {copy} {EVENTFUL} --warmup-epochs 3 --output-dir {tmp_path}"  # the rate ignores --epochs
    scoring = f"evaluate {tmp_path / 'whole'} {data}/val --json"
    out, _ = run_minimal(f"{job}/whole", f"{job}/broken --epochs 1", f"{job}/broken", scoring, processes=3)
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    last = evaluate(capsys, tmp_path / "whole/checkpoint.pth", copy)
    assert last["loss"] == pytest.approx(history(tmp_path / "whole")[-1]["test_loss"], abs=1e-3)
    assert json.loads(out)["count"] == 15


def test_models_go_both_ways_and_runs_do_not(data, tmp_path, capsys):
    photos, minimal = shutil.copytree(data / "val", tmp_path / "photos"), tmp_path / "minimal"
    turned = Image.Exif()
    turned[0x0112] = 6
    scene(0, (900, 500)).save(photos / "red/large.jpg", exif=turned)
    Image.new("RGBA", (20, 30), (200, 50, 40, 60)).save(photos / "red/faint.png")
    (photos / "red/broken.png").write_text("x")
    root = train(data, tmp_path / "root", MINIMAL)
    grey = train(data, tmp_path / "grey", f"{MINIMAL} --model test_vit --in-chans 1 --crop-mode squash --epochs 1")
    before, job = contents(root), f"train --data {data} {MINIMAL} --output-dir"
    jobs = [f"{job} {minimal}", f"{job} {root}", f"evaluate {root} {photos} --json"]
    out, err = run_minimal(*jobs, *(f"predict {folder} {photos}" for folder in (minimal, root, grey)))
    assert "cannot resume" in exits(err)[0] and exits(err)[1:] == ["1"] * 3 and contents(root) == before

    scores, *tables = out.split("path,label,probability,error\n")
    for folder, table in zip((minimal, root, grey), tables, strict=True):
        for ours, theirs in zip(csv.reader(table.splitlines()), predict(capsys, folder, photos)[1], strict=True):
            assert (ours[0], ours[1] or None, bool(ours[3])) == (theirs["path"], theirs["label"], bool(theirs["error"]))
            assert float(ours[2] or 0) == pytest.approx(theirs["probability"] or 0, abs=5e-3)
    scores, expected = json.loads(scores), evaluate(capsys, root, photos)
    assert (scores["count"], scores["top1"]) == (17, pytest.approx(expected["top1"]))
    for name, row in scores["per_class"].items():
        assert row == pytest.approx({key: expected["per_class"][name][key] for key in row})

    before = contents(minimal)
    with pytest.raises(UserError, match=r"minimal/train\.py"):
        train(data, minimal, MINIMAL)
    assert contents(minimal) == before
    assert load(minimal, "cpu").predict(photos / "red/red1_0.png")[0] == "red"
    export.main(export.parse_args([str(minimal), str(tmp_path / "model.onnx")]))
    assert evaluate(capsys, tmp_path / "model.onnx", data)["top1"] == 100
    assert history(train(data, tmp_path / "next", f"--init-checkpoint {minimal} --epochs 1"))[0]["test_top1"] == 100


def test_each_mistake_gets_one_message(data, trained, tmp_path):
    copy = shutil.copytree(data / "train", tmp_path / "data")
    (copy / "red/broken.png").write_text("x")
    other = draw_set(tmp_path / "other", 5, colours={"a": (0, 0, 0), "b": (9, 9, 9)})
    (tmp_path / "x.yaml").write_text("\ufeffepochs: 1\r\nlr: 1e-3\r\nepoch: 2\r\n")
    job = f"train --data {copy} {MINIMAL} --epochs 1 --output-dir {tmp_path / 'out'}"
    mistakes = {
        f"{job} --config {tmp_path / 'x.yaml'}": "unknown option 'epoch'",
        f"{job} --batch-size 0": "batch_size cannot be",
        f"{job} --data nowhere": "nowhere is missing",
        f"{job} --data {other}": "has classes ['blue', 'green', 'red'], not ['a', 'b']",
        f"{job} --lr 1": "has lr 0.01, not 1.0",
        f"{job} --model resnet0": "unknown model",
        f"{job} --opt typo_adamw": "unknown optimizer",
        f"{job}2 --opt sgd --lr 1e30": "the loss became nan",
        f"evaluate {tmp_path / 'out'} {other}": "['a', 'b'] are not among the model's",
        f"evaluate {tmp_path / 'x.yaml'} {other}": "cannot open the checkpoint",
        f"predict {trained} {other}": "not a run of a plain timm model",
    }
    err = run_minimal(job, *mistakes)[1]
    for message, expected in zip(exits(err), mistakes.values(), strict=True):
        assert expected in message
    assert "37 training and 9 validation images" in err and f"Skipped {copy / 'red/broken.png'}" in err
    assert not list((tmp_path / "out2").iterdir())


def edited_copy(folder, heading):
    return apply_edit(shutil.copytree(FOLDER, folder), FOLDER / "README.md", heading)


def changed_copy(folder, old, new):
    file = shutil.copytree(FOLDER, folder, dirs_exist_ok=True) / "train.py"
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))
    return folder


@pytest.fixture(scope="module")
def unedited(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unedited")
    run_minimal(f"train --data {data} {MINIMAL} --epochs 3 --output-dir {out}", processes=2)
    return out


@pytest.mark.parametrize("heading", ["A rotation", "A model of", "A lower rate", "A linear schedule", "A tracker"])
def test_the_short_edits_on_two_ranks_and_across_a_resume(data, unedited, tmp_path, heading):
    folder = edited_copy(tmp_path / "edited", heading)
    job = f"train --data {data} {MINIMAL} {'--model mynet' * ('model' in heading)} --epochs 3 --output-dir {tmp_path}"
    run_minimal(f"{job}/whole", "stop 2", f"{job}/broken", folder=folder, processes=2)
    assert len(history(tmp_path / "broken")) == 1
    out, _ = run_minimal(f"{job}/broken", f"evaluate {tmp_path}/broken {data} --json", folder=folder, processes=2)
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert (history(tmp_path / "whole") == history(unedited)) == (heading == "A tracker")
    assert json.loads(out)["top1"] == max(line["test_top1"] for line in history(tmp_path / "whole"))
    if heading == "A tracker":
        assert tracked(folder) == [[[line["epoch"], line] for line in history(unedited)]] * 2
    if heading == "A lower rate":
        backbone, head = saved(tmp_path / "broken")["minimal"]["states"]["optimizer"]["param_groups"]
        assert backbone["lr"] == pytest.approx(head["lr"] / 10)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("is_training=True, normalize=False", "is_training=True", "Drop ToTensor and Normalize"),
        ("    ema = Model", "    torch.optim.lr_scheduler.StepLR(optimizer, 1)\n    ema = Model", "Edit learning_rate"),
        ("    return {}\n", "    return {'opt': 'sgd'}\n", "begin_epoch cannot change opt"),
        ("    ema = Model", "    optimizer.add_param_group({'params': torch.ones(1)})\n    ema = Model", "extra_state"),
        ("    model.to(device)\n", "    model.to(device).act1 = nn.Tanh()\n", "Make every change to it there"),
        ("    model.to(device)\n", "    model.to(device).extra = nn.Linear(1, 1)\n", "does not fit what build_model"),
    ],
)
def test_an_edit_that_cannot_work_stops_with_a_sentence(data, tmp_path, old, new, cause):
    jobs = [f"train --data {data} {MINIMAL} --epochs 1 --output-dir {tmp_path}/out", f"predict {tmp_path}/out {data}"]
    assert cause in exits(run_minimal(*jobs, folder=changed_copy(tmp_path / "edited", old, new))[1])[0]


def test_a_changed_model_is_built_alike_everywhere(data, tmp_path):
    line, out = '    del preprocess["input_size"]\n', tmp_path / "out"
    folder = changed_copy(tmp_path / "edited", line, line + "    model.act1 = nn.Tanh()\n")
    jobs = [f"train --data {data} {MINIMAL} --epochs 1 --output-dir {out}", f"evaluate {out} {data} --json"]
    assert json.loads(run_minimal(*jobs, folder=folder)[0])["loss"] == pytest.approx(history(out)[0]["test_loss"])
    with pytest.raises(UserError, match="builds its model differently"):
        load(out, "cpu")


def test_a_run_knows_its_images_and_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photos, splits = draw_set(Path("photos"), 4), {"training_set": (0, 0, 0), "test_set": (9, 9, 9)}
    (photos / "red/linked").symlink_to(draw_set(tmp_path / "disk", 5, seed=1) / "red")
    (photos / "red/loop").symlink_to(tmp_path)
    other = shutil.copytree(photos, "other", symlinks=True)
    scene(0).save(f"{other}/blue/blue0_0.png"), scene(1).save(f"{other}/blue/blue0_1.png")
    write("a.yaml", "epochs: 1"), write("b.yaml", "data: photos", "epochs: 5")
    write("x.yaml", "ImportConfig: {TrainerConfig: a.yaml, DatasetConfig: b.yaml}")
    job = f"train --config x.yaml {MINIMAL.replace('--epochs 6', '')} --output-dir out"
    again = "train --config out/config.yaml --output-dir again --device cpu --amp false --workers 0"
    mistakes = [f"{job} --data other", f"{job}2 --data {draw_set(Path('splits'), 5, colours=splits)}", f"{job}3 --aa x"]
    out, err = run_minimal(job, again, "evaluate out photos --json", *mistakes)
    assert "13 training and 4 validation images. Classes: blue, green, red" in err and "They are left out" in err
    assert json.loads(out)["count"] == evaluate(capsys, "out", photos)["count"] == 4
    assert len(history(Path("out"))) == 1 and history(Path("again")) == history(Path("out"))
    for message, cause in zip(
        exits(err), ["checksum of images", "look like splits", "a policy of timm's"], strict=True
    ):
        assert cause in message


def test_the_edit_for_a_second_head(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train/blue/broken.png").write_text("x")
    side_labels = {path.name: int(path.parent.name == "red") for path in copy.glob("train/*/*")}
    (tmp_path / "side_labels.json").write_text(json.dumps(side_labels))
    job = f"train --data data {MINIMAL} --mixup 0.2 --ema --output-dir out"
    run_minimal(job, f"{job} --epochs 10", folder=edited_copy(tmp_path / "edited", "A second head"), processes=2)
    assert len(history(tmp_path / "out")) == 10
    assert json.loads(run_minimal(f"evaluate out {data} --json", folder=tmp_path / "edited")[0])["top1"] == 100

    content = saved(tmp_path / "out")
    states = content["minimal"]["states"]["ema"]
    torch.save(content | {"model": {k: v for k, v in content["model"].items() if "side" not in k}}, "main_head.pth")
    predict(capsys, "main_head.pth", data / "val", "--embeddings", "x.npz")
    features = torch.from_numpy(np.load("x.npz")["features"])
    side_logits = features @ states["module.side_head.weight"].T + states["module.side_head.bias"]
    assert side_logits.argmax(1).tolist() == [0] * 10 + [1] * 5


def test_the_edit_for_unfreezing(data, tmp_path):
    job = f"train --data {data} {MINIMAL} --output-dir {tmp_path}"
    jobs = [f"{job}/1 --epochs 1", f"{job}/2 --epochs 2", f"{job}/3 --epochs 3"]
    run_minimal(*jobs, folder=edited_copy(tmp_path / "edited", "Unfreezing"), processes=2)
    first, second, third = (saved(tmp_path / name)["model"] for name in "123")
    assert [name for name in first if not first[name].equal(second[name])] == ["fc.weight", "fc.bias"]
    assert not any(first[name].equal(third[name]) for name in ("conv1.0.weight", "bn1.running_mean"))


@pytest.mark.parametrize("heading", ["Unfreezing", "A weight of", "Sharpness"])
def test_an_edit_of_the_loop_on_two_ranks_and_across_a_resume(data, tmp_path, heading):
    job = f"train --data {data} {MINIMAL} --epochs 3 --mixup 1 --output-dir {tmp_path}"
    folder = edited_copy(tmp_path / "edited", heading)
    run_minimal(f"{job}/whole", "stop 3", f"{job}/broken", folder=folder, processes=2)
    err = run_minimal(f"{job}/broken", f"{job}/broken --epochs 2", folder=folder, processes=2)[1]
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert "has done 3 epochs" in exits(err)[0]
    if heading == "A weight of":
        assert abs(saved(tmp_path / "broken")["minimal"]["extra_state"]["scale"] - 1) > 0.001


def test_the_loss_leaves_its_batch_alone(data, tmp_path):
    line = '            batch_loss = compute_loss(cfg, network, batch) * len(batch["image"])\n'
    twice = '            assert torch.equal(batch_loss, compute_loss(cfg, network, batch) * len(batch["image"]))\n'
    job = f"train --data {data} {MINIMAL} --epochs 1 --mixup 1 --cutmix 1 --output-dir {tmp_path}/out"
    run_minimal(job, folder=changed_copy(tmp_path / "edited", line, line + twice))
    assert len(history(tmp_path / "out")) == 1


def test_the_edit_for_a_regression_target(data, tmp_path):
    amounts = {str(path): {"blue": -1, "green": 0, "red": 1}[path.parent.name] for path in data.glob("*/*/*")}
    (tmp_path / "set.json").write_text(json.dumps(dict(sorted(amounts.items()))))
    folder, out = edited_copy(tmp_path / "edited", "A regression"), tmp_path / "out"
    run_minimal(
        f"train --data {tmp_path}/set.json {MINIMAL} --epochs 12 --output-dir {out}", folder=folder, processes=2
    )
    rows = list(csv.DictReader(run(folder / "predict.py", f"{out} {data}", PYTHONPATH="")[0].splitlines()))
    assert len(rows) == 60 and np.mean([abs(float(row["amount"]) - amounts[row["path"]]) for row in rows]) < 0.25


def test_the_analyzer_gives_a_verdict_on_a_copy_under_torchrun(data, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    flags = f"--data {data} {MINIMAL} --batch-size 3 --epochs 2 --output-dir {tmp_path / 'out'} --profile true"
    (tmp_path / "log").write_text(run(folder / "train.py", flags, processes=2, PYTHONPATH="")[1])
    found = json.loads(run("analyze_profile.py", f"{tmp_path / 'log'} --json")[0])
    assert found["run"]["verdict"]["kind"] and found["run"]["world_size"] == 2 and found["run"]["images_per_s"] > 0
    assert found["ops"]["train"]["forward"]["count"] == 2 * 2 * 8


def test_a_test_folder_validates_only_in_a_run_that_began_so(tmp_path):
    draw_set(tmp_path / "data/train", 5), draw_set(tmp_path / "data/test", 2, seed=1)
    job = f"train --data {tmp_path / 'data'} {MINIMAL} --output-dir {tmp_path}"
    err = run_minimal(f"{job}/new --epochs 1", f"{job}/old --epochs 1 --val-split test --hflip 0.5")[1]
    assert re.findall(r"(\d+) training and (\d+) validation", err) == [("12", "3"), ("15", "6")]
    content = saved(tmp_path / "old")
    del content["minimal"]["setup"]["val_split"]  # as the last release stored it
    torch.save(content, tmp_path / "old/checkpoint.pth")
    err = run_minimal(f"{job}/old --epochs 2", f"{job}/old --epochs 3")[1]
    assert err.count("15 training and 6 validation") == 2 and len(history(tmp_path / "old")) == 3
    assert saved(tmp_path / "old")["minimal"]["setup"]["hflip"] == 0.5
