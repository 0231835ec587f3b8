"""What audit.py finds in real sets, beside CleanVision and cleanlab if they can be imported. Linux only.

    python benchmarks/audit_checks.py mri MRI               # Training/ and Testing/ of the brain tumour set
    python benchmarks/audit_checks.py planted ANTS          # 80 edited copies; any set with train/ and test/
    python benchmarks/audit_checks.py look-alikes SET ...   # sets whose train/ and test/ share no image
    python benchmarks/audit_checks.py flips SET ...         # 5% of the labels flipped
    python benchmarks/audit_checks.py cifar CIFAR duplicates_cifar10.csv cifar10_test_set_original_labels.npy
    python benchmarks/audit_checks.py tenfold CIFAR         # 6,000 images, to set beside the time of `cifar`

The last two run the whole script, and take minutes. `cifar-copies` is `cifar` without the features.
Install the peers apart from the project, and put their folder on PYTHONPATH.
"""

import csv
import hashlib
import json
import shlex
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from timing import ROOT, absolute, linked_subset, timed

sys.path.insert(0, str(ROOT))

import audit
from plainfit.audit import checks as audit_checks
from plainfit.audit.checks import default_backbone, held_out_scores, suspect_rows
from plainfit.audit.findings import Findings
from plainfit.data import layouts
from plainfit.data.image_table import TEST, TRAIN, USED, ImageTable
from plainfit.imaging import images
from plainfit.job import devices, runtime
from plainfit.options.options import updated

TRIALS = 20


