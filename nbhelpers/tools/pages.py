"""The pages of runs: each executed notebook, and an index of them."""

import contextlib
import html
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jinja2
from pygments.formatters import HtmlFormatter

from nbhelpers._errors import ParameterError
from nbhelpers.runtime.outputs import write_whole
from nbhelpers.tools.lessons import cells_of, collapsed_title, embed_diagrams, read_notebook
from nbhelpers.tools.outcomes import Outcome

INDEX, TITLE = "index.html", "Keras on TPUs: your runs"
PAGE = jinja2.Template(Path(__file__).with_name("page.html.j2").read_text("utf-8"), autoescape=True)
# nbconvert's own cells show hidden source, and drop a chart's description.
CELLS = """{% extends "classic/base.html.j2" %}
{% macro collapsible(cell, html) %}{% set title = cell | collapsed_title %}
{% if title %}<details><summary>{{ title }}</summary>{{ html }}</details>
{% else %}{{ html }}{% endif %}{% endmacro %}
{% block input_group %}{{ collapsible(cell, super()) }}{% endblock %}
{% block markdowncell %}{{ collapsible(cell, super()) }}{% endblock %}
{% block data_png %}{% set alt = output | get_metadata("alt", "image/png") %}
{{ super() | replace("<img", '<img alt="' ~ alt | e ~ '"') if alt else super() }}{% endblock %}"""
# Two or more printed lines in a row that have three or more columns.
PRINTED_TABLE = re.compile(r"(?m)(?:^(?=(?: {3}|.*?\S {2}) *\S.*? {2}\S).*(?:\n|\Z)){2,}")
LINK_TO_A_FILE = re.compile(r'(?s)<a href="(?!//)([^":#]+)(#[^"]*)?"[^>]*>(.*?)</a>')


def title_of(notebook: Any) -> str:
    """The first heading as plain text, or "" if there is none."""
    prose = "\n".join(cell.source for cell in cells_of(notebook, "markdown"))
    heading = re.search(r"(?m)^#+ +(.+)", prose)
    return heading[1].replace("`", "") if heading else ""


def keep_columns(printed: str) -> str:
    """Mark the tables in escaped output, so that they scroll while its sentences wrap."""
    return PRINTED_TABLE.sub(r'<span class="columns">\g<0></span>', printed)


def linked(page: str, folder: Path) -> str:
    """The page, with a link to each other page that exists by now, and plain text for the rest."""

    def link(found: re.Match[str]) -> str:
        exists = os.path.exists(folder / found[1].partition("#")[0])
        return f'<a data-page="{found[1]}"' + f' href="{found[1]}"' * exists

    return re.sub(r'<a data-page="([^"]*)"(?: href="[^"]*")?', link, page)


def write_page(executed: Path, outcome: Outcome | None = None, index: Path | None = None) -> None:
    """Render a notebook beside itself, under how it ended, with no link that leads nowhere."""
    from nbconvert import HTMLExporter  # Slow to import, and an index does without it.
    from nbconvert.filters import ansi2html

    def moved(link: re.Match[str]) -> str:
        path, anchor, text = link.groups("")
        if lesson := re.fullmatch(r"(\d\d_\w+)\.ipynb", path):
            return f'<a data-page="../{lesson[1]}/{lesson[1]}.html{anchor}">{text}</a>'
        if os.path.exists(executed.parent / unquote(html.unescape(path))):
            return link[0]
        return f"{text} ({path.removeprefix('../')})"  # Such as the manual, which a wheel lacks.

    notebook = read_notebook(executed)
    embed_diagrams(notebook)
    filters = {
        "collapsed_title": collapsed_title,
        "ansi2html": lambda text: keep_columns(ansi2html(text)),
    }
    exporter = HTMLExporter(template_name="basic", raw_template=CELLS, filters=filters)
    exporter.log.setLevel("ERROR")
    cells, _ = exporter.from_notebook_node(notebook)
    title = title_of(notebook) or executed.stem
    light, dark = (HtmlFormatter(style=name) for name in ("default", "github-dark"))
    page = PAGE.render(
        title=title if not outcome or outcome.name == executed.stem else f"{outcome.name}: {title}",
        run=outcome and _entry(outcome, outcome.name),
        index=Path(os.path.relpath(index, executed.parent)).as_posix() if index else f"../{INDEX}",
        notebook=LINK_TO_A_FILE.sub(moved, cells),
        highlighting="\n".join(
            f"@media (prefers-color-scheme: {scheme}) {{"
            f"{''.join(formatter.get_token_style_defs('.highlight'))}}}"
            for scheme, formatter in (("light", light), ("dark", dark))
        ),
    )
    write_whole(executed.with_suffix(".html"), linked(page, executed.parent))


def check_index(top: Path) -> None:
    # Release 0.3.0's title ended in "run".
    if (top / INDEX).exists() and TITLE[:-1].encode() not in (top / INDEX).read_bytes():
        raise ParameterError(f"The run would overwrite {top / INDEX}. Choose another folder.")


def write_index(
    top: Path,
    runs: Iterable[tuple[Path, str, Outcome]],
    notes: Iterable[str] = (),
    best: Path | None = None,
    chart: str = "",
) -> None:
    """List runs, each given as its folder, name and outcome."""
    check_index(top)
    entries = []
    for folder, name, outcome in runs:
        files = [folder / f"{folder.name}.html"] if outcome.code else []  # Or the page is older.
        link = next(filter(Path.exists, [*files, folder / "results.json"]), None)
        href = link and quote(link.relative_to(top).as_posix())
        entries.append(_entry(outcome, name) | {"link": href, "is_best": folder == best})
    write_whole(top / INDEX, PAGE.render(title=TITLE, runs=entries, notes=notes, chart=chart))


def link_pages(folders: Iterable[Path]) -> None:
    """Let each page lead to the pages that were made after it."""
    for folder in folders:
        page = folder / f"{folder.name}.html"
        with contextlib.suppress(OSError, UnicodeError):  # No page, or none of ours.
            before = page.read_text(encoding="utf-8")
            if (after := linked(before, folder)) != before:
                write_whole(page, after)


def _entry(outcome: Outcome, name: str) -> dict[str, Any]:
    parameters = {key: outcome.as_run(key) for key in outcome.parameters}
    facts = {key: text for key, text in outcome.facts().items() if text and key not in parameters}
    return {
        "name": name,
        "state": outcome.state,
        "reason": outcome.error,
        "parameters": parameters,
        "facts": facts,
    }
