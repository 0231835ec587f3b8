"""Edited copies, and look-alikes that are none."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from docs import demo
from helpers import COLOURS, picture, scene
from plainfit.data.image_set import Names, Source, from_files
from plainfit.similarity import copies
from plainfit.similarity.search import components, sharing
from plainfit.similarity.thumbnails import read_thumbnails
from plainfit.splits.groups import links_of

EDITS = {
    "half": lambda image: image.resize((image.width // 2, image.height // 2)),
    "cropped": lambda image: image.crop((16, 12, 144, 108)),
    "cut at one side": lambda image: image.crop((13, 0, 160, 120)),
    "mirrored": ImageOps.mirror,
    "mirrored crop": lambda image: ImageOps.mirror(image.crop((0, 0, 146, 110))),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": lambda image: image.convert("L"),
    "watermarked": lambda image: ImageDraw.Draw(image).text((20, 95), "SAMPLE", "white", font_size=16) or image,
    "re-saved": lambda image: image,
    **{turn.name: lambda image, turn=turn: image.transpose(turn) for turn in Image.Transpose},
}
ONLY_ALIKE = {"cropped", "cut at one side", "mirrored crop", "brighter", "watermarked"}


def copies_in(pictures):
    count = len(pictures)
    source = Source("set", Names(map(str, range(count))), np.zeros(count, int), ["a"], np.zeros((count, 2)), pictures)
    thumbnails = read_thumbnails(source)
    equal = sharing((digest, row) for row, digest in enumerate(thumbnails.digests.tolist()) if digest)
    found = copies.find(thumbnails, np.arange(count))
    return links_of(components(equal + found.copies + found.lookalikes, count))


@pytest.mark.parametrize("queries", [None, np.arange(40, 41 + len(EDITS))], ids=["one set", "two parts"])
def test_every_kind_of_copy_is_found_without_global_randomness(tmp_path, queries):
    originals = [scene(seed) for seed in range(40)]
    for number, image in enumerate(originals):
        image.save(tmp_path / f"{number}.png")
    for number, (name, edit) in enumerate(EDITS.items()):
        edit(originals[number].copy()).save(tmp_path / f"{name}.jpg", quality=30 if name == "re-saved" else 90)
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    names = [*(f"{number}.png" for number in range(40)), *(f"{name}.jpg" for name in EDITS), "broken.jpg"]
    thumbnails = read_thumbnails(from_files("set", [(str(tmp_path / name), "a") for name in names]))
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    found = copies.find(thumbnails, np.arange(len(names) if queries is None else 40), queries)
    for pairs, is_only_alike in ((found.copies, False), (found.lookalikes, True)):
        expected = [[row, 40 + row] for row, name in enumerate(EDITS) if (name in ONLY_ALIKE) == is_only_alike]
        assert sorted(map(sorted, pairs)) == expected
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_look_alikes_are_not_copies():
    rng, draws = np.random.default_rng(0), random.Random(0)
    noise = [picture(colour, rng, size) for colour in COLOURS.values() for size in [None, (16, 16)] * 10]
    shapes = [demo.draw_shape(name, draws) for name in ["circle", "square"] * 25]
    blanks = [Image.new("L", (30, 30), tone) for tone in (0, 1, 128, 255)]
    bars = np.where(np.arange(96) % 24 < 3, 40, 150)[:, None]  # as on solar cells, only the faint shading differs
    shades = (np.asarray(scene(seed, (96, 96)).convert("L")) // 6 for seed in range(12))
    cells = [Image.fromarray((bars + shade).astype(np.uint8)) for shade in shades]
    assert copies_in(noise + shapes + blanks) == []
    assert copies_in([*cells, ImageOps.mirror(cells[3])]) == [[3, 12]]


def test_another_colour_is_no_copy():
    grey = scene(0).convert("L")
    assert copies_in([ImageOps.colorize(grey, "black", colour) for colour in ("red", "cyan")]) == []


def test_tiny_and_repeated_images():
    assert copies_in([]) == copies_in([scene(0)]) == copies_in([b"broken"]) == []
    assert copies_in([Image.new("L", (1, 1)), scene(0, (300, 1)), Image.new("L", (9, 5))]) == [[0, 2]]
    assert copies_in([scene(1, (16, 16))] * 1500) == [list(range(1500))]


def test_copies_are_found_through_the_index(monkeypatch):
    monkeypatch.setattr(copies, "CELL_IMAGES", 32)
    pictures = [scene(seed, (40, 40)) for seed in range(200)]
    mirrored = [ImageOps.mirror(image) for image in pictures[:20]]
    assert copies_in(pictures + mirrored) == [[row, row + 200] for row in range(20)]


def test_frames_and_small_differences_are_no_copies():
    rng, fixed = np.random.default_rng(0), np.array(scene(0))
    frames = [(fixed + rng.normal(0, 3, fixed.shape)).astype(np.uint8) for _ in range(6)]
    scratched = np.array(scene(1))
    scratched[40:42, 60:70] = 255
    pictures = [*map(Image.fromarray, [*frames, scratched]), scene(1), Image.fromarray(frames[2]).resize((240, 180))]
    source = Source("set", Names(map(str, range(9))), np.zeros(9, int), ["a"], np.zeros((9, 2)), pictures)
    found = copies.find(read_thumbnails(source), np.arange(9))
    assert found.copies == [[2, 8]] and [6, 7] in found.lookalikes
