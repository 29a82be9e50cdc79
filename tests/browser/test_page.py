"""report.html in a real headless browser."""

import re
import shutil

import pytest
from helpers import tiny

import draftsmith

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium is on PATH")

HOSTILE = '<script>document.title = "ran"</script><img src=x onerror="document.title = `ran`"> ' + "w" * 90
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
# The colour and the size on the screen of every piece of text, and the colour behind it.
TEXTS = """() => [...document.body.querySelectorAll('*')]
  .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim())).map(e => {
    const style = getComputedStyle(e), isDrawn = e instanceof SVGElement, matrix = isDrawn && e.getScreenCTM();
    let back = e;
    while (getComputedStyle(back).backgroundColor == 'rgba(0, 0, 0, 0)') back = back.parentElement;
    const size = parseFloat(style.fontSize) * (isDrawn ? Math.hypot(matrix.a, matrix.b) : 1);
    return [e.textContent, isDrawn ? style.fill : style.color, getComputedStyle(back).backgroundColor, size];
  })"""


def luminance(colour):
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.fixture(scope="module")
def page_file(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    rows = [{"prompt": f"{n} {HOSTILE}", "category": [HOSTILE[:60], "plain"][n % 2]} for n in range(4)]
    keys = {"corpus.max_new_tokens": 12, "train.max_steps": 20, "eval.max_new_tokens": 16, "runtime.dtype": "float32"}
    files = {
        "prompts": tiny.write_rows(folder / "prompts.jsonl", [{"prompt": f"q{n}"} for n in range(20)]),
        "eval_prompts": tiny.write_rows(folder / "eval.jsonl", rows),
    }
    return draftsmith.run("distillspec", **models, **files, out=folder / "run", overrides=keys) / "report/report.html"


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (360, "light"), (1280, "dark")])
def test_it_stands_alone_keeps_text_as_text_and_is_readable(page_file, width, scheme):
    events = []
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": 740}, color_scheme=scheme)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: events.append(str(happening)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(page_file.as_uri(), wait_until="networkidle")
        assert events == [page_file.as_uri()]
        assert page.locator("script, img").count() == 0 and page.title() != "ran"
        assert page.locator(".prompt").first.inner_text().endswith(HOSTILE)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#verdict .tile").first.bounding_box()["y"] < 400
        headings = " ".join(page.locator("h2, figcaption").all_inner_texts())
        for part in ("category", "position", "batch size", "time goes", "Training", "Sample", "unchanged", "Repeating"):
            assert part in headings
        assert page.locator("svg").count() == 3
        assert (luminance(page.evaluate("getComputedStyle(document.body).backgroundColor")) < 0.1) == (scheme == "dark")
        for text, colour, behind, size in page.evaluate(TEXTS):
            darker, lighter = sorted(luminance(one) + 0.05 for one in (colour, behind))
            assert lighter / darker >= 4.5 and size >= 11, text  # WCAG's contrast for body text
