"""A reader who follows "Next", and one who takes the JAX shortcut."""

import re

import pytest
from conftest import ROOT

from nbhelpers.tools.lessons import all_lessons, cells_of, read_notebook
from scripts import outline
from scripts.cells import programs_of

NOTEBOOKS = {path.stem: read_notebook(path) for path in all_lessons()}
LESSONS = list(NOTEBOOKS)
TERMS = re.findall(r"(?m)^### (.*)", (ROOT / "docs" / "glossary.md").read_text())
# The forms in which the prose uses a term, where they are more than its plural.
FORMS = {"trace": "trac(e|es|ed|ing)", "warm-up": "warm.up", "rehearsal": "rehears(al|e)"}


def prose_of(lesson):
    return [cell.source for cell in cells_of(NOTEBOOKS[lesson], "markdown")]


def title_of(lesson):
    return prose_of(lesson)[0].partition("\n")[0].removeprefix("# ")


def walk(lead):
    lesson, visited = "00_quickstart", []
    while lesson:
        assert lesson not in visited
        visited.append(lesson)
        [lesson] = re.findall(rf"(?m)^{lead}.*?\]\((\w+)\.ipynb\)", prose_of(lesson)[-1]) or [None]
    return visited


def test_next_and_the_readme_go_in_number_order():
    in_the_readme = [name for part in outline.parts().values() for name in part]
    assert walk("Next:") == in_the_readme == sorted(LESSONS)


def test_the_jax_shortcut_is_the_one_that_the_readme_names():
    assert [int(lesson[:2]) for lesson in walk("The JAX shortcut")] == [0, 13, 15, 6, 11]
    assert "the JAX shortcut: lessons 0, 13, 15, 6 and 11." in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("lessons", [walk("Next:")[1:7], walk("The JAX shortcut")[1:]])
def test_the_core_and_the_shortcut_are_each_complete(lessons):
    prose = " ".join(" ".join(cell.split()) for lesson in lessons for cell in prose_of(lesson))
    for topic in (
        "diagrams/chip.png",
        "diagrams/matrix_unit.png",
        "start at 128 examples for each",
        "BackupAndRestore",
    ):
        assert topic.lower() in prose.lower()
    programs = "".join(each for lesson in lessons for each in programs_of(int(lesson[:2])))
    for needed in ("mixed_bfloat16", "steps_per_execution", ".export("):
        assert needed in programs


@pytest.mark.parametrize("lead", ["Next:", "The JAX shortcut"])
def test_no_term_is_used_before_it_is_explained(lead):
    """A term is explained where it is in bold. A lesson's opening may name what it will explain."""
    early, unexplained = {}, set(TERMS)
    for lesson in walk(lead):
        cells = [re.sub(r"(?s)```.*?```|!\[.*?\)|\]\(.*?\)", " ", c) for c in prose_of(lesson)]
        opening, _, cells[0] = cells[0].partition("\n## ")
        sections = [" ".join(each.split()) for cell in cells for each in cell.split("\n## ")]
        opening = " ".join(opening.split())
        for term in sorted(unexplained):
            word = rf"(?i:\b{FORMS.get(term, term + 's?')}\b)"
            bold = rf"\*\*`?{word}`?\*\*"
            first_use = next((each for each in sections if re.search(word, each)), "")
            if re.search(bold, opening) or re.search(bold, first_use):
                unexplained.remove(term)
            elif first_use or re.search(word, opening):
                early.setdefault(term, lesson)
    assert early == {}


def test_a_lesson_has_one_name_and_the_readme_lists_each_once():
    assert sorted(name for part in outline.parts().values() for name in part) == list(LESSONS)
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    text = "\n".join(pages + [cell for lesson in LESSONS for cell in prose_of(lesson)])
    named = re.findall(r"\[(\d+\. [^\]]*)\]\([./\w]*?(\d\d_\w+)\.ipynb\)", text)
    assert len(named) > 2 * len(LESSONS) - 2
    assert [name for name, _ in named] == [title_of(lesson) for _, lesson in named]
    for number, lesson in re.findall(r"\[[Ll]esson\s(\d+)\]\([./\w]*?(\d\d)_\w+\.ipynb\)", text):
        assert int(number) == int(lesson)
