"""An executed notebook as a page for the browser."""

import re
from pathlib import Path

from nbconvert import HTMLExporter

from nbhelpers.tools.lessons import cells_of, collapsed_title, embed_diagrams, read_notebook

# nbconvert's own page shows hidden cells, and clips what is too wide instead of scrolling it.
TEMPLATE = """{% extends "index.html.j2" %}
{% macro collapsible(cell, html) %}{% set title = cell | collapsed_title %}
{% if title %}<details><summary>{{ title }}</summary>{{ html }}</details>
{% else %}{{ html }}{% endif %}{% endmacro %}
{% block input_group %}{{ collapsible(cell, super()) }}{% endblock %}
{% block markdowncell %}{{ collapsible(cell, super()) }}{% endblock %}
{% block html_head_css %}{{ super() }}<style>
main { max-width: 64rem; margin: auto }
.jp-Cell-inputWrapper, .jp-Cell-outputWrapper, .jp-InputArea, .jp-OutputArea { min-width: 0 }
.jp-InputArea-editor .highlight, .jp-RenderedHTMLCommon pre, .jp-RenderedText { overflow-x: auto }
.jp-InputArea-editor pre, .jp-RenderedHTMLCommon :is(pre, pre code), .jp-RenderedText pre {
  white-space: pre
}
.jp-RenderedHTMLCommon table { display: block; overflow-x: auto; table-layout: auto }
.jp-RenderedHTMLCommon :is(td, th) { text-align: left; max-width: none }
.jp-RenderedHTMLCommon :not(pre) > code { overflow-wrap: anywhere }
@media (max-width: 700px) {
  body.jp-Notebook { padding: 0 4px }
  .jp-InputPrompt, .jp-OutputPrompt, .jp-Collapser { display: none !important }
  .jp-RenderedHTMLCommon { padding-right: 0 }
  .jp-RenderedHTMLCommon pre { margin: 1em 0 }
}
</style>{% endblock %}"""


def write_page(executed: Path) -> None:
    """Render a notebook beside itself, with its links to other lessons pointing at their pages."""
    notebook = read_notebook(executed)
    embed_diagrams(notebook)
    for cell in cells_of(notebook, "markdown"):
        cell.source = re.sub(r"\]\((\d\d_\w+)\.ipynb\)", r"](../\1/\1.html)", cell.source)
    # Without these scripts the page loads nothing from the network.
    offline = dict.fromkeys(("mathjax_url", "require_js_url", "mermaid_js_url", "jquery_url"), "")
    exporter = HTMLExporter(raw_template=TEMPLATE, **offline)
    exporter.register_filter("collapsed_title", collapsed_title)
    exporter.log.setLevel("ERROR")
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": executed.stem}})
    executed.with_suffix(".html").write_text(page, encoding="utf-8")
