"""audit.html in a real browser: choices by mouse and keyboard, a reload, and the file that it saves."""

import shutil

import numpy as np
import pytest

import audit
from helpers import COLOURS, picture
from listings import labelled, parts

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
HOSTILE = '=<img src=x onerror="alert(1)">,#\t.png'


def test_choices_become_a_file_for_amend(data, trained, tmp_path):
    root, rng = shutil.copytree(data, tmp_path / "set"), np.random.default_rng(7)
    wrong = {HOSTILE: "blue", "b.png": "blue", "c.png": "red", "d.png": "red"}
    for name, folder in wrong.items():
        picture(COLOURS["green"], rng).save(root / "train" / folder / name)
    audit.main(audit.parse_args([str(root), "--model", str(trained), "--device", "cpu", "--output-dir", str(tmp_path)]))

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_context(offline=True).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.goto((tmp_path / "audit.html").as_uri())

        def figure(name):
            return page.locator("figure[data-path]").filter(has_text=name).first

        figure("onerror").get_by_role("button", name="green").click()
        figure("b.png").press("x")
        figure("c.png").press("k")
        figure("d.png").press("Shift+C")
        page.keyboard.type("gre")
        page.keyboard.press("Escape")
        figure("d.png").press("c")
        page.keyboard.type('=k,"s"\n')
        assert page.locator("output").inner_text() == "4 of 4 decided" and "A new class" in figure("d.png").inner_text()

        other_tab = page.context.new_page()
        other_tab.goto(page.url)
        other_tab.locator("figure[data-path]").first.focus()
        for _ in range(4):  # held down
            other_tab.keyboard.down("x")
        other_tab.keyboard.up("x")
        assert other_tab.locator("figure.out").count() <= 2
        other_tab.keyboard.press("u")
        page.reload()
        assert page.locator("output").inner_text() == "4 of 4 decided"
        with page.expect_download() as saving:
            page.keyboard.press("Control+s")
        saving.value.save_as(tmp_path / saving.value.suggested_filename)
        with page.expect_popup() as opening:
            figure("onerror").press("o")
        opening.value.wait_for_load_state()
        assert opening.value.evaluate("document.images[0].naturalWidth") > 0 and not problems

    found = dict(labelled(parts(root, f"--amend {tmp_path / 'corrections.csv'}").train))
    assert [found.get(name) for name in wrong] == ["green", None, "red", '=k,"s"']
