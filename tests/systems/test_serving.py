"""A model in an application: without torch, under a server that forks, and from a Git LFS pointer."""

import json
import socket
import subprocess
import sys
from importlib.util import find_spec
from urllib.request import ProxyHandler, build_opener

import pytest
import torch

import export
from helpers import ROOT, TINY, environment, load, predict, run_export, train
from listings import write
from plainfit.errors import UserError
from plainfit.models import inference

# Hides every installed package but the four that the manual names.
WITHOUT_TORCH = """
import importlib.machinery, runpy, sys
ALLOWED = ("numpy", "PIL", "yaml", "onnxruntime", "plainfit")
ALLOWED += ("jinja2", "markupsafe") if "--review" in sys.argv else ()

class Bare(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        spec = super().find_spec(name, *rest)
        return None if spec and "-packages" in str(spec.origin) and name.split(".")[0] not in ALLOWED else spec

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Bare
import plainfit
print(plainfit.load(sys.argv[2]).predict(sys.argv[3])[0], file=sys.stderr)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
APPLICATION = """
import plainfit, torch
torch.set_num_threads(2)
models = {{"/run": plainfit.load({run!r}), "/onnx": plainfit.load({file!r})}}
for model in models.values():
    model.predict({photo!r}), model.predict([{photo!r}] * 2)  # a warm-up before the fork

def app(request, respond):
    respond("200 OK", [])
    model, photo = models[request["PATH_INFO"]], request["wsgi.input"].read()
    return [" ".join(answer[0] for answer in [model.predict(photo), *model.predict([photo] * 2)]).encode()]
"""


@pytest.fixture(scope="module")
def shipped(data, tmp_path_factory):
    """Its images are large enough for torch to use several threads."""
    folder = tmp_path_factory.mktemp("shipped")
    run_export(train(data, folder / "run", f"{TINY} --img-size 128 --epochs 4"), folder / "m.onnx")
    return folder / "run", folder / "m.onnx"


def test_an_onnx_file_needs_four_packages_and_gives_the_same_answers(shipped, data, tmp_path, capsys):
    run, file = shipped
    table = write(
        tmp_path / "paths.csv", "path", *map(str, data.glob("val/blue/*")), str(write(tmp_path / "broken.png", "x"))
    )
    words = [data / "val/red/red1_0.png", table, "--topk", "2", "--flip", "--format", "jsonl"]
    outputs = ["--review", tmp_path / "page.html", "--sort-into", tmp_path / "sorted"]
    launch = [sys.executable, "-c", WITHOUT_TORCH, ROOT / "predict.py"]
    done = subprocess.run([*launch, file, *words, *outputs], capture_output=True, text=True, env=environment())
    assert done.stderr.startswith("red\n") and "Traceback" not in done.stderr and done.returncode == 1
    for row, expected in zip(map(json.loads, done.stdout.splitlines()), predict(capsys, run, *words)[1], strict=True):
        assert row == pytest.approx(expected, abs=1e-4)
    bare = subprocess.run([*launch, file, *words], capture_output=True, text=True, env=environment())
    assert bare.stdout == done.stdout
    assert len(list(tmp_path.glob("sorted/*/*.png"))) == 6 and (tmp_path / "page.html").exists()
    done = subprocess.run([*launch, run, *words], capture_output=True, text=True, env=environment())
    assert "pip install torch" in done.stderr


@pytest.mark.skipif(not find_spec("gunicorn"), reason="needs gunicorn")
def test_workers_that_are_forked_after_loading_answer(shipped, data, tmp_path):
    photo = data / "val/red/red1_0.png"
    write(tmp_path / "app.py", APPLICATION.format(run=str(shipped[0]), file=str(shipped[1]), photo=str(photo)))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        flags = ["--preload", "--workers", "2", "--bind", f"fd://{listening.fileno()}", "app:app"]
        options = {"cwd": tmp_path, "pass_fds": [listening.fileno()]}
        own = environment(OMP_NUM_THREADS="2", HOME=str(tmp_path))
        with subprocess.Popen([sys.executable, "-m", "gunicorn", *flags], env=own, **options) as server:
            try:
                for route in ("run", "onnx"):
                    url = f"http://127.0.0.1:{listening.getsockname()[1]}/{route}"
                    assert build_opener(ProxyHandler({})).open(url, photo.read_bytes(), 60).read() == b"red red red"
            finally:
                server.terminate()


def test_a_single_image_waits_for_its_turn_on_mps(trained, data, monkeypatch):
    model, held = load(trained), []
    monkeypatch.setattr(inference, "device_of", lambda _: torch.device("mps"))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor)
    monkeypatch.setattr(
        inference, "logits_of", lambda *_: held.append(inference.ONE_POOL.locked()) or torch.zeros(1, 3)
    )
    model.predict(data / "val/red/red1_0.png")
    assert held == [True]


@pytest.mark.parametrize("name", ["run/best.pth", "m.onnx", "m.safetensors", "hub/model.safetensors"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    write(tmp_path / name, "version https://git-lfs.github.com/spec/v1", f"oid sha256:{'5c' * 32}", "size 44781234")
    write(tmp_path / "hub/config.json", '{"architecture": "test_resnet"}')
    with pytest.raises(UserError, match="git lfs pull"):
        load(tmp_path / name.split("/")[0])


def test_the_description_is_the_files_metadata(shipped):
    stored = load(shipped[1]).session.get_modelmeta().custom_metadata_map
    beside = json.loads(shipped[1].with_suffix(".json").read_text())
    assert {"classes", "preprocess", "temperature", "thresholds"} <= beside.keys()
    assert beside == {key: json.loads(stored[key]) for key in beside}


def test_a_model_that_is_too_large_is_refused_at_once(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_BYTES", 1000)
    monkeypatch.setattr(export, "export_float", lambda *_: pytest.fail("the export has begun"))
    with pytest.raises(UserError, match="at most 2 GB"):
        run_export(trained, tmp_path / "m.onnx")
