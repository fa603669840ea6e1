"""`python -m scripts.build_site DIR`: the lessons, with their stored outputs, and the manual.

The pages keep their places in the repository, so that the same links work in both.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from sphinx.cmd.build import build_main

import nbhelpers
from nbhelpers.tools.lessons import all_lessons, collapsed_title, read_notebook
from nbhelpers.tools.pages import title_of
from scripts.outline import README, parts
from scripts.site_pages import finish_lesson, label_cells

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "docs" / "site"
# Added here, since in the repository there is no such page to link to.
TO_PYTHON = "The [Python reference](python.rst) has every signature, and each result's fields."


def contents(caption: str, pages: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```\n"])


def manual(readme: str) -> list[str]:
    """The pages of the README's Manual table, in its order, and the Python reference."""
    table = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    pages = re.findall(r"(?m)^\| \[.*?\]\((docs/[\w-]+)\.md\)", table)
    pages.insert(pages.index("docs/reference") + 1, "docs/python")
    return pages


def front_page(titles: dict[str, str]) -> str:
    readme = README.read_text(encoding="utf-8")
    # A site has no folders to browse, and each lesson's page offers its own download.
    readme = readme.replace("](notebooks/colab)", "](docs/runtimes.md#opening-a-lesson)")
    # A lesson has one name here and in the sidebar, and it is always a link.
    for lesson, title in titles.items():
        target = f"(notebooks/{lesson}.ipynb)"
        named = rf"\[\d+\. [^\]]*\]{re.escape(target)}|(?<!\[)`{lesson}`"
        readme = re.sub(named, f"[{title}]{target}", readme)
    sidebar = {part: [f"notebooks/{each}" for each in names] for part, names in parts().items()}
    sidebar |= {"Manual": manual(readme), "About": ["CHANGELOG", "nbhelpers/samples/README"]}
    return readme + "".join(contents(caption, pages) for caption, pages in sidebar.items())


def reference_page() -> str:
    """With a link to the Python reference, under its heading on Python or else at the end."""
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    return re.sub(r"(?m)^## Python.*\n|\Z", rf"\g<0>\n{TO_PYTHON}\n", text, count=1)


def lesson_page(lesson: Path) -> nbformat.NotebookNode:
    notebook = read_notebook(lesson)
    title, _, opening = notebook.cells[0].source.partition("\n")
    download = (
        f"{{download}}`Download this lesson for Colab, Kaggle or Jupyter <colab/{lesson.name}>`"
    )
    notebook.cells[0].source = f"{title}\n\n{download}\n{opening}"
    notebook.metadata.language_info.pygments_lexer = "ipython3"
    for cell in notebook.cells:
        if label := collapsed_title(cell):
            cell.metadata.tags = sorted({*cell.metadata.tags, "hide-input"})
            cell.metadata.mystnb = {"code_prompt_show": label, "code_prompt_hide": label}
    return notebook


def gather(source: Path, lessons: dict[str, nbformat.NotebookNode]) -> None:
    shutil.copytree(ROOT / "docs", source / "docs", ignore=shutil.ignore_patterns("site", ".*"))
    for folder in ("notebooks/diagrams", "notebooks/colab"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("LICENSE", "CHANGELOG.md", "nbhelpers/samples/README.md"):
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, source / file)
    shutil.copy(SITE / "python.rst", source / "docs")
    titles = {name: title_of(notebook) for name, notebook in lessons.items()}
    (source / "index.md").write_text(front_page(titles), encoding="utf-8")
    (source / "docs" / "reference.md").write_text(reference_page(), encoding="utf-8")
    for name, notebook in lessons.items():
        nbformat.write(notebook, source / "notebooks" / f"{name}.ipynb")
    for page in (*source.glob("docs/*.md"), *source.glob("notebooks/*.ipynb")):
        text = page.read_text(encoding="utf-8")
        page.write_text(text.replace("](../README.md", "](../index.md"), encoding="utf-8")


def main(site: Path) -> int:
    nbhelpers.setup(device="cpu")  # The reference imports TensorFlow.
    lessons = {lesson.stem: lesson_page(lesson) for lesson in all_lessons()}
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        gather(source, lessons)
        # A warning, such as a link that leads nowhere, fails the build.
        options = ["--fail-on-warning", "--quiet", "--conf-dir", str(SITE)]
        options += ["--doctree-dir", str(Path(scratch, "doctrees"))]
        if status := build_main([*options, str(source), str(built)]):
            return status
        for name, notebook in lessons.items():
            finish_lesson(built / "notebooks" / f"{name}.html", notebook)
        for page in built.rglob("*.html"):
            label_cells(page)
        shutil.copytree(built, site, dirs_exist_ok=True)
    print(f"The site is in {site}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
