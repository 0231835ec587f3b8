"""The CUDA paths. `pytest -m gpu` runs them, and they skip without a device."""

import json
import shlex

import pytest
import torch

import loaders
from helpers import EVENTFUL, TINY, assert_same_run, evaluate, history, options, run, saved, train
from preprocess import Preprocess
from sources import open_source

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
ON_GPU = f"{TINY} --device cuda --epochs 6 --workers 2"


@pytest.mark.parametrize("flags", ["--amp bf16", "--amp fp16 --clip-grad 1", "--amp auto --compile"])
def test_it_learns_and_opens_on_a_cpu(data, tmp_path, capsys, flags):
    train(data, tmp_path, f"{ON_GPU} {flags}")
    assert evaluate(capsys, tmp_path, data)["top1"] == history(tmp_path)[-1]["best_top1"] == 100
    assert {tensor.device.type for tensor in saved(tmp_path)["model"].values()} == {"cpu"}


def test_prefetched_batches_are_the_cpus(data):
    cfg, preprocess = options(ON_GPU, data), Preprocess([16, 16], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    source = open_source(str(data / "train"), cfg)
    on_cpu, on_gpu = (loaders.TrainLoader(cfg, source, preprocess, torch.device(name)) for name in ("cpu", "cuda:0"))
    for plain, prefetched in zip(on_cpu.batches(1), on_gpu.batches(1), strict=True):
        assert prefetched.pixels.is_cuda and torch.equal(plain.pixels, prefetched.pixels.cpu())


def test_deterministic_resume(data, tmp_path):
    def job(out):
        return shlex.quote(
            f"train --data {data} {EVENTFUL} --device cuda --amp fp16 --deterministic --output-dir {out}"
        )

    run("tests/jobs.py", job(tmp_path / "broken"), status=143, FAULT="term 0 5", FAULT_MARK=str(tmp_path / "mark"))
    run("tests/jobs.py", f"{job(tmp_path / 'broken')} {job(tmp_path / 'whole')}")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_spans_come_from_cuda_events(data, tmp_path):
    (tmp_path / "log").write_text(run("train.py", f"--data {data} --output-dir {tmp_path} {ON_GPU} --profile")[1])
    forward = json.loads(run("analyze_profile.py", f"{tmp_path / 'log'} --json")[0])["ops"]["train"]["forward"]
    assert forward["count"] == 36 and forward["mean_ms"] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
def test_nccl_with_synced_batchnorm(data, tmp_path):
    run("train.py", f"--data {data} --output-dir {tmp_path} {ON_GPU} --sync-bn --batch-size 4", processes=2)
    assert history(tmp_path)[-1]["best_top1"] == 100
