"""The site that `make site` builds: whole, linked, described, searchable and offline."""

import ast
import re
import sys
from urllib.parse import quote, unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from chromium import clipped, launched, served, squeezed
from conftest import ROOT, run

import nbhelpers
import tpu_check
from nbhelpers.tools.lessons import all_lessons, read_notebook
from scripts.outline import parts

pytestmark = pytest.mark.later_lesson


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = run(sys.executable, "-m", "scripts.build_site", folder, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def pages(site):
    files = [file for file in site.rglob("*.html") if "_static" not in file.parts]
    return {file: BeautifulSoup(file.read_text(), "html.parser") for file in files}


@pytest.fixture(scope="module")
def address(site):
    with served(site) as address:
        yield address


@pytest.fixture
def browser():
    with launched() as browser:
        yield browser


def test_every_link_leads_somewhere_and_nothing_is_loaded_from_elsewhere(pages):
    anchors = {file: {tag["id"] for tag in page.select("[id]")} for file, page in pages.items()}
    for file, page in pages.items():
        for tag in page.select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag["src"])
            if link.scheme:
                assert tag.name == "a", f"{file.name} loads {link.geturl()}"
                continue
            target = (file.parent / unquote(link.path)).resolve() if link.path else file
            assert target.exists(), f"{file.name}: {link.path}"
            if link.fragment:
                assert link.fragment in anchors[target], f"{file.name}: {link.geturl()}"
        for picture in page.select("img"):
            assert len(picture["alt"].split()) > 3, f"{file.name}: {picture['src']}"


def test_a_lesson_has_its_download_its_charts_descriptions_and_one_next(site, pages):
    for lesson in all_lessons():
        page = pages[site / "notebooks" / f"{lesson.stem}.html"]
        assert page.select_one("a.download")["href"].endswith(lesson.name)
        assert page.select(".cell_output") and not page.select(".prev-page, .next-page")
        outputs = [each for cell in read_notebook(lesson).cells for each in cell.get("outputs", [])]
        charts = [each for each in outputs if "image/png" in each.get("data", {})]
        described = [chart.metadata["image/png"]["alt"] for chart in charts]
        assert [picture["alt"] for picture in page.select(".cell_output img")] == described


def test_a_folded_cell_says_what_it_holds(site, pages):
    folds = [
        each.text for page in pages.values() for each in page.select(".cell summary .collapsed")
    ]
    assert "Record this run" in folds and "Find the image that each row names" in folds
    assert not [text for text in folds if "code cell" in text or text == "Details"]


def test_the_sidebar_follows_the_readme_and_a_lesson_has_one_name(site, pages):
    front = pages[site / "index.html"]
    sidebar = {
        caption.text: [link["href"] for link in caption.find_next_sibling("ul").select("a")]
        for caption in front.select(".sidebar-tree .caption")
    }
    course = [(part, [f"notebooks/{n}.html" for n in names]) for part, names in parts().items()]
    assert list(sidebar.items())[: len(course)] == course
    sidebar["Manual"].remove("docs/python.html")
    assert sidebar["Manual"] == [link["href"] for link in front.select("#manual td:first-child a")]
    for lesson in all_lessons():
        target = f"notebooks/{lesson.stem}.html"
        links = front.select(f':is(.sidebar-tree, #the-course td:first-child) a[href="{target}"]')
        title = pages[site / target].h1.text.removesuffix("¶")
        assert [link.text for link in links] == [title, title]


def test_the_python_reference_is_whole_and_linked(site, pages):
    page = pages[site / "docs" / "python.html"]
    documented = {tag["id"] for tag in page.select("dt[id]")}
    names = set(nbhelpers.__all__) - {"plots", "exercises"}
    names |= {"plots.bars", "exercises.check", "Checkpoints.stopped_early", "Checkpoints.save"}
    names |= {"images.sets.Split.examples", "settings.Settings.draft"}
    assert {f"nbhelpers.{name}" for name in names} <= documented
    assert {f"tpu_check.{name}" for name in tpu_check.__all__} <= documented
    assert "find_max_batch" in page.text and "Alias for field" not in page.text
    assert pages[site / "docs" / "reference.html"].select('article a[href="python.html"]')


