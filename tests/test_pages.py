"""The demo and the report, in headless Chromium. Set MSGEN_SCREENSHOTS to a folder to keep pictures of them."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import make_model, make_photos
from playwright.sync_api import expect, sync_playwright

import msgen
from msgen.data.records import read_records, write_records
from msgen.pages.demo import serve
from msgen_cli import main

pytestmark = [
    pytest.mark.skipif(shutil.which("chromium") is None, reason="Chromium is not installed"),
    pytest.mark.filterwarnings("ignore:the length limit ended"),
]
MARKUP = '<img src=x onerror="window.broken=1"> ${1+1} {{7*7}} **b**'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, request):
    """Opens an address as a new visitor. No request may leave it."""
    pages, strays = [], []

    def open_page(address):
        page = browser.new_context(viewport={"width": 1280, "height": 1000}).new_page()
        page.route(
            lambda url: not url.startswith(address), lambda route: (strays.append(route.request.url), route.abort())
        )
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for number, page in enumerate(pages):
        if folder := os.environ.get("MSGEN_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}-{number}.png"), full_page=True)
        assert page.evaluate("window.broken") is None
        page.context.close()
    assert strays == []


@pytest.fixture(scope="module")
def demo():
    model, processor = make_model(vlm=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
        page = serve(msgen.ExplainedVQAPipeline(model, processor=processor), blocks=False, max_new_tokens=120)
    yield page
    page.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ask(page, photo, question):
    page.locator("input[type=file]").set_input_files(photo)
    expect(page.locator(".image-frame img")).to_be_visible()
    page.get_by_label("Question", exact=True).fill(question)
    press(page, "Ask")


def outline(element):
    return element.evaluate("element => getComputedStyle(element).outlineStyle")


def test_two_visitors_explore_their_own_answers(demo, visit, tmp_path):
    assert (demo.server.config.host, demo.analytics_enabled, demo.share) == ("127.0.0.1", False, False)
    pages = [visit(demo.local_url), visit(demo.local_url)]
    press(pages[0], "Evidence test")
    expect(pages[0].get_by_role("alert")).to_have_text("Ask a question first.")
    for number, page in enumerate(pages):
        make_photos()[number].resize((600, 400)).save(path := tmp_path / f"<b>{number}.png")
        ask(page, path, f"Question {number} {MARKUP}")
    for page in pages:
        expect(page.locator("#panel")).to_contain_text("The answer")

    page, edited = pages[0], f"the [{MARKUP}](30, 20, 200, 150) is by the [cup](300, 200, 500, 390)"
    page.get_by_label("Explanation").first.fill("the [cup](9, 9, 1, 1)")
    press(page, "Ask again")
    expect(page.get_by_role("alert")).to_contain_text("reversed corners")
    page.get_by_label("Explanation").first.fill(f"{edited}.")
    press(page, "Ask again")
    expect(page.get_by_label("Explanation").first).to_have_value(edited)
    expect(page.locator("#figure .words")).to_have_text([f"{MARKUP}1", "cup2"])
    assert "cup2" not in pages[1].locator("#figure").inner_text()

    photo, box = (page.locator(f"#figure {part}").bounding_box() for part in ("img", ".box.r2"))
    assert [(box["x"] - photo["x"]) / photo["width"], box["height"] / photo["height"]] == pytest.approx(
        [0.5, 0.475], abs=0.01
    )
    for pointed, lit in ((".words.r2", ".box"), (".box.r2", ".words")):
        page.locator(pointed).hover()
        assert [outline(page.locator(f"{lit}.r{number}")) for number in (1, 2)] == ["none", "dashed"]

    press(page, "Attention map")
    expect(page.locator("#panel .attention img")).to_have_count(2)
    page.get_by_label("Answer").first.fill(MARKUP)
    page.get_by_label("Explanation").first.fill(f"Because {edited}.")
    press(page, "Training record")
    with page.expect_download() as download:
        page.locator("#panel a").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path / "record")
    (record,) = read_records(*(tmp_path / "record").glob("*.jsonl"), require_answer=True)
    assert (record["question"], record["answer"], record["explanation"]) == (f"Question 0 {MARKUP}", MARKUP, edited)
    assert msgen.draw(record["image"], record).width == 600
    press(page, "Evidence test")
    expect(page.locator("#panel")).to_contain_text("Cited boxes hidden")


def test_an_example_answers_at_one_click(demo, visit):
    page = visit(demo.local_url)
    page.get_by_text("Is there a dog?").first.click()
    expect(page.locator("#panel")).to_contain_text("The answer")
    expect(page.locator("#figure .answer")).to_be_visible()


def write_report(folder, count):
    make_photos()[0].resize((600, 400)).save(photo := folder / f"{MARKUP[:11]}.png")
    records = [
        {
            "id": f"{MARKUP}{i}",
            "image": str(photo if i else folder / "gone.png"),
            "question": f"{i} {MARKUP}?",
            "answer": "cup",
        }
        | {"explanation": "a [cup](30, 20, 200, 150)", "type": f"{MARKUP}{i % 90}"}
        for i in range(count)
    ]
    changes = {"explanation": f"a [{MARKUP}](200, 100, 500, 390)"}
    predictions = [
        record | changes | {"answer": "cup" if i % 4 else MARKUP, "score": 1 - i / count}
        for i, record in enumerate(records)
    ]
    write_records(folder / "records.jsonl", records)
    write_records(folder / "predictions.jsonl", predictions)
    files = ["--references", str(folder / "records.jsonl"), "--predictions", str(folder / "predictions.jsonl")]
    assert main(["evaluate", *files, "--no_java", "--json", "--report", str(folder / f"{count}.html")]) == 0
    return folder / f"{count}.html"


def test_the_report_shows_text_as_text_and_stays_small(visit, tmp_path, capsys):
    report = write_report(tmp_path, 100)
    assert json.loads(capsys.readouterr().out)["accuracy"] == 75
    page = visit(report.as_uri())
    assert page.locator("table").first.locator("tr").nth(1).inner_text().split()[:2] == ["accuracy", "75.0"]
    titles = page.locator("h3").all_inner_texts()
    assert [title.split("?")[0] for title in titles] == [f"{i} {MARKUP}" for i in range(0, 80, 4)]
    assert "could not be read" in titles[0]
    assert page.locator(".answer").all_inner_texts()[2:4] == [MARKUP, "cup"]
    assert page.locator("img").count() == 2 * 19
    assert page.locator("polyline").get_attribute("points").split()[-1] == "400.0,180.0"
    assert write_report(tmp_path, 2000).stat().st_size < 1.05 * report.stat().st_size
