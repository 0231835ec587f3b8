"""The GPU tests and figures, in one command on any CUDA machine with Linux. It needs no network.

    make gpu [TIMM=<checkout of timm>] [CIFAR=<folder with train/ and test/, or torchvision's data root>]

Each part has a time limit and may fail without stopping the others. The results file is rewritten after each.
The limits of the first five fit the total. The others follow while there is time, or run alone with --only.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from timing import TORCHRUN, Timed, absolute, timed

TOTAL_SECONDS = 570  # with the start-up, under 10 minutes
EPOCHS = 3  # the first one compiles, tunes and caches; the last one counts
FULL = {"device": "cuda", "model": "resnet50", "size": 224, "batch_size": 128, "steps": 60, "photos": 250}
TOY = {"device": "cpu", "model": "test_resnet", "size": 32, "batch_size": 4, "steps": 5, "photos": 10}
Figures = dict[str, Any]


def draw_photos(args: argparse.Namespace) -> None:
    """JPEGs of ImageNet's usual size and weight. Links repeat them, since drawing is slow."""
    rng = np.random.default_rng(0)
    for number in range(args.photos + 10):
        blotches = Image.fromarray(rng.integers(40, 216, (24, 32, 3), np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        )
        grain = rng.integers(0, 40, (375, 500, 1), np.uint8)
        Image.fromarray(np.asarray(blotches).clip(0, 215) + grain).save(args.work / f"{number}.jpg", quality=90)
    training = [i % args.photos for i in range(args.steps * args.batch_size)]
    for split, numbers in (("train", training), ("val", range(args.photos, args.photos + 10))):
        for i, number in enumerate(numbers):
            folder = args.work / "data" / split / str(number % 10)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.jpg").symlink_to(args.work / f"{number}.jpg")


def python(args: argparse.Namespace, words: str, **options: Any) -> Timed:
    return timed(words, limit=args.deadline - time.monotonic(), HF_HUB_OFFLINE="1", **options)


def precision(args: argparse.Namespace) -> str:
    return "float16" if args.device == "cuda" and torch.cuda.get_device_capability()[0] < 8 else "bfloat16"


def synthetic_rate(args: argparse.Namespace, compiled: bool) -> float:
    """The model alone, on one batch that stays on the device."""
    torch.backends.cudnn.benchmark = True
    model: Any = timm.create_model(args.model, num_classes=10).to(args.device)
    model.to(memory_format=torch.channels_last)
    network = torch.compile(model, dynamic=False) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, fused=True)
    inputs = torch.randn(args.batch_size, args.size, args.size, 3, device=args.device).permute(0, 3, 1, 2)
    labels = torch.randint(10, (args.batch_size,), device=args.device)
    for _ in range(2):  # the first round warms up
        began = time.perf_counter()
        for _ in range(args.steps):
            with torch.autocast(args.device, getattr(torch, precision(args))):
                loss = torch.nn.functional.cross_entropy(network(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
    return args.steps * args.batch_size / (time.perf_counter() - began)


def shared_flags(args: argparse.Namespace) -> str:
    flags = f"--model {args.model} --img-size {args.size} --batch-size {args.batch_size} --epochs {EPOCHS} --opt sgd"
    flags += " --lr 0.01 --scale 0.08 1 --color-jitter 0 --train-interpolation bilinear --smoothing 0.1"
    return f"{flags} --device {args.device} --log-interval 9999"


def tests(args: argparse.Namespace) -> Figures:
    chosen = "tests/systems/test_gpu.py -m gpu -k 'not compile'"  # compiling is slow, and has a part of its own
    run = python(args, f"-m pytest -q {chosen} --tb short -p no:cacheprovider --basetemp {args.work}/tests")
    return {"summary": run.lines[-1][1].strip()}


def training(args: argparse.Namespace, compiled: bool = False) -> Figures:
    flags = f"--data {args.work}/data --pretrained false --compile {compiled} --cache-dir {args.work}/cache"
    rate = python(args, f"train.py {shared_flags(args)} {flags} --output-dir {args.work}/{compiled}").last(
        r"([\d.]+) img/s"
    )
    args.rates[compiled] = rate
    limit = python(args, f"{__file__} --synthetic {int(compiled)} {'--toy' * args.toy}").last(r"([\d.]+) img/s")
    return {"images_per_s": rate, "synthetic_images_per_s": limit, "share_of_synthetic": rate / limit}


def scaling(args: argparse.Namespace) -> Figures:
    """From one GPU to all. Each process keeps its batch, and the epoch grows with their number."""
    processes = 2 if args.toy else torch.cuda.device_count()
    flags = f"--data {args.work}/data --pretrained false --cache-dir {args.work}/cache --epoch-repeats {processes}"
    run = python(args, f"{TORCHRUN} {processes} train.py {shared_flags(args)} {flags} --output-dir {args.work}/all")
    rate = run.last(r"([\d.]+) img/s")
    efficiency = rate / processes / args.rates[False] if False in args.rates else None
    return {"processes": processes, "images_per_s": rate, "share_of_linear_scaling": efficiency}


def beside_timm(args: argparse.Namespace, compiled: bool = False) -> Figures:
    flags = f"--data-dir {args.work}/data --val-split val --num-classes 10 --channels-last --pin-mem --amp"
    flags += f" --amp-dtype {precision(args)} -j {min(16, len(os.sched_getaffinity(0)))} --opt-kwargs fused=True"
    run = python(
        args, f"train.py {shared_flags(args)} {flags} --output {args.work} {'--torchcompile' * compiled}", cwd=args.timm
    )
    rate = run.last(r"Train:.*\([\d.]+s, +([\d.]+)/s\)")  # its last line of an epoch has the mean rate in brackets
    return {"images_per_s": rate, "ours_over_timm": args.rates[compiled] / rate if compiled in args.rates else None}


def prediction(args: argparse.Namespace) -> Figures:
    run = python(args, f"predict.py {args.work}/False {args.work}/data/train --device {args.device} --amp")
    warm = run.lines[len(run.lines) // 4 :]
    return {"images_per_s": len(warm) / (warm[-1][0] - warm[0][0]), "whole_seconds": run.seconds}


def cifar(args: argparse.Namespace) -> Figures:
    data = (
        f"--data {args.cifar}" if (args.cifar / "train").is_dir() else f"--data torch/cifar10 --data-root {args.cifar}"
    )
    flags = f"{data} --device {args.device} --cache-dir {args.work}/cache --output-dir {args.work}/cifar"
    flags += " --model-kwargs widths=[8,16] --epochs 4 --batch-size 8" * args.toy
    flags += "" if (args.cifar / "val").is_dir() else " --val-split test"
    run = python(args, f"train.py --config configs/cifar10_gpu.yaml {flags}")
    scores = run.numbers(r"top-1: ([\d.]+)")
    ready_at = max(at for at, line in run.lines if line.startswith(("Device", "Caching")))
    reached = next((at - ready_at for at, top1 in scores if top1 >= 94), None)
    return {
        "seconds_to_94_from_the_last_start_up_line": reached,
        "best_top1": max(top1 for _, top1 in scores),
        "whole_seconds": run.seconds,
    }


def main(args: argparse.Namespace) -> int:
    end = time.monotonic() + TOTAL_SECONDS
    # (work, most seconds, whether it can run), the most telling first
    parts: dict[str, tuple[Callable[[argparse.Namespace], Figures], int, Any]] = {
        "training": (training, 110, True),
        "timm": (beside_timm, 80, args.timm),
        "tests": (tests, 180, True),
        "scaling": (scaling, 90, args.toy or torch.cuda.device_count() > 1),
        "prediction": (prediction, 40, True),
        "cifar": (cifar, 90, args.cifar),
        "training, compiled": (partial(training, compiled=True), 180, not args.toy),
        "timm, compiled": (partial(beside_timm, compiled=True), 150, args.timm and not args.toy),
    }
    device = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, at toy size"
    results: dict[str, Any] = {
        "device": device,
        "cores": len(os.sched_getaffinity(0)),
        "torch": torch.__version__,
        "parts": {},
    }
    args.rates = {}
    draw_photos(args)
    for name, (work, seconds, can_run) in parts.items():
        if not can_run or not name.endswith(args.only):
            continue
        args.deadline = end if args.toy else time.monotonic() + seconds
        try:
            results["parts"][name] = work(args) if args.deadline <= end else {"skipped": "too little time was left"}
        except (Exception, SystemExit) as error:
            results["parts"][name] = {"error": str(error) or repr(error)}
        print(f"{name}: {results['parts'][name]}", flush=True)
        args.results.write_text(json.dumps(results, indent=2))
    print(f"Wrote {args.results}")
    return int(any("error" in part for part in results["parts"].values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timm", type=absolute, metavar="DIR")
    parser.add_argument("--cifar", type=absolute, metavar="DIR")
    parser.add_argument("--results", type=absolute, default="gpu_results.json", metavar="FILE")
    parser.add_argument("--only", default="", metavar="PART", help="the parts whose names end so, such as compiled")
    parser.add_argument("--toy", action="store_true", help="a tiny model on the CPU, which only checks this script")
    parser.add_argument("--synthetic", type=int, choices=[0, 1], help="only print the synthetic rate; 1 compiles")
    arguments = parser.parse_args()
    vars(arguments).update(TOY if arguments.toy else FULL)
    if not arguments.toy and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device. --toy checks this script on the CPU.")
    if arguments.synthetic is not None:
        print(f"{synthetic_rate(arguments, bool(arguments.synthetic)):.1f} img/s")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            arguments.work = Path(scratch)
            sys.exit(main(arguments))
