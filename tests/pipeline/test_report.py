import shutil

import pytest
from playwright.sync_api import sync_playwright

from pipeline.preview import preview
from tests.utils import generate_in_process, write_labeled_dataset

LABELS = ["<script>alert(1)</script>", "=1+1", "<img src=x>&amp;", "a" * 70]
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    (directory / "text.txt").write_text("\n".join(LABELS))
    options = ["--generator", "pen", "--count", "16", "--text", str(directory / "text.txt")]
    preview(["--recipe", "vietnamese", "--out", str(directory / "out"), *options])
    test_directory = write_labeled_dataset(directory / "test", 4, texts=LABELS)
    evaluation = ["--real-test", test_directory, "--set", "evaluation.steps=2", "evaluation.reader=small"]
    return generate_in_process(directory / "out", *options, *evaluation)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(
    "name", ["report.html", "preview.html", "../out-private/report.html", "../out-private/lift/lift.html"]
)
def test_page_renders_offline_within_viewport_with_labels_escaped(run_directory, browser, name, width):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(page_url := (run_directory / name).resolve().as_uri())
    body_text = page.inner_text("body")
    assert all(label in body_text for label in LABELS)
    assert page.locator("script").count() == 0
    assert [url for url in requests if not url.startswith("data:")] == [page_url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
