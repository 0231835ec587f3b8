"""The CUDA paths. `pytest -m gpu` runs them, and they skip without a device. Some also run on the CPU."""

import json
import shlex

import numpy as np
import pytest
import timm
import torch

import audit
import train as train_script
from helpers import (
    EVENTFUL,
    TINY,
    assert_same_run,
    draw_set,
    evaluate,
    history,
    load,
    open_source,
    options,
    predict,
    run,
    saved,
    train,
)
from minimal_jobs import MINIMAL, run_minimal
from plainfit.errors import UserError
from plainfit.imaging.preprocess import Preprocess
from plainfit.models import checkpoint, explain, inference, models
from plainfit.models.backbones import GRID_SMALL
from plainfit.recipes import auto
from plainfit.training import loaders

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])


def on_cuda(test):
    return NEEDS_CUDA[0](NEEDS_CUDA[1](test))


ON_GPU = f"{TINY} --device cuda --epochs 6 --workers 2"


@pytest.mark.parametrize("flags", ["--amp bf16", "--amp fp16 --clip-grad 1", "--amp auto --compile"])
@on_cuda
def test_it_learns_and_opens_on_a_cpu(data, tmp_path, capsys, flags):
    train(data, tmp_path, f"{ON_GPU} {flags}")
    assert evaluate(capsys, tmp_path, data)["top1"] == history(tmp_path)[-1]["best_top1"] == 100
    assert {tensor.device.type for tensor in saved(tmp_path)["model"].values()} == {"cpu"}


@on_cuda
def test_minimal_trains_resumes_and_predicts(data, tmp_path, capsys):
    flags = f"train --data {data} {MINIMAL} --device cuda --workers 1 --ema --mixup 0.2 --clip-grad 1 --profile"
    jobs = [f"{flags} --amp {amp} --output-dir {tmp_path / amp}" for amp in ("bf16", "fp16")]
    jobs += [f"{jobs[1]} --epochs 8", f"predict {tmp_path / 'fp16'} {data / 'val/red'} --device cuda"]
    out, err = run_minimal(*jobs)
    assert [row.split(",")[1] for row in out.splitlines()[1:]] == ["red"] * 5 and "forward#[train|0]" in err
    assert len(history(tmp_path / "fp16")) == 8 and evaluate(capsys, tmp_path / "bf16", data)["top1"] > 60


