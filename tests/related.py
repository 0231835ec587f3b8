"""Sets whose images belong together: by patient, as frames, or as a series. A file's name begins with its subject."""

from pathlib import Path

import numpy as np
from PIL import Image

from helpers import scene
from listings import write


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
    return path


def patients(place="images", count=10, each=4, first=0):
    """(path, label, patient) of unrelated pictures."""
    rows = []
    for p in range(first, first + count):
        for i in range(each):
            path = f"{place.format(label='ab'[p % 2], p=p)}/{p}_{i}.png"
            rows.append((save(scene(list(path.encode()), (48, 48)), path), "ab"[p % 2], p))
    return rows


def as_table(name, column, rows):
    return write(name, f"path,label,{column}", *(",".join(map(str, row)) for row in rows))


def shots(folder, count, each, change):
    rng = np.random.default_rng(len(str(folder)))
    for subject in range(count):
        for i in range(each):
            pixels = change(
                np.asarray(scene(subject, (96, 96)), float), rng, 1000 * subject + i + 77 * len(str(folder))
            )
            save(
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), f"{folder}/{'ab'[subject % 2]}/{subject}_{i}.png"
            )
    return folder


def next_frame(pixels, rng, _):
    return pixels + rng.normal(0, 2, pixels.shape)


def other_shot(pixels, rng, seed):
    """Under other light, and with much that differs."""
    return (0.62 * pixels + 0.38 * np.asarray(scene(10_000 + seed, (96, 96)))) * rng.uniform(0.6, 1.2)
