"""The GPU figures, in one command on any CUDA machine with Linux.

    python benchmarks/gpu.py --timm TIMM --imagenet SAMPLES

ResNet-50 trains at 224 pixels with the loader included, beside timm and beside itself on synthetic batches, each with
and without torch.compile. Then configs/cifar10_gpu.yaml runs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import timm
import torch

from timing import absolute, timed

EPOCHS = 3  # the first one compiles, tunes and caches; the others count


def repeated_photos(samples: Path, root: Path, count: int) -> Path:
    photos = sorted(samples.glob("n*.JPEG"))
    for split, chosen in (("train", [photos[i % 990] for i in range(count)]), ("val", photos[990:])):
        for i, photo in enumerate(chosen):
            (root / split / str(i % 10)).mkdir(parents=True, exist_ok=True)
            (root / split / str(i % 10) / f"{i}.jpg").symlink_to(photo)
    return root


def synthetic_rate(args: argparse.Namespace, compiled: bool, dtype: torch.dtype) -> float:
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(args.model, num_classes=10).to(args.device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network = torch.compile(model) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, fused=True)
    inputs = torch.randn(args.batch_size, 224, 224, 3, device=args.device).permute(0, 3, 1, 2)
    labels = torch.randint(10, (args.batch_size,), device=args.device)
    for _ in range(2):  # the first round warms up
        began = time.perf_counter()
        for _ in range(args.steps):
            with torch.autocast(args.device, dtype):
                loss = torch.nn.functional.cross_entropy(network(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
    return args.steps * args.batch_size / (time.perf_counter() - began)


def resnet(args: argparse.Namespace, work: Path) -> None:
    data = repeated_photos(args.imagenet, work / "data", args.steps * args.batch_size)
    dtype = "float16" if args.device == "cuda" and torch.cuda.get_device_capability()[0] < 8 else "bfloat16"
    same = f"--model {args.model} --img-size 224 --batch-size {args.batch_size} --epochs {EPOCHS} --opt sgd --lr 0.01"
    same += " --scale 0.08 1 --color-jitter 0 --train-interpolation bilinear --smoothing 0.1"
    same += f" --device {args.device} --log-interval 9999"
    peer = f"train.py {same} --data-dir {data} --val-split val --num-classes 10 --channels-last --pin-mem --amp"
    peer += f" --amp-dtype {dtype} -j {min(16, len(os.sched_getaffinity(0)))} --opt-kwargs fused=True --output {work}"
    for compiled in [False] if args.no_compile else [False, True]:
        flags = f"--data {data} --pretrained false --compile {compiled} --cache-dir {work}/cache"
        ours = timed(f"train.py {same} {flags} --output-dir {work}/{compiled}").last(r"(\d+) img/s")
        # timm's last line of an epoch has the epoch's mean rate in brackets.
        theirs = timed(f"{peer} {'--torchcompile' * compiled}", args.timm).last(r"Train:.*\([\d.]+s, +([\d.]+)/s\)")
        limit = synthetic_rate(args, compiled, getattr(torch, dtype))
        torch.cuda.empty_cache()
        ratios = f"{ours / theirs:.2f} times timm's {theirs:.0f}, {ours / limit:.0%} of the synthetic {limit:.0f}"
        print(f"{args.model}, compile {compiled}: {ours:.0f} img/s, {ratios}", flush=True)


def cifar(args: argparse.Namespace, work: Path) -> None:
    flags = f"--data {args.cifar} --device {args.device} --cache-dir {work}/cache --output-dir {work}/cifar"
    run = timed(f"train.py --config configs/cifar10_gpu.yaml {flags}")
    print(f"CIFAR-10: {run.last('top-1: ([0-9.]+)')}% after {run.seconds:.0f} s, whole process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timm", type=absolute, required=True, metavar="DIR")
    parser.add_argument("--imagenet", type=absolute, required=True, metavar="DIR")
    parser.add_argument("--cifar", default="torch/cifar10 --data-download", help="default: download it; or 'none'")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100, help="in an epoch")
    parser.add_argument("--device", default="cuda", help="cpu only checks this script")
    parser.add_argument("--no-compile", action="store_true")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as scratch:
        resnet(arguments, Path(scratch))
        if arguments.cifar != "none":
            cifar(arguments, Path(scratch))