@on_cuda
def test_prefetched_batches_are_the_cpus(data):
    cfg, preprocess = options(ON_GPU, data), Preprocess([16, 16], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    source = open_source(str(data / "train"), cfg)
    on_cpu, on_gpu = (loaders.TrainLoader(cfg, source, preprocess, torch.device(name)) for name in ("cpu", "cuda:0"))
    for plain, prefetched in zip(on_cpu.batches(1), on_gpu.batches(1), strict=True):
        assert prefetched.pixels.is_cuda and torch.equal(plain.pixels, prefetched.pixels.cpu())


@on_cuda
def test_deterministic_resume(data, tmp_path):
    def job(out):
        return shlex.quote(
            f"train --data {data} {EVENTFUL} --device cuda --amp fp16 --deterministic --output-dir {out}"
        )

    run("tests/jobs.py", job(tmp_path / "broken"), status=143, FAULT="term 0 5", FAULT_MARK=str(tmp_path / "mark"))
    run("tests/jobs.py", f"{job(tmp_path / 'broken')} {job(tmp_path / 'whole')}")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@on_cuda
def test_spans_come_from_cuda_events(data, tmp_path):
    (tmp_path / "log").write_text(run("train.py", f"--data {data} --output-dir {tmp_path} {ON_GPU} --profile")[1])
    forward = json.loads(run("analyze_profile.py", f"{tmp_path / 'log'} --json")[0])["ops"]["train"]["forward"]
    assert forward["count"] == 36 and forward["mean_ms"] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
@on_cuda
def test_nccl_with_synced_batchnorm(data, tmp_path):
    run("train.py", f"--data {data} --output-dir {tmp_path} {ON_GPU} --sync-bn --batch-size 4", processes=2)
    assert history(tmp_path)[-1]["best_top1"] == 100


@on_cuda
def test_a_step_makes_no_host_sync(data, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    set_rates, steps = train_script.set_rates, []

    def watching_steps_3_and_4(*arguments):
        steps.append(None)
        torch.cuda.set_sync_debug_mode("error" if len(steps) in (2, 3) else "default")
        return set_rates(*arguments)

    monkeypatch.setattr(train_script, "set_rates", watching_steps_3_and_4)
    train(data, tmp_path, f"{ON_GPU} --epochs 1 --amp auto --ema --mixup 1 --cutmix 1 --mixup-mode elem --reprob 1")
    assert len(steps) == 6


@on_both
def test_inference_keeps_its_order_around_unreadable_batches(trained, data, tmp_path, device):
    classifier, paths = checkpoint.load(trained), [*map(str, sorted(data.glob("*/*/*")))]
    expected = classifier.probabilities(paths)
    paths[8:8] = ["gone"] * 9
    settings = inference.Settings(torch.device(device, 0) if device == "cuda" else torch.device(device), 4, 3)
    quick = models.optimized(classifier, settings.device)
    results = list(inference.run(quick, inference.batched(paths, 4), classifier.preprocess.evaluation_view, settings))
    assert [key for result in results for key in result.keys] == paths
    found = classifier.calibrated(torch.cat([result.logits for result in results]))
    assert found.numpy() == pytest.approx(expected, abs=0.01)


@on_both
def test_auto_with_several_labels_and_every_output(data, tmp_path, monkeypatch, capsys, device):
    build = models.build
    tiny = {"embed_dim": 48, "depth": 2}
    monkeypatch.setattr(models, "build", lambda name, kwargs, classes, **_: build(name, kwargs | tiny, classes))
    monkeypatch.setattr(auto, "CANDIDATES", [auto.Candidate(GRID_SMALL.name, 42, 1)])
    monkeypatch.setattr(auto, "GPU_CANDIDATES", [auto.Candidate(GRID_SMALL.name, 56, 2)])
    flags = f"--model auto --multi-label --freeze-backbone --no-aug --epochs 2 --device {device}"
    out = train(data, tmp_path / "out", flags)
    extras = ["--unfamiliar", "--explain", tmp_path / "why", "--embeddings", tmp_path / "x.npz"]
    rows = predict(capsys, out, data / "val", "--device", device, *extras)[1]
    assert history(out)[-1]["best_map"] > 90 and sum(row["labels"] == [row["path"].split("/")[-2]] for row in rows) > 12
    assert len(list(tmp_path.glob("why/*/*"))) == 15 and sum(row["unfamiliar"] for row in rows) < 4


def on_device(name, size):
    view = Preprocess([size, size], [0.5] * 3, [0.5] * 3, 1.0, "center", "bicubic")
    kwargs = {"img_size": size} if "vit" in name else {}
    classifier = models.Classifier(timm.create_model(name, num_classes=3, **kwargs), name, {}, list("abc"), view)
    return models.optimized(classifier, torch.device("cuda", 0))


def peak_bytes(work):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@on_cuda
def test_heat_maps_need_little_more_memory_than_a_prediction(name):
    classifier, views = on_device(name, 96), np.zeros((32, 96, 96, 3), np.uint8)
    settings = inference.Settings(torch.device("cuda", 0), 32, 1)
    plain = peak_bytes(lambda: inference.logits_of(classifier, torch.from_numpy(views).cuda(), settings))
    assert peak_bytes(lambda: explain.overlays(classifier, list(views))) < 1.5 * plain


@on_cuda
def test_a_pass_without_gradients_survives_running_out_of_memory(request):
    classifier, pixels = on_device("test_resnet", 224), torch.randint(256, (64, 224, 224, 3)).byte().cuda()
    settings = inference.Settings(torch.device("cuda", 0), 64, 1)
    expected, needed = (
        inference.logits_of(classifier, pixels, settings),
        peak_bytes(lambda: inference.logits_of(classifier, pixels, settings)),
    )
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    allowed = torch.cuda.memory_reserved() + needed / 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    torch.testing.assert_close(inference.logits_of(classifier, pixels, settings), expected, atol=1e-2, rtol=0)
    assert settings.most_that_fit < 64


@on_cuda
def test_features_leave_pinned_memory(trained, data, capsys):
    rows = predict(capsys, trained, data, "--device", "cuda", "--unfamiliar", "--batch-size", 4)[1]
    assert len(rows) == 60
    classifier = on_device("test_resnet", 32)
    settings, view = inference.Settings(torch.device("cuda", 0), 4, 1), classifier.preprocess.evaluation_view
    (result,) = inference.run(classifier, [[rows[0]["path"]]], view, settings)
    assert not result.logits.is_pinned()


@on_both
def test_a_round_with_the_audit_folds_and_python(trained, data, tmp_path, capsys, device):
    root = draw_set(tmp_path / "set", 15, seed=7)
    wrong = min(root.glob("red/*")).rename(root / "blue/wrong.png")
    capsys.readouterr()
    audit.main(audit.parse_args([str(root), "--model", str(trained), "--device", device, "--json"]))
    assert json.loads(capsys.readouterr().out)["suspect_labels"][0]["path"] == str(wrong)
    (tmp_path / "x.csv").write_text(f"path,label\n{wrong},red\n")
    flags = f"--init-checkpoint {trained} --freeze-backbone --no-aug --epochs 1 --device {device} --folds 2 --fold all"
    with pytest.raises(UserError, match="has trained on 45 of the 45 images"):
        train(data / "train", tmp_path / "leaky", flags)
    out = train(root, tmp_path / "out", f"{flags} --amend {tmp_path / 'x.csv'}")
    assert {"top1": 100, "count": 45, "trained_on": 0}.items() <= json.loads((out / "folds.json").read_text()).items()
    assert load(out, device).predict([wrong] * 2, unfamiliar=True)[0][::2] == ("red", False)


def test_the_benchmark_runs_at_toy_size_and_goes_on_past_a_failure(data, tmp_path):
    words = f"--toy --timm {tmp_path} --cifar {data} --results {tmp_path / 'results.json'}"
    run("benchmarks/gpu.py", words, status=1)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [name for name, part in results["parts"].items() if "error" in part] == ["timm"]
    assert results["parts"]["training"]["share_of_synthetic"] > 0 and results["parts"]["prediction"]["images_per_s"] > 0
    assert results["parts"]["cifar"]["best_top1"] > 30 and results["parts"]["scaling"]["processes"] == 2
