import math
import os
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from helpers import TINY, draw_set, history, train
from plainfit.pages import elements, report
from plainfit.pages.elements import chart
from plainfit.scores import metrics

HOSTILE = '<img src=x onerror="alert(1)">&'


def page(classes, trained):
    rng, rows = np.random.default_rng(0), list(range(3 * classes))
    labels, tally = np.arange(len(rows)) % classes, metrics.Tally([1.0])
    noise = rng.integers(256, size=(224, 224, 3), dtype=np.uint8)
    tally.add(rows, labels, torch.from_numpy(rng.normal(size=(len(rows), classes))).float(), [noise] * len(rows))
    scores = metrics.combine([tally], [HOSTILE] * len(rows), labels, [f"{HOSTILE}{i}" for i in range(classes)])
    sections = report.scores_sections(scores, []) | {"headline": report.headline(scores, HOSTILE)}
    return report.page(HOSTILE, sections, {HOSTILE: HOSTILE}, {"data": HOSTILE}, history(trained), [[HOSTILE] * 2])


def test_a_thousand_classes_stay_small_and_names_stay_text(trained):
    html = page(1000, trained).decode()
    assert len(html) < 5_000_000 and "Most confused pairs" in html and "<img src=x" not in html
    assert html.count("data:image/jpeg") == metrics.THUMBNAILS and "http" not in html.replace("http-equiv", "")


def awkward_values(seed):
    rng = random.Random(seed)
    base = rng.choice([0, 5e-324, 1e-12, 1e-3, 1, 155 / 3, 100, -7.5, 1e30]) * rng.choice([1, rng.random()])
    nearby = [base, math.nextafter(base, math.inf), base * (1 + 1e-9), base * 1.001, base + 1, 0]
    return rng.choices(nearby[: rng.randint(1, 6)], k=rng.randint(1, 4))


def test_charts_take_any_values():
    for values in [[51.666666666666664, 51.66666666666667], *map(awkward_values, range(2000))]:
        ticks = elements.ticks(values)
        assert len({f"{tick:.4g}" for tick in ticks}) >= 2 and len(ticks) <= 7, values
        svg = chart("t", "x", range(1, len(values) + 1), {"y": values}, x_step=1)
        heights = [float(y) for y in re.findall(r'cy="(.*?)"', svg)]
        assert len(heights) == len(values) and all(10 <= y <= 170 for y in heights), values
    assert chart("t", "x", [1, 2, 3], {"y": [math.nan, None, 2.0]}).count("<circle") == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_it_renders_at_phone_width(trained, tmp_path):
    (tmp_path / "report.html").write_bytes(page(10, trained))
    (tmp_path / "probe.html").write_text("""<iframe src="report.html" width="375" height="700" onload="
        const page = this.contentDocument, root = page.documentElement;
        const drawn = [...page.images].filter(image => image.naturalWidth).length;
        document.title = [root.scrollWidth - root.clientWidth, page.images.length, drawn,
                          page.querySelectorAll('svg').length, page.querySelector('h1').children.length];
        "></iframe>""")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert re.findall("<title>(.*)</title>", dom) == ["0,24,24,4,0"]


def test_with_a_test_set_the_details_are_its_own(data, tmp_path):
    test = draw_set(tmp_path / "test", 7, seed=7)
    for flags, where, images in (("", "validation split", 5), (f"--test-path {test}", "test set", 7)):
        page = (train(data, tmp_path / "out", f"{TINY} {flags}") / "report.html").read_text()
        for title in ("Most confident mistakes", "Classes", "Confusion", "Confidence"):
            assert f"<h2>{title}, on the {where}</h2>" in page
        assert page.count(f'<td class="count">{images}</td>') == 3
