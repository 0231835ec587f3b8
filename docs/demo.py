"""Draw a small set of shapes, then train, evaluate and predict through the real scripts. Downloads nothing."""

import random
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"circle": 40, "square": 4, "triangle": 3}
SIZE = 48


def draw_shape(name: str, rng: random.Random) -> Image.Image:
    dark, light = (tuple(rng.randrange(low, low + 110) for _ in range(3)) for low in (0, 146))
    background, colour = rng.sample([dark, light], 2)
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), background)
    circle = (SIZE + rng.uniform(-10, 10), SIZE + rng.uniform(-10, 10), rng.uniform(22, 36))
    ImageDraw.Draw(image).regular_polygon(circle, CORNERS[name], rng.uniform(0, 360), fill=colour)
    return image.reduce(2)


def draw_set(folder: Path) -> None:
    rng = random.Random(0)
    for name in CORNERS:
        paths = [folder / "train" / name / f"{i}.png" for i in range(300)]
        paths += [folder / "val" / name / f"{i}.png" for i in range(50)]
        for path in [*paths, folder / "new" / f"some_{name}.png"]:
            image = draw_shape(name, rng)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path)


def run(command: str) -> None:
    print(f"\n$ python {command}", flush=True)
    script, *arguments = shlex.split(command)
    if status := subprocess.call([sys.executable, Path(__file__).resolve().parents[1] / script, *arguments]):
        sys.exit(status)


if __name__ == "__main__":
    draw_set(Path("data/shapes"))
    run(f"train.py --data data/shapes --model plainnet --pretrained false --img-size {SIZE} --lr 3e-3 --epochs 10")
    run("evaluate.py runs/shapes data/shapes/val")
    run("predict.py runs/shapes data/shapes/new")
    print("\nOpen runs/shapes/report.html to see the curves and the mistakes.")
