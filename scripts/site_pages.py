"""The last touches to the site's pages, for which Sphinx and its theme have no setting."""

import html
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag

from nbhelpers.tools.pages import keep_columns


def replace_content(tag: Tag, markup: str) -> None:
    # Outside a <pre>, the parser would shorten each run of spaces.
    parsed = BeautifulSoup(f"<pre>{markup}</pre>", "html.parser").select("pre")[0]
    tag.clear()
    tag.extend(list(parsed.contents))


def descriptions(notebook: Any) -> list[str]:
    """The alternative text of each chart, which MyST-NB would only take for a whole cell."""
    return [
        output.metadata.get("image/png", {}).get("alt", "A chart, which the text describes.")
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if "image/png" in output.get("data", {})
    ]


def label_cells(file: Path) -> None:
    """On a phone, a table of sentences is shown row under row, with a heading on each cell."""
    page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
    for table in page.select("table.docutils"):
        headings = [heading.get_text() for heading in table.select("thead th")]
        has_sentences = any(len(cell.get_text().split()) > 4 for cell in table.select("td"))
        has_long_code = any(len(code.get_text()) > 40 for code in table.select("td code"))
        if has_long_code or (len(headings) > 2 and has_sentences):
            for row in table.select("tbody tr"):
                for cell, heading in zip(row.select("td"), headings, strict=True):
                    cell["data-heading"] = heading
    file.write_text(str(page), encoding="utf-8")


def finish_lesson(file: Path, notebook: Any) -> None:
    page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
    # A lesson ends with a "Next" of its own, which also knows the JAX shortcut.
    for buttons in page.select(".related-pages"):
        buttons.decompose()
    for chart, text in zip(page.select(".cell_output img"), descriptions(notebook), strict=True):
        chart["alt"] = text
    for printed in page.select(".cell_output .highlight pre"):
        replace_content(printed, keep_columns(html.escape(printed.get_text())))
    file.write_text(str(page), encoding="utf-8")
