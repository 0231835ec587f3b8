"""predict.py --review in a real browser, and the file that it saves."""

import random
import shutil

import pytest

from helpers import TINY, predict, rows_of, train
from listings import labelled, parts
from plainfit.pages import decisions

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
    return dict(labelled(parts(folder / "labels.csv", flags).train))


def names_on(page):
    return [text.strip() for text in page.locator("figcaption small").all_text_contents()]


def test_only_what_was_decided_or_confirmed_is_saved(trained, data, tmp_path, capsys, page):
    rows = predict(capsys, trained, data / "val", "--topk", 2, "--review", tmp_path / "page.html")[1]
    rows.sort(key=lambda row: (row["label"], row["probability"]))
    page.goto((tmp_path / "page.html").as_uri())
    names = names_on(page)
    assert names == [row["path"].split("/")[-1] for row in rows]
    page.locator("figure").first.focus()
    for key in [*"sxaa", "ArrowRight", "k"]:
        page.keyboard.press(key)
    page.get_by_role("button", name="Confirm the rest as red").click()
    page.get_by_role("button", name="Undo").click()
    expected = {names[0]: rows[0]["label_2"], **dict.fromkeys(names[2:5], "blue"), names[5]: "green"}
    assert saved_labels(page, tmp_path) == expected


def test_several_labels_and_only_the_least_sure(data, tmp_path, capsys, monkeypatch, page):
    out = train(data, tmp_path / "out", f"{TINY} --multi-label --epochs 4")
    monkeypatch.setattr(decisions, "MOST_SHOWN", 4)
    predict(capsys, out, data / "val", "--review", tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert "Only the 4 least sure" in page.inner_text("main")
    for number, typed in enumerate(["RED | blue", "_none", "green"]):
        page.locator("figure").nth(number).press("c")
        page.keyboard.press("Control+a")
        page.keyboard.type(f"{typed}\n")
    expected = dict(zip(names_on(page), [("blue", "red"), (), ("green",)], strict=False))
    assert saved_labels(page, tmp_path, "--multi-label") == expected


@pytest.fixture
def review(trained, data, tmp_path, capsys, page):
    shutil.copytree(data / "val", tmp_path / "pile")

    def make():
        predict(capsys, trained, tmp_path / "pile", "--review", tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())

    make()
    return make


SHOWN = """() => [...document.querySelectorAll("figure[data-path]")].map(figure => [
    figure.dataset.path,
    figure.querySelector("input").value.trim() || figure.querySelector("[aria-pressed=true]")?.value
])"""


@pytest.mark.parametrize("seed", range(3))
def test_the_saved_table_equals_what_the_page_shows(review, page, seed):
    rng, figures = random.Random(seed), page.locator("figure")
    actions = [
        lambda: figures.nth(rng.randrange(6)).locator("button").nth(rng.randrange(3)).click(),
        lambda: figures.nth(rng.randrange(6)).locator("input").press_sequentially(rng.choice(["red", "pink", "g"])),
        lambda: figures.nth(rng.randrange(6)).press(rng.choice("ksxcau")),
        lambda: page.keyboard.press(rng.choice(["Enter", "Escape", "Backspace", "ArrowRight", "k", "u"])),
        lambda: page.locator(rng.choice([".undo", ".rest"])).first.click(),
    ]
    for _ in range(3):
        for _ in range(10):
            rng.choice(actions)()
        shown = {path: label for path, label in page.evaluate(SHOWN) if label}
        if rng.random() < 0.7:
            page.reload()
        with page.expect_download() as saving:
            page.get_by_role("button", name="Save").click()
        assert {row["path"]: row["label"] for row in rows_of(saving.value.path())} == shown


def test_undo_takes_back_the_typed_class_and_nothing_else(review, page):
    page.locator("figure").nth(0).press("x")
    page.locator("figure input").nth(1).press_sequentially("pink")
    page.get_by_role("button", name="Undo").click()
    assert [label for _, label in page.evaluate(SHOWN)][:2] == ["_leave_out", None]


def test_choices_outlast_a_double_click_a_reload_and_a_new_page(review, page, data, tmp_path):
    page.locator("figure button").first.dblclick()
    page.locator("figure").nth(1).dispatch_event("keydown", {"key": "л", "code": "KeyK"})
    shutil.copy(data / "train/red/red0_0.png", tmp_path / "pile")
    review()
    assert page.inner_text("output") == "2 of 16 decided"
    page.get_by_role("button", name="Undo").click()
    assert page.inner_text("output") == "1 of 16 decided"


def test_a_sandbox_is_announced_and_the_table_shown(review, page, tmp_path):
    assert page.locator(".sandboxed").is_hidden()
    headers = {"Content-Security-Policy": "sandbox allow-scripts"}
    page.route("**/*", lambda route: route.fulfill(path=tmp_path / "page.html", headers=headers))
    page.goto("http://127.0.0.1/page.html")
    assert page.locator(".sandboxed").is_visible()
    page.get_by_role("button", name="Confirm the rest as red").click()
    page.get_by_role("button", name="Save").click()
    assert page.locator("textarea").input_value().count('"red"') == 5
    page.get_by_role("button", name="Undo").click()
    assert '"red"' not in page.locator("textarea").input_value()


def test_a_click_wins_over_what_was_typed(review, page):
    figure = page.locator("figure").first
    second = figure.locator("button").nth(1)
    figure.locator("input").fill(second.get_attribute("value"))
    second.click()
    assert second.get_attribute("aria-pressed") == "true"