def first_result(tab, address, query):
    tab.goto(f"{address}/search.html?q={quote(query)}")
    return tab.locator("ul.search li a").first


@pytest.mark.slow
def test_a_search_for_any_error_puts_its_entry_first(site, pages, browser, address):
    entries = pages[site / "docs" / "troubleshooting.html"].select("article h3")
    assert len(entries) > 60
    tab = browser.new_page()
    for heading in entries:
        expected = f"docs/troubleshooting.html#{heading.parent['id']}"
        for query in heading.text.removesuffix("¶").split(", or "):
            assert first_result(tab, address, query).get_attribute("href") == expected, query


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "page", "heading"),
    [
        ("steps_per_execution", "glossary", "steps_per_execution"),
        ("all-reduce", "glossary", "all-reduce"),
        ("AllReduce", "glossary", "all-reduce"),
        ("OOM", "troubleshooting", "OOM"),
        ("ResourceExhaustedError: Ran out of memory in hbm", "troubleshooting", "OOM"),
        ("out of memory", "troubleshooting", "RESOURCE_EXHAUSTED"),
        ("TPU is already in use", "troubleshooting", "already in use"),
        ("UserWarning: Your input ran out of data; interrupting", "troubleshooting", "ran out"),
        ("A TPU (v5e) is present, but jax cannot see it.", "troubleshooting", "is present"),
        ("its dimension 0 should be divisible by 4, but it is", "troubleshooting", "divisible"),
    ],
)
def test_a_search_opens_at_the_entry(browser, address, query, page, heading):
    tab = browser.new_page(reduced_motion="reduce")
    first_result(tab, address, query).click()
    tab.wait_for_url(re.compile(f"/docs/{page}.html#"))
    assert heading.lower() in tab.locator(":target > h3").inner_text().lower()
    tab.wait_for_function("""() => {
        const {top, bottom} = document.querySelector(":target > h3").getBoundingClientRect();
        return top >= 0 && bottom <= innerHeight }""")


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [390, 1280])
def test_nothing_is_cut_off_or_squeezed(site, pages, browser, address, width, theme):
    tab = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
    # On a phone, code may scroll too. A report's table may not.
    may_scroll = ".table-wrapper, .columns, .text_html:has(.dataframe), .text_html pre"
    may_scroll += ", pre:not(.cell_output pre)" * (width < 1280)
    found = {}
    for file in pages:
        tab.goto(f"{address}/{file.relative_to(site).as_posix()}")
        found[file.name] = clipped(tab, "article", may_scroll) + squeezed(tab, "table.docutils")
    assert {name: texts for name, texts in found.items() if texts} == {}


@pytest.mark.slow
def test_a_copy_button_shows_when_the_keyboard_reaches_it(browser, address):
    tab = browser.new_page(reduced_motion="reduce")
    tab.goto(f"{address}/notebooks/03_keras_fit.html")
    tab.locator("a.download").focus()
    while not tab.locator(".copybtn:focus").count():
        tab.keyboard.press("Tab")
    tab.wait_for_function("getComputedStyle(document.activeElement).opacity == 1", timeout=10_000)


@pytest.mark.slow
def test_copy_gives_python_and_download_gives_a_file(browser, address):
    tab = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    tab.goto(f"{address}/notebooks/03_keras_fit.html")
    tab.locator(".tag_training .cell_input .copybtn").first.click()
    copied = tab.evaluate("navigator.clipboard.readText()")
    assert "strategy.scope()" in ast.unparse(ast.parse(copied))
    with tab.expect_download() as download:
        tab.locator("a.download").click()
    assert download.value.suggested_filename == "03_keras_fit.ipynb"
