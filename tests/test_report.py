import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import metrics
import report
from helpers import history

HOSTILE = '<img src=x onerror="alert(1)">&'


def page(classes, trained):
    rng, rows = np.random.default_rng(0), list(range(3 * classes))
    labels, tally = np.arange(len(rows)) % classes, metrics.Tally([1.0])
    noise = rng.integers(256, size=(224, 224, 3), dtype=np.uint8)
    tally.add(rows, labels, torch.from_numpy(rng.normal(size=(len(rows), classes))).float(), [noise] * len(rows))
    scores = metrics.combine([tally], [HOSTILE] * len(rows), labels, [f"{HOSTILE}{i}" for i in range(classes)])
    sections = report.scores_sections(scores, HOSTILE)
    return report.page(HOSTILE, sections, {HOSTILE: HOSTILE}, {"data": HOSTILE}, history(trained), [[HOSTILE] * 2])


def test_a_thousand_classes_stay_small_and_names_stay_text(trained):
    html = page(1000, trained).decode()
    assert len(html) < 5_000_000 and "Most confused pairs" in html and "<img src=x" not in html
    assert html.count("data:image/jpeg") == metrics.THUMBNAILS and "http" not in html.replace("http-equiv", "")


@pytest.mark.parametrize("values", [[0], [100, 100], [1e-9, 3e-4], [0.31, 2.3], [1]])
def test_ticks_span_any_values(values):
    ticks = report.ticks(values)
    assert 2 <= len(ticks) <= 7 and ticks[0] <= min(values) and max(values) <= ticks[-1] * (1 + 1e-9)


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
