import os
import subprocess
import sys

import pytest
from torch.distributed.run import get_args_parser

import config
import evaluate
from helpers import ROOT, copy_of_project, options
from plainfit.errors import UserError
from plainfit.options import arguments
from plainfit.options.options import DEFAULT_TEXT, DEFAULTS, idle_options, to_yaml


def from_file(tmp_path, text, flags=""):
    (tmp_path / "x.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return options(f"--config {tmp_path / 'x.yaml'} {flags}")


def test_later_wins(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yaml").write_text(
        "ImportConfig: {ModelConfig: b.yaml}\nTrainerConfig: {lr: 1, epochs: 3, patience: 4}"
    )
    (tmp_path / "sub/b.yaml").write_text("drop: 0.5\npatience: 9\nExtraEnv: {A: 1}")
    text = "ImportConfig:\n  TrainerConfig: sub/a.yaml\nlr: 2\nTrainerConfig:\n  epochs: 5\n"
    text += "ExtraEnv: {B: no}\nExtraPath: [lib]"
    cfg = from_file(tmp_path, text, "--lr 3")
    assert (cfg.lr, cfg.epochs, cfg.patience, cfg.drop, cfg.batch_size) == (3, 5, 4, 0.5, 32)
    assert (cfg.ExtraEnv, cfg.ExtraPath) == ({"A": "1", "B": "no"}, [str(tmp_path / "lib")])


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("", "epochs", 10),
        ("TrainerConfig:\n# nothing\n", "epochs", 10),
        ("lr: 1e-3", "lr", 0.001),
        ("seed: 0", "seed", 0),
        ("seed: 010", "seed", 10),
        ("epochs: '7'", "epochs", 7),
        ("\ufeffema: Yes\r\nlr: 1\r\n", "ema", True),
        ("TrainerConfig:\n\tepochs:\t3", "epochs", 3),
        ("Batch-Size: 4", "batch_size", 4),
        ("val_split: no", "val_split", "no"),
        ("output_dir: runs\\new", "output_dir", os.path.join("runs", "new")),
        ("img_size: 32x48", "img_size", [32, 48]),
        ("crop_mode: Centre", "crop_mode", "center"),
        ("opt_kwargs: {eps: 1e-6, betas: [0.9, 0.95]}", "opt_kwargs", {"eps": 1e-6, "betas": [0.9, 0.95]}),
    ],
)
def test_files_as_people_type_them(tmp_path, text, key, value):
    assert getattr(from_file(tmp_path, text), key) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbatchsize: 3", "line 2.*Did you mean 'batch_size'"),
        ("TrainerConfg:\n  lr: 1", "Did you mean 'TrainerConfig'"),
        ("lr: 1\nlr: 2", "line 2.*twice"),
        ("lr: 1\nTrainerConfig:\n  lr: 2", "line 3.*twice"),
        ("lr: 0", "above 0"),
        ("lr: 0,001", "line 1.*number"),
        ("lr: .nan", "number"),
        ("epochs: 2.5", "whole number"),
        ("ema: maybe", "true, false"),
        ("scale: [1, 0.5]", "smaller first"),
        ('output_dir: "C:\\new\\table"', "line 1.*single quotes"),
        ('seed: 1\noutput_dir: "C:\\Users\\me"', "line 2.*single quotes"),
        ("- a\n- b", "key: value"),
        ("ImportConfig: {BaseConfig: x.yaml}", "imports itself"),
        ("ImportConfig: {BaseConfig: gone.yaml}", "gone.yaml"),
        ("lr: 1".encode("utf-16"), "not UTF-8"),
        ("weight_decay: -1", "at least 0"),
        ("folds: 3\nfold: 4", "one of 1 to folds"),
        ("val_fraction: 0\npatience: 2", "needs a validation split"),
        ("multi_label: true\nbalance: sampling", "does not work with"),
        ("eval_metric: map", "needs multi_label"),
        ("model: auto\npretrained: false", "compares pretrained"),
        ("label_pattern: abc", "a group in brackets"),
        ("aug_splits: 2", "views that differ"),
        ("aug_splits: 2\naa: v0\nmixup: 1", "loss of its own"),
        ("freeze_backbone: true\npretrained: false", "random weights"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        from_file(tmp_path, text)


def test_flags():
    cfg = options(
        "--batch_size 4 --ema --scale 0.5 1 --ratio [1,2] --aa none --model-kwargs depth=2 widths=[1,2] act=gelu"
    )
    assert (cfg.batch_size, cfg.ema, cfg.scale, cfg.ratio, cfg.aa) == (4, True, [0.5, 1], [1, 2], None)
    assert cfg.model_kwargs == {"depth": 2, "widths": [1, 2], "act": "gelu"}
    with pytest.raises(UserError, match="Did you mean '--epochs'"):
        options("--epoch 3")


def test_saved_options_read_back(tmp_path):
    cfg = options("--lr 1e-7 --val-split no --img-size 8 9 --opt-kwargs eps=1e-9 name=no5 --amp true --clip-grad 1")
    assert from_file(tmp_path, to_yaml(cfg)) == cfg


def test_switched_off_options_are_pointed_out():
    assert idle_options(options("--ema-decay 0.5")) == {"ema_decay": "without ema"}
    assert idle_options(options("--ema-decay 0.5 --ema")) == {}
    assert idle_options(options("--bce-loss --bce-target-thresh 0.2")) == {
        "bce_target_thresh": "without mixing or smoothing"
    }


def test_every_flag_survives_torchrun():
    keys = [*DEFAULTS, "config", *vars(evaluate.parse_args(["model", "data"]))]
    for flag in map(arguments.flag, keys):
        assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [flag, "1"]


@pytest.mark.parametrize(
    "words", ["train.py --help", "train.py --lr x", "evaluate.py -h", "predict.py -h", "export.py -h"]
)
def test_help_and_mistakes_answer_before_torch_is_imported(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *words.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert "| yaml" in done.stderr.replace("  ", "").replace("|yaml", "| yaml")
    assert " torch\n" not in done.stderr and "Traceback" not in done.stderr
    assert "usage:" in done.stdout or (done.returncode == 1 and "error: --lr: lr must be" in done.stderr)


def test_extras_are_applied(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setenv("PLAINFIT_TEST", "")
    config.apply_extras(from_file(tmp_path, "ExtraPath: lib\nExtraEnv: {PLAINFIT_TEST: 5}"))
    assert (sys.path, os.environ["PLAINFIT_TEST"]) == ([str(tmp_path / "lib")], "5")


@pytest.mark.parametrize(
    ("line", "words", "default", "given"),
    [
        ("1e-3", "2", 0.001, 2.0),
        ("null", "2", None, 2),
        ("null", "1e-3", None, 0.001),
        ("null", "runs/big", None, "runs/big"),
        ("[2, 4]", "1 3 5", [2, 4], [1, 3, 5]),
        ("[2, 4]", "[1,3]", [2, 4], [1, 3]),
        ("[]", "1", [], [1]),
        ("[0.5]", "-1 -1e-2", [0.5], [-1.0, -0.01]),
        ("-0.5", "-0.25", -0.5, -0.25),
    ],
)
def test_a_new_line_in_the_defaults_makes_an_option(tmp_path, line, words, default, given):
    (copy_of_project(tmp_path) / "default.yaml").write_text(f"{DEFAULT_TEXT}  novel: {line}  # help\n")
    program = """import config, pathlib
from plainfit.options.options import DEFAULTS, to_yaml
cfg = config.parse()
pathlib.Path("x.yaml").write_text(to_yaml(cfg))
print([DEFAULTS["novel"], cfg.novel, config.parse(["--config", "x.yaml"]).novel])"""
    launch = [sys.executable, "-c", program, "--data", "x", "--novel", *words.split()]
    assert subprocess.check_output(launch, cwd=tmp_path, text=True).strip() == repr([default, given, given])


def test_a_comma_in_an_environment_value(tmp_path):
    with pytest.raises(UserError, match="quote it, as in '0,1'"):
        from_file(tmp_path, "ExtraEnv: {GPUS: 0,1}")
    for text in ("ExtraEnv: {GPUS: [0, 1]}", "ExtraEnv: {GPUS: '0,1'}", "ExtraEnv:\n  GPUS: 0,1"):
        assert from_file(tmp_path, text).ExtraEnv == {"GPUS": "0,1"}


@pytest.mark.parametrize(
    "text",
    [
        "model_kwargs: &a {x: *a}",
        "model_kwargs: " + "[" * 2000 + "]" * 2000,
        "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 9)),
        "a0: &a0 1\n" + "".join(f"a{i}: &a{i} [[[[*a{i - 1}]]]]\n" for i in range(1, 300)),
    ],
    ids=["itself", "deep", "wide", "chained"],
)
def test_yaml_without_end_is_refused(tmp_path, text):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(UserError, match=r"refers to itself|over the limits"):
        options(f"--config {tmp_path / 'x.yaml'}")


def test_imports_that_fan_out_are_refused(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.yaml").write_text(
            f"ImportConfig: {{BaseConfig: {number + 1}.yaml, ModelConfig: {number + 1}.yaml}}" * (number < 29)
        )
    with pytest.raises(UserError, match="over 100 times"):
        options(f"--config {tmp_path / '0.yaml'}")


def test_the_file_named_for_a_keys_section_wins(tmp_path):
    (tmp_path / "a.yaml").write_text("epochs: 2\nhflip: 0.1\nseed: 1\nExtraImport: a.py")
    (tmp_path / "b.yaml").write_text("epochs: 3\nhflip: 0.2\nseed: 2")
    forms = {"{TrainerConfig: a.yaml, DatasetConfig: b.yaml}": (2, 0.2, 2), "a.yaml": (2, 0.1, 1)}
    forms |= {"{DatasetConfig: a.yaml, TrainerConfig: b.yaml}": (3, 0.1, 2), "[a.yaml, b.yaml]": (3, 0.2, 2)}
    for form, expected in forms.items():
        (tmp_path / "x.yaml").write_text(f"ImportConfig: {form}")
        cfg = options(f"--config {tmp_path / 'x.yaml'} --extra-import {tmp_path / 'b.py'}")
        assert (cfg.epochs, cfg.hflip, cfg.seed) == expected
        assert cfg.ExtraImport == [str(tmp_path / "a.py"), str(tmp_path / "b.py")]
