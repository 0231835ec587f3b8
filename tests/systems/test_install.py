"""The ways to get plainfit: a wheel, a git URL, and plain copies."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from helpers import ROOT, TINY, copy_of_project, free_port, history

SPANS = "PROFILE\tpid:1\tmidp#[bow|0]_0:2000 midp#[bow|0]_1:12000\n"
APPLICATION = """
import importlib, pkgutil, signal, sys, warnings
import config, models, timm, torch
from PIL import Image

Image.MAX_IMAGE_PIXELS = 12345
Image.init()
Image.new("I;16", (20, 20), 999).save("deep.tif")
before = list(sys.path), list(Image.ID), warnings.filters.copy()
import plainfit

for weights in ("run", "model.onnx"):
    model = plainfit.load(weights, device="cpu")
    print(model.predict(sys.argv[1])[0], model.predict([Image.open(sys.argv[1])] * 2)[1][0])
    assert model.predict("deep.tif")[0] in model.classes
import errors, images

for module in pkgutil.walk_packages(plainfit.__path__, "plainfit."):
    importlib.import_module(module.name)

options = dict(output_dir="own", model="plainnet", model_kwargs={"widths": [8, 16]}, pretrained=False)
options |= dict(img_size=(16, 16), lr=0.02, batch_size=8, epochs=4, device="cpu", aa=None)
state = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)
print(plainfit.train(sys.argv[2], **options).predict(sys.argv[1], unfamiliar=True)[0])
assert torch.equal(state[0], torch.get_rng_state()) and state[1:] == (torch.get_num_threads(), signal.getsignal(2))
for mistake, message in (({"lr": 0.5}, "would alter: lr"), ({"epoch": 1}, "Did you mean '--epochs'")):
    try:
        sys.exit(repr(plainfit.train(sys.argv[2], **options | mistake)))
    except Exception as error:
        assert message in str(error), error

assert config.MINE and models.MINE and errors.MINE and images.MINE and "checkpoint" not in sys.modules
assert (Image.MAX_IMAGE_PIXELS, sys.path, Image.ID) == (12345, *before[:2])
assert not any(entry[2] is Image.DecompressionBombWarning for entry in warnings.filters if entry not in before[2])
"""


def sh(*words, cwd, stdin=""):
    done = subprocess.run(list(map(str, words)), cwd=cwd, input=stdin, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return copy_of_project(tmp_path_factory.mktemp("copy"))


def test_installing(copy, data, tmp_path):
    sh("git", "init", cwd=copy)
    sh("git", "add", ".", cwd=copy)
    sh("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=copy)
    pip = [sys.executable, "-m", "pip"]
    sh(*pip, "wheel", "--no-deps", "--no-build-isolation", f"git+{copy.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    package = [path.relative_to(copy).as_posix() for path in copy.glob("plainfit/**/*.*") if path.suffix != ".pyc"]
    scripts = [path for pattern in ("*.py", "*.yaml", "configs/*") for path in copy.glob(pattern)]
    expected = {*package, *(f"plainfit/scripts/{path.relative_to(copy).as_posix()}" for path in scripts)}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected

    venv.create(tmp_path / "env")
    python, plainfit = tmp_path / "env/bin/python", tmp_path / "env/bin/plainfit"
    sh(*pip, "--python", python, "install", "--no-deps", wheel, cwd=tmp_path)
    # The new environment borrows torch and the other dependencies, which are gigabytes.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    torchrun = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    sh(*torchrun, "-m", "plainfit", "train", "--data", data, "--output-dir", "run", *TINY.split(), cwd=tmp_path)
    sh(plainfit, "export", "run", "model.onnx", cwd=tmp_path)
    scores = json.loads(sh(plainfit, "evaluate", "run", data, "--json", cwd=tmp_path))
    assert scores["top1"] == history(tmp_path / "run")[-1]["best_top1"]
    assert len(sh(plainfit, "predict", "model.onnx", data / "val", cwd=tmp_path).splitlines()) == 16
    (tmp_path / "app.py").write_text(APPLICATION)
    for name in ("config", "models", "errors", "images"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    assert sh(python, "app.py", next(data.glob("val/red/*")), data, cwd=tmp_path).split() == ["red"] * 5
    assert "Copies: none" in sh(plainfit, "audit", data, "--model", "run", cwd=tmp_path)  # beside its config.py
    assert "bow" in sh(plainfit, "analyze", cwd=tmp_path, stdin=SPANS)


def test_copied_scripts(copy, data, tmp_path):
    sh(sys.executable, copy / "train.py", "--data", data, *TINY.split(), cwd=tmp_path)
    assert len(history(tmp_path / "runs" / data.name)) == 2
    shutil.copy(ROOT / "analyze_profile.py", tmp_path)
    report = sh(sys.executable, "-S", "analyze_profile.py", "--json", cwd=tmp_path, stdin=SPANS)  # -S: no packages
    assert json.loads(report)["ops"]["bow"]["midp"]["mean_ms"] == 10


def test_a_package_that_only_sys_path_knows(copy, tmp_path):
    """The script that it starts must find the package too. Reading its options is enough to show that."""
    shutil.copytree(copy / "plainfit", tmp_path / "vendored/plainfit")
    shutil.copytree(copy, tmp_path / "vendored/plainfit/scripts", ignore=shutil.ignore_patterns("plainfit", ".git"))
    program = """import sys
sys.path.insert(0, "vendored")
import plainfit
try:
    plainfit.train("photos", preview="x.png")
except Exception as error:
    print(error)"""
    assert "nothing trains" in sh(sys.executable, "-c", program, cwd=tmp_path)
