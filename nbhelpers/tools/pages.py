"""The pages of runs: each executed notebook, and an index of them."""

import html
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import quote, unquote

import jinja2
from nbformat import NotebookNode
from pygments.formatters import HtmlFormatter

from nbhelpers.errors import ParameterError
from nbhelpers.outputs import write_whole
from nbhelpers.tools.lessons import cells_of, collapsed_title, embed_diagrams, read_notebook
from nbhelpers.tools.outcomes import Outcome

INDEX, TITLE = "index.html", "Keras on TPUs: your runs"
PAGE = jinja2.Template(Path(__file__).with_name("page.html.j2").read_text("utf-8"), autoescape=True)
# nbconvert's own cells show hidden source, and drop a chart's description.
CELLS = """{% extends "classic/base.html.j2" %}
{% macro collapsible(cell, html) %}{% set title = cell | collapsed_title %}
{% if title %}<details><summary>{{ title | e }}</summary>{{ html }}</details>
{% else %}{{ html }}{% endif %}{% endmacro %}
{% block input_group %}{{ collapsible(cell, super()) }}{% endblock %}
{% block markdowncell %}{{ collapsible(cell, super()) }}{% endblock %}
{% block data_png %}{% set alt = output | get_metadata("alt", "image/png") %}
{{ super() | replace("<img", '<img alt="' ~ alt | e ~ '"') if alt else super() }}{% endblock %}"""
# Two or more printed lines in a row that have three or more columns.
PRINTED_TABLE = re.compile(r"(?m)(?:^(?=(?: {3}|.*?\S {2}) *\S.*? {2}\S).*(?:\n|\Z)){2,}")
LINK_TO_A_FILE = re.compile(r'(?s)<a href="(?!//)([^":#]+)(#[^"]*)?"[^>]*>(.*?)</a>')


def title_of(notebook: NotebookNode) -> str:
    """The first heading as plain text, or "" if there is none."""
    prose = "\n".join(cell.source for cell in cells_of(notebook, "markdown"))
    heading = re.search(r"(?m)^#+ +(.+)", prose)
    return heading[1].replace("`", "") if heading else ""


def keep_columns(printed: str) -> str:
    """Mark the tables in escaped output, so that they scroll while its sentences wrap."""
    return PRINTED_TABLE.sub(r'<span class="columns">\g<0></span>', printed)


def write_page(executed: Path, outcome: Outcome, top: Path, coming: Collection[Path] = ()) -> None:
    """Render a notebook beside itself. It links to the pages that exist, and those `coming`."""
    from nbconvert import HTMLExporter  # Slow to import, and an index does without it.
    from nbconvert.filters import ansi2html

    def moved(link: re.Match[str]) -> str:
        path, anchor, text = link.groups("")
        if lesson := re.fullmatch(r"(\d\d_\w+)\.ipynb", path):
            page = f"{lesson[1]}/{lesson[1]}.html"
            if (file := executed.parents[1] / page) in coming or file.exists():
                return f'<a href="../{page}{anchor}">{text}</a>'
            return text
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
    page = PAGE.render(
        title=title if outcome.name == executed.stem else f"{outcome.name}: {title}",
        run=outcome,
        index=Path(os.path.relpath(top / INDEX, executed.parent)).as_posix(),
        notebook=LINK_TO_A_FILE.sub(moved, cells),
        styles={"light": HtmlFormatter(), "dark": HtmlFormatter(style="github-dark")},
    )
    write_whole(executed.with_suffix(".html"), page)


def check_index(top: Path) -> None:
    # Release 0.3.0's title ended in "run".
    if (top / INDEX).exists() and TITLE[:-1].encode() not in (top / INDEX).read_bytes():
        raise ParameterError(f"The run would overwrite {top / INDEX}. Choose another folder.")


def write_index(
    top: Path,
    runs: dict[Path, Outcome],
    notes: Iterable[str] = (),
    best: Path | None = None,
    chart: str = "",
) -> None:
    """List the runs in these folders."""
    check_index(top)
    entries = []
    for folder, outcome in runs.items():
        files = [folder / f"{folder.name}.html"] if outcome.code else []  # Or the page is older.
        link = next(filter(Path.exists, [*files, folder / "results.json"]), None)
        entries.append((outcome, link and quote(link.relative_to(top).as_posix()), folder == best))
    write_whole(top / INDEX, PAGE.render(title=TITLE, runs=entries, notes=notes, chart=chart))
