"""Run plainfit and timm's scripts in turn on the same work, on the CPU, and print the ratios. Linux only.

    python benchmarks/versus_timm.py --timm TIMM --imagenet SAMPLES --cifar CIFAR --ants HYMENOPTERA [ROW ...]

docs/performance.md says where the data comes from. timm's inference.py needs pandas.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image

from timing import ROOT, Timed, absolute, by_wordnet_id, linked_subset, timed

MODEL = "resnet18.a1_in1k"
BF16 = "--amp --amp-dtype bfloat16" if torch.cpu._is_avx512_bf16_supported() else ""
TIMM_TRAIN = "train.py --device cpu --channels-last --opt adamw --warmup-epochs 0 -j 1"
OUR_TOP1, TIMM_TOP1 = r"top-1:? ([\d.]+)%", r"Best metric: ([\d.]+)"


def show(work: str, ours: Timed, theirs: Timed, note: str = "") -> None:
    times = (
        f"ours {ours.seconds:.1f} s ({ours.peak_mib:.0f} MiB), timm {theirs.seconds:.1f} s ({theirs.peak_mib:.0f} MiB)"
    )
    print(f"{work}: {times}: {theirs.seconds / ours.seconds:.2f} times. {note}", flush=True)


def our_training(flags: str, work: Path) -> Timed:
    """The first run in a work folder finds the cache empty, so that decoding and the search for groups count."""
    out = tempfile.mkdtemp(dir=work)
    return timed(f"train.py --device cpu --output-dir {out} --cache-dir {work}/cache {flags}")


def loaders(args: argparse.Namespace, work: Path) -> None:
    (work / "large/photos").mkdir(parents=True)
    for file in sorted(args.imagenet.glob("n*.JPEG"))[:20]:
        Image.open(file).convert("RGB").resize((4000, 3000)).save(work / "large/photos" / file.name, quality=92)
    for name, data, size, cache in (
        ("ImageNet photos, from the cache", by_wordnet_id(args.imagenet, work / "imagenet"), 224, work / "cache"),
        ("CIFAR-10 JPEGs, from the cache", args.cifar / "test", 32, work / "cache"),
        ("12-megapixel JPEGs, no cache", work / "large", 224, "none"),
    ):
        ours, theirs = (
            max(
                rate
                for _, rate in timed(f"{ROOT}/benchmarks/loader_rate.py {side} {data} {size} {cache}", cwd).numbers(
                    r"([\d.]+) img/s"
                )
            )
            for side, cwd in (("ours", ROOT), ("timm", args.timm))
        )
        print(f"Loader, {name}: ours {ours:.0f} img/s, timm {theirs:.0f} img/s: {ours / theirs:.1f} times", flush=True)


def inference(args: argparse.Namespace, work: Path) -> None:
    data = by_wordnet_id(args.imagenet, work / "imagenet")
    common = f"--data-dir {data} --model {MODEL} --pretrained --device cpu"
    validate = f"validate.py {common} --use-train-size"
    ours = timed(f"evaluate.py {MODEL} {data} --device cpu")
    comparisons = [(ours, ""), (ours, "-b 16 --channels-last")]
    if BF16:
        comparisons.append((timed(f"evaluate.py {MODEL} {data} --device cpu --amp"), f"-b 16 --channels-last {BF16}"))
    for ours, flags in comparisons:
        theirs = timed(f"{validate} {flags}", args.timm)
        top1 = theirs.last(r"\* Acc@1 ([\d.]+)")
        show(f"evaluate.py against validate.py {flags}", ours, theirs, f"Top-1 {ours.last(OUR_TOP1)} and {top1}")

    ours = timed(f"predict.py {MODEL} {data} --device cpu")
    label = f"inference.py {common} --use-train-size --results-dir {work}"
    show(
        "predict.py against inference.py -b 16 --channels-last",
        ours,
        timed(f"{label} -b 16 --channels-last", args.timm),
    )
    by_default = timed(label, args.timm)
    show("predict.py against inference.py", ours, by_default)
    timed(f"export.py {MODEL} {work}/int8.onnx --int8 --quantization-path {args.ants / 'train'}")
    top1 = timed(f"evaluate.py {work}/int8.onnx {data}").last(OUR_TOP1)
    show(
        "predict.py on int8 against inference.py",
        timed(f"predict.py {work}/int8.onnx {data}"),
        by_default,
        f"Top-1 {top1}",
    )


def training(args: argparse.Namespace, work: Path) -> None:
    linked_subset(args.cifar / "train", work / "data/train", 1000)
    linked_subset(args.cifar / "test", work / "data/val", 100)
    same = "--model resnet10t --img-size 32 --batch-size 128 --epochs 2 --lr 1e-3 --weight-decay 0.05 --scale 0.35 1"
    same += " --smoothing 0.1"
    peer = f"{TIMM_TRAIN} {same} --data-dir {work}/data --val-split val --num-classes 10 --output {work}/timm"
    peer += " --color-jitter 0 --train-interpolation bilinear"  # our defaults
    for amp, flags in [("false", ""), ("auto", f"--opt-kwargs fused=True {BF16}")]:
        our_flags = f"{same} --data {work}/data --pretrained false --warmup-epochs 0 --amp {amp}"
        runs = Path(tempfile.mkdtemp(dir=work))
        ours, later = our_training(our_flags, runs), our_training(our_flags, runs)
        theirs = timed(f"{peer} {flags}", args.timm)
        note = f"Top-1 {ours.last(OUR_TOP1)} and {theirs.last(TIMM_TOP1)}"
        show(f"Same training, amp {amp}, against --channels-last {flags}", ours, theirs, note)
        show("Likewise, a later run on the same set", later, theirs)
        out = tempfile.mkdtemp(dir=work)
        minimal = timed(f"train.py --device cpu --output-dir {out} {our_flags}", ROOT / "minimal")
        show("Likewise, minimal/train.py", minimal, theirs, f"Top-1 {minimal.last(OUR_TOP1)}")


def race(name: str, ours: Timed, peer: str, timm_folder: Path, goals: list[float]) -> None:
    """Each of our scores is printed after its model is saved."""
    scores = ours.numbers(OUR_TOP1)
    print(f"{name}: ours " + ", ".join(f"{top1:.1f}% at {at:.0f} s" for at, top1 in scores))
    for flags in ["", f"--opt-kwargs fused=True {BF16}"]:
        theirs = timed(f"{peer} {flags}", timm_folder)
        print(f"  timm --channels-last {flags}: at best {theirs.last(TIMM_TOP1):.1f}%, in {theirs.seconds:.0f} s")
        for goal in goals:
            reached = next((f"{at / theirs.seconds:.2f}" for at, top1 in scores if top1 >= goal), "never")
            print(f"    we reach {goal}% in this share of that time: {reached}", flush=True)


def ants(args: argparse.Namespace, work: Path) -> None:
    peer = f"{TIMM_TRAIN} --model {MODEL} --pretrained --num-classes 2 --epochs 4 -b 32 --lr 1e-3"
    peer += f" --data-dir {args.ants} --val-split val --output {work}"
    race("Ants and bees", our_training(f"--data {args.ants}", work), peer, args.timm, [94])


def cifar(args: argparse.Namespace, work: Path) -> None:
    peer = f"{TIMM_TRAIN} --model resnet10t --img-size 32 --num-classes 10 --epochs 2 -b 128 --lr 2e-3"
    peer += " --weight-decay 0.05 --scale 0.8 1 --color-jitter 0 --crop-pct 1 --sched-on-updates"
    peer += f" --data-dir {args.cifar} --val-split test --output {work}"
    ours = our_training(f"--config configs/cifar10.yaml --data {args.cifar} --val-split test", work)
    race("CIFAR-10", ours, peer, args.timm, [70.9, 85])


if __name__ == "__main__":
    rows = {row.__name__: row for row in (loaders, inference, training, ants, cifar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in ("--timm", "--imagenet", "--cifar", "--ants"):
        parser.add_argument(option, type=absolute, required=True, metavar="DIR")
    parser.add_argument("rows", nargs="*", default=list(rows), help=f"any of {', '.join(rows)}; default: all")
    arguments = parser.parse_args()
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            rows[row](arguments, Path(scratch))
