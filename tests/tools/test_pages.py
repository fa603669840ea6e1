"""The page of each run, and their index. The notebooks' stored outputs stand in for a kernel."""

import io
import json
from urllib.parse import unquote, urlsplit

import papermill
import pytest
from chromium import clipped, launched, squeezed
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output
from PIL import Image
from tiny_notebooks import HOSTILE, parsed, save, without_kernels

from nbhelpers.tools.cli import main
from nbhelpers.tools.lessons import all_lessons
from nbhelpers.tools.pages import keep_columns


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`nbhelpers run`, which returns its folder."""

    def figures(executed, _):
        if executed.stem == "broken":
            raise papermill.PapermillExecutionError(0, 1, "x", "KeyError", HOSTILE + "y" * 200, [])
        return {"test_accuracy": 0.9876, "model": HOSTILE}

    def run(*notebooks):
        main(["run", *map(str, notebooks), "--out", str(tmp_path / "out")])
        return tmp_path / "out"

    without_kernels(monkeypatch, figures)
    return run


def links(folder):
    return [link["href"] for link in parsed(folder / f"{folder.name}.html").select("a[href]")]


@pytest.fixture
def three_endings(run, tmp_path):
    (skipped := tmp_path / "out" / "17_finetune_language_model").mkdir(parents=True)
    record = {"status": 1, "skipped": True, "error": "Skipped: the hub is out of reach."}
    (skipped / "run.json").write_text(json.dumps(record))
    titled = save(tmp_path / "fine.ipynb", new_markdown_cell(f"# My `own` {HOSTILE}"))
    return run(save(tmp_path / "broken.ipynb", new_code_cell("x")), titled)


def test_a_link_leads_to_a_page_that_exists_or_that_this_command_makes(run, tmp_path):
    prose = (
        "[2](02_b.ipynb#Part) [3](03_c.ipynb) [a replica](../docs/glossary.md#replica) "
        "[a file](results.json) [the web](https://example.org/03_c.ipynb)"
    )
    first, second, third = (
        save(tmp_path / f"{name}.ipynb", new_markdown_cell(prose))
        for name in ("01_a", "02_b", "03_c")
    )
    folder = run(first, second) / "01_a"
    always = {"../index.html", "results.json", "https://example.org/03_c.ipynb"}
    assert set(links(folder)) == {"../02_b/02_b.html#Part", *always}
    assert "2 3 a replica (docs/glossary.md)" in parsed(folder / "01_a.html").text
    assert "../02_b/02_b.html#Part" in links(run(third) / "03_c")


@pytest.mark.slow
def test_the_pages_of_lessons_have_no_dead_link(run):
    files = list(run(*range(3)).glob("*/*.html"))
    assert len(files) == 3
    for file in files:
        found = links(file.parent)
        assert "../index.html" in found
        for link in map(urlsplit, found):
            assert link.scheme or (file.parent / unquote(link.path)).exists(), (file.name, link)


def test_a_chart_has_its_description_and_text_stays_text(run, tmp_path):
    printed = f'{HOSTILE}  a  b\n<a href="01_a.ipynb">c</a>  d  e\n'
    chart = new_output("display_data", {"image/png": "AAAA"})
    chart.metadata = {"image/png": {"alt": HOSTILE}}
    cell = new_code_cell("x", outputs=[chart, new_output("stream", text=printed)])
    out = run(save(tmp_path / "mine.ipynb", new_markdown_cell("# `</title><i>`"), cell))
    page = parsed(out / "mine" / "mine.html")
    assert page.img["alt"] == HOSTILE and page.title.text == "</title><i>"
    assert page.select_one(".columns").text == printed
    assert not page.select("main script, i")


def test_a_page_collapses_hidden_source_and_shows_its_output(run, tmp_path):
    hidden = {"jupyter": {"source_hidden": True}}
    last = new_code_cell("hidden_code", metadata={"tags": ["bookkeeping"], **hidden})
    last.outputs = [new_output("stream", text="its output")]
    cells = "shown_code", new_markdown_cell("hidden prose", metadata=hidden), last
    page = parsed(run(save(tmp_path / "mine.ipynb", *cells)) / "mine" / "mine.html")
    prose, code = (each.extract() for each in page.select("details"))
    assert "hidden prose" in prose.text
    assert code.summary.text == "Record this run" and "hidden_code" in code.text
    assert "shown_code" in page.text and "its output" in page.text


def test_a_hidden_cell_is_labelled_with_its_first_comment_as_text(run, tmp_path):
    cell = new_code_cell("# Read <i>it</i>.\n1", metadata={"jupyter": {"source_hidden": True}})
    page = parsed(run(save(tmp_path / "mine.ipynb", cell)) / "mine" / "mine.html")
    assert page.summary.text == "Read <i>it</i>"


def test_only_a_printed_table_keeps_its_columns():
    table = "        yours  expected\n  rows  3      4\n"
    sentences = "Not yet: look again.\nBefore:  a long sentence\nAfter:   another one\n"
    assert keep_columns(sentences + table) == f'{sentences}<span class="columns">{table}</span>'


def test_a_failed_runs_page_begins_with_its_reason(three_endings):
    page = parsed(three_endings / "broken" / "broken.html")
    assert HOSTILE in page.select_one("header.failed:has(+ main)").pre.text
    assert not page.select("script, i")


def test_the_index_has_titles_endings_and_reasons_as_text(three_endings):
    page = parsed(three_endings / "index.html")
    skipped, broken, fine = entries = page.select("li")
    assert [entry["class"] for entry in entries] == [["skipped"], ["failed"], ["ok"]]
    assert skipped.h2.text == "17_finetune_language_model"
    assert skipped.a is None and "out of reach" in skipped.pre.text
    assert broken.a.text == "broken" and HOSTILE in broken.pre.text
    assert fine.a.text == f"My own {HOSTILE}" and fine.a["href"] == "fine/fine.html"
    assert "test accuracy: 0.9876" in fine.text and f"model: {HOSTILE}" in fine.text
    assert not page.select("script, i")


@pytest.mark.slow
def test_the_index_fits_a_phone_and_each_ending_has_its_colour(three_endings):
    with launched() as browser:
        tab = browser.new_page(viewport={"width": 390, "height": 800})
        tab.goto((three_endings / "index.html").as_uri())
        assert clipped(tab, "body", may_scroll=":not(*)") == []
        colours = "all => all.map(each => getComputedStyle(each).color)"
        assert len(set(tab.locator("li > strong").evaluate_all(colours))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_index_and_a_runs_page_have_the_readers_theme(three_endings, theme):
    with launched() as browser:
        tab = browser.new_page(color_scheme=theme)
        for file in (three_endings / "index.html", next(three_endings.glob("*/*.html"))):
            tab.goto(file.as_uri())
            corner = Image.open(io.BytesIO(tab.screenshot())).convert("L").getpixel((0, 0))
            assert (corner < 128) == (theme == "dark"), file.name


@pytest.mark.slow
def test_nothing_is_cut_off_on_the_page_of_any_lesson(run):
    tables = ".columns, table:not(b + table)"
    with launched() as browser:
        files, found = list(run().glob("*/*.html")), {}
        assert len(files) == len(all_lessons())
        for width, code in ((390, ", .highlight"), (1280, "")):
            tab = browser.new_page(viewport={"width": width, "height": 800})
            for file in files:
                tab.goto(file.as_uri())
                found[file.name, width] = clipped(tab, "main", tables + code)
                found[file.name, width] += squeezed(tab, "main table:not(b + table)")
    assert {where: texts for where, texts in found.items() if texts} == {}
