"""How far other routes to a prediction differ from predict.py's, and how well a withheld class is told apart.

python benchmarks/predictions.py routes RUN IMAGES
python benchmarks/predictions.py withheld SET        # with train/ and test/; three of its classes are withheld
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from timing import ROOT, absolute, timed


def predicted(words: str) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in timed(f"predict.py {words} --format jsonl").lines if line.startswith("{")]


def routes(run: Path, images: Path) -> None:
    sys.path.insert(0, str(ROOT))
    import plainfit

    rows, model, recipe = predicted(f"{run} {images}"), plainfit.load(run, "cpu"), {}  # type: ignore[var-annotated]
    timed(f"export.py {run} {Path.cwd()}/model.onnx")
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/inference.md").read_text(), re.DOTALL)[-1], recipe)
    paths = [row["path"] for row in rows]
    for route, answers in {
        "Freshly opened PIL images": model.predict([Image.open(path) for path in paths]),
        "Decoded arrays": model.predict([np.asarray(Image.open(path).convert("RGB")) for path in paths]),
        "The recipe for ONNX Runtime": list(map(recipe["predict"], paths)),
    }.items():
        changed = sum(label != row["label"] for (label, _), row in zip(answers, rows, strict=True))
        gap = max(abs(probability - row["probability"]) for (_, probability), row in zip(answers, rows, strict=True))
        print(f"{route}: {changed} of {len(rows)} labels differ, and probabilities by at most {gap:.6f}")


def withheld(data: Path) -> None:
    known = sorted(folder.name for folder in (data / "train").iterdir())[:-3]
    Path("known.txt").write_text("\n".join(known))
    flags = "--model vit_small_patch14_dinov2 --img-size 126 --freeze-backbone --no-aug --epochs 1"
    timed(f"train.py --data {data}/train --class-map {Path.cwd()}/known.txt {flags} --output-dir {Path.cwd()}/run")
    timed(f"unfamiliar.py {Path.cwd()}/run")
    rows = predicted(f"{Path.cwd()}/run {data}/test --unfamiliar")
    is_new = np.array([Path(row["path"]).parent.name not in known for row in rows])
    flagged, probabilities = (np.array([row[key] for row in rows]) for key in ("unfamiliar", "probability"))
    unsure = probabilities < np.quantile(probabilities[~is_new], flagged[~is_new].mean())
    caught, false_alarms = flagged[is_new].mean(), flagged[~is_new].mean()
    print(f"--unfamiliar flags {caught:.1%} of the withheld classes' images, and {false_alarms:.1%} of the others")
    print(f"The highest probability, at that rate of false alarms, flags {unsure[is_new].mean():.1%}")


if __name__ == "__main__":
    check: Any = {"routes": routes, "withheld": withheld}[sys.argv[1]]
    arguments = list(map(absolute, sys.argv[2:]))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        check(*arguments)
