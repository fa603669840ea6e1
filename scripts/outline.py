"""The parts of the course, which the README sets for the site's sidebar."""

import re
from pathlib import Path

README = Path(__file__).resolve().parents[1] / "README.md"


def parts() -> dict[str, list[str]]:
    """Each heading under the README's "The course", with the lessons that its table lists."""
    course = README.read_text(encoding="utf-8").partition("\n## The course\n")[2]
    sections = course.partition("\n## ")[0].split("\n### ")[1:]
    return {
        section.partition("\n")[0]: re.findall(r"(?m)^\| \[.*?\]\(notebooks/(\w+)\.ipynb", section)
        for section in sections
    }
