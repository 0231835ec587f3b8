"""Good parts alone: train.py --model auto beside Anomalib's PatchCore, each from the start to a test score. Linux only.

    python benchmarks/patchcore.py PACKAGES SET ...

A SET has train/ with one class folder, and test/ with that class and defects. PACKAGES is a folder that anomalib was
installed into with pip's --target. PatchCore has its defaults, in channels-last, and without Lightning's overhead.
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import absolute, timed


def patchcore(data: Path) -> None:
    import numpy as np
    import timm
    import torch
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel
    from PIL import Image
    from sklearn.metrics import roc_auc_score

    transform = timm.data.create_transform(256, crop_pct=1.0, crop_mode="squash")
    model = PatchcoreModel(layers=["layer2", "layer3"]).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def outputs(paths: list[Path]) -> list:
        batches = (paths[first : first + 8] for first in range(0, len(paths), 8))
        return [model(torch.stack([transform(Image.open(path).convert("RGB")) for path in few])) for few in batches]

    good, test = sorted(data.glob("train/*/*")), sorted(data.glob("test/*/*"))
    model.train().feature_extractor.eval()
    outputs(good)
    model.subsample_embedding(0.1)
    model.eval()
    scores = np.concatenate([batch.pred_score.flatten() for batch in outputs(test)])
    print(f"AUC {100 * roc_auc_score([path.parent.name != good[0].parent.name for path in test], scores):.1f}")


def compare(packages: Path, data: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        ours = timed(
            f"train.py --data {data} --model auto --device cpu --output-dir {work}/run --cache-dir {work}/cache"
        )
        test = json.loads(Path(work, "run/test.json").read_text())
    good, other = test["per_class"].values()
    rates = f"{100 - good['recall']:.1f}% false alarms, {other['recall']:.1f}% of defects caught"
    print(f"{data.name}: ours AUC {test['auc']:.1f} in {ours.duration}; {rates}", flush=True)
    theirs = timed(f"{absolute(__file__)} --peer {data}", PYTHONPATH=str(packages))
    auc = theirs.last(r"AUC ([\d.]+)")
    print(
        f"{data.name}: PatchCore AUC {auc} in {theirs.duration}; ours takes {ours.seconds / theirs.seconds:.2f} of that"
    )


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        patchcore(Path(sys.argv[2]))
    else:
        for folder in sys.argv[2:]:
            compare(absolute(sys.argv[1]), absolute(folder))
