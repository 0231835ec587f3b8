"""predict.py --review in a real browser, and the file that it saves."""

import shutil

import pytest

from helpers import TINY, options, predict, train
from listings import labelled
from plainfit.pages import review_page
from plainfit.splits import layouts

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium")).new_context(offline=True).new_page()


def saved_labels(page, folder, flags=""):
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save").click()
    assert saving.value.suggested_filename == "labels.csv"
    saving.value.save_as(folder / "labels.csv")
    return dict(labelled(layouts.open_parts(options(flags, folder / "labels.csv"))[0]))


def names_on(page):
    return [text.strip() for text in page.locator("figcaption small").all_text_contents()]


def test_only_what_was_decided_or_confirmed_is_saved(trained, data, tmp_path, capsys, page):
    rows = predict(capsys, trained, data / "val", "--topk", 2, "--review", tmp_path / "page.html")[1]
    rows.sort(key=lambda row: (row["label"], row["probability"]))
    page.goto((tmp_path / "page.html").as_uri())
    names = names_on(page)
    assert names == [row["path"].split("/")[-1] for row in rows]
    page.locator("figure").first.focus()
    for key in "sxak":
        page.keyboard.press(key)
    page.get_by_role("button", name="Confirm the rest as red").click()
    page.get_by_role("button", name="Undo").click()
    expected = {names[0]: rows[0]["label_2"], **dict.fromkeys(names[2:5], "blue"), names[5]: "green"}
    assert saved_labels(page, tmp_path) == expected


def test_several_labels_and_only_the_least_sure(data, tmp_path, capsys, monkeypatch, page):
    out = train(data, tmp_path / "out", f"{TINY} --multi-label --epochs 4")
    monkeypatch.setattr(review_page, "MOST_SHOWN", 4)
    predict(capsys, out, data / "val", "--review", tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert "Only the 4 least sure" in page.inner_text("main")
    for number, typed in enumerate(["RED | blue", "_none", "green"]):
        page.locator("figure").nth(number).press("c")
        page.keyboard.press("Control+a")
        page.keyboard.type(f"{typed}\n")
    expected = dict(zip(names_on(page), [("blue", "red"), (), ("green",)], strict=False))
    assert saved_labels(page, tmp_path, "--multi-label") == expected