def watermarked(image: Image.Image) -> Image.Image:
    corner = image.width / 10, image.height * 3 / 4
    ImageDraw.Draw(image).text(corner, "(c) STOCK PHOTO", "white", font_size=image.height / 10)
    return image


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "png": lambda image: image,
    "half": lambda image: image.resize((image.width // 2, image.height // 2)),
    "quality30": lambda image: image,
    "cropped": lambda image: ImageOps.crop(image, (image.width // 10, image.height // 10)),
    "mirrored": ImageOps.mirror,
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": lambda image: image.convert("L"),
    "watermarked": watermarked,
}


def parts_of(data: Path, *flags: str) -> ImageTable:
    return layouts.read_for_audit(audit.parse_args([str(data), *flags]))


def check_pixels(table: ImageTable) -> Findings:
    return audit_checks.check_pixels(table, updated(audit.parse_args([table.location(TRAIN)]), cache=False))


def leaks_by_finder(parts: ImageTable) -> dict[str, dict[str, set[str]]]:
    """For us and the peer, each path outside training that has copies in it, with those."""
    train, paths = set(parts.path[parts.rows(TRAIN)]), list(parts.path[parts.rows(*USED)])
    began = time.process_time()
    found = check_pixels(parts)
    print(f"plainfit: {1000 * (time.process_time() - began) / len(paths):.1f} CPU-ms an image")
    groups = {"plainfit": [list(map(found.path, group)) for group in found.copies]}
    if find_spec("cleanvision"):
        from cleanvision import Imagelab

        lab = Imagelab(filepaths=paths, verbose=False)
        lab.find_issues({"exact_duplicates": {}, "near_duplicates": {}}, n_jobs=1, verbose=False)
        groups["CleanVision"] = lab.info["exact_duplicates"]["sets"] + lab.info["near_duplicates"]["sets"]
    return {
        finder: {path: train & set(group) for group in sets if train & set(group) for path in set(group) - train}
        for finder, sets in groups.items()
    }


def mri(data: Path) -> None:
    def digest(path: str) -> bytes:
        return hashlib.sha1(images.decode(path).tobytes()).digest()

    parts = parts_of(data)
    seen = set(map(digest, parts.path[parts.rows(TRAIN)]))
    identical = {path for path in parts.path[parts.rows(TEST)] if digest(path) in seen}
    for finder, leaks in leaks_by_finder(parts).items():
        print(f"{finder}: {len(leaks)} leaks, with {len(identical & leaks.keys())} of {len(identical)} identical ones")


def planted(data: Path) -> None:
    originals = np.random.default_rng(0).choice(sorted(data.glob("train/*/*.jpg")), 80, replace=False)  # type: ignore
    with tempfile.TemporaryDirectory() as work:
        copies = {}
        for number, original in enumerate(originals):
            edit = list(EDITS)[number % len(EDITS)]
            path = Path(work, original.parent.name, f"{edit}_{number}.{'png' if edit == 'png' else 'jpg'}")
            path.parent.mkdir(exist_ok=True)
            EDITS[edit](images.decode(str(original))).save(path, quality=30 if edit == "quality30" else 90)
            copies[str(path)] = edit, str(original)
        for finder, leaks in leaks_by_finder(parts_of(data, "--val-split", work)).items():
            found = Counter(edit for path, (edit, original) in copies.items() if original in leaks.get(path, ()))
            print(f"{finder}: {found.total()} of 80 ({', '.join(f'{edit} {found[edit]}' for edit in EDITS)})")


def look_alikes(*sets: Path) -> None:
    for data in sets:
        parts = parts_of(data)
        for finder, leaks in leaks_by_finder(parts).items():
            print(f"{data.name}, {finder}: {len(leaks)} of {len(parts.rows(TEST))} test images flagged")
            for path, copies in sorted(leaks.items()) if finder == "plainfit" else []:
                print(f"  {path} = {' = '.join(sorted(copies))}")


def our_ranking(vectors: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    scores = held_out_scores(vectors, labels, labels.max() + 1, np.arange(len(labels)))
    return suspect_rows(scores, labels, np.arange(len(labels)))[0]


def cleanlab_ranking(vectors: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    from cleanlab.count import estimate_cv_predicted_probabilities
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression

    probabilities = estimate_cv_predicted_probabilities(vectors.numpy(), labels, LogisticRegression(max_iter=300))
    return np.argsort(get_label_quality_scores(labels, probabilities))


def flips(*sets: Path) -> None:
    """The features are read once, and the labels flipped afresh in each trial."""
    device = runtime.start("cpu")
    for data in sets:
        found = check_pixels(parts_of(data))
        table, usual_side = found.table, int(np.median(found.sizes.min(1)))
        finders = {"plainfit": (default_backbone(len(found.readable), usual_side), our_ranking)}
        if find_spec("cleanlab"):
            finders["cleanlab on ResNet-18"] = audit.given_backbone("resnet18.a1_in1k"), cleanlab_ranking
        for finder, (backbone, ranking) in finders.items():
            places, vectors = audit_checks.read_features(
                table, found.readable, backbone, device, audit.parse_args([str(data)])
            )
            true, classes, shares = audit_checks.kinds_of(table, places), len(table.classes), []
            for seed in range(TRIALS):
                rng, labels = np.random.default_rng([seed, 1]), true.copy()
                flipped = rng.choice(len(true), round(len(true) / 20), replace=False)
                labels[flipped] = (true[flipped] + rng.integers(1, classes, len(flipped))) % classes
                shares.append(100 * np.isin(flipped, ranking(vectors, labels)[: 2 * len(flipped)]).mean())
            spread = f"{min(shares):.0f} to {max(shares):.0f} in {TRIALS} trials"
            print(f"{data.name}, {finder}: {np.mean(shares):.1f}% of {len(flipped)} flips ({spread})", flush=True)


def whole_audit(data: Path) -> dict:
    with tempfile.TemporaryDirectory() as out:
        run = timed(f"audit.py {shlex.quote(str(data))} --json --device cpu --output-dir {out}")
    found = json.loads(next(line for _, line in run.lines if line.startswith("{")))
    print(f"{run.seconds / 60:.1f} minutes, {run.peak_mib:.0f} MiB; {found['features']}: {found['estimate']}")
    print(f"{len(found['suspect_labels'])} suspect labels, {len(found['odd_ones'])} odd ones")
    return found


def compare_with_cifair(leaks: list[str], cifair: Path, test_labels: Path) -> None:
    labels = np.load(test_labels)  # the k-th test image of a class is test/<class>/<k>.jpg
    classes = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    found = {np.flatnonzero(labels == classes.index(path.parent.name))[int(path.stem)] for path in map(Path, leaks)}
    with cifair.open() as file:
        listed = {int(row["TestID"]): row["Judgment"] for row in csv.DictReader(file)}
    near = {image for image, judgment in listed.items() if judgment == "1"}
    print(f"{len(found & near)} of ciFAIR's {len(near)} near-duplicates ({len(found & near) / len(near):.0%})")
    print(f"{len(found)} leaks in all, of which ciFAIR does not list {len(found - listed.keys())}")


def cifar(data: Path, cifair: Path, test_labels: Path) -> None:
    found = whole_audit(data)
    compare_with_cifair(found["leaks"] + found["lookalikes"], cifair, test_labels)


def cifar_copies(data: Path, cifair: Path, test_labels: Path) -> None:
    device, parts, began = runtime.start("cpu"), parts_of(data), time.process_time()
    found = check_pixels(parts)
    print(f"{time.process_time() - began:.0f} CPU-seconds, {devices.peak_memory_mib(device)} MiB")
    compare_with_cifair(list(map(found.path, found.leaks + found.lookalikes)), cifair, test_labels)


def tenfold(data: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        linked_subset(data / "train", Path(work, "train"), 500)
        linked_subset(data / "test", Path(work, "test"), 100)
        whole_audit(Path(work))


if __name__ == "__main__":
    checks = mri, planted, look_alikes, flips, cifar, cifar_copies, tenfold
    by_name: dict[str, Callable] = {check.__name__.replace("_", "-"): check for check in checks}
    if len(sys.argv) < 3 or sys.argv[1] not in by_name:
        sys.exit(__doc__)
    by_name[sys.argv[1]](*map(absolute, sys.argv[2:]))
