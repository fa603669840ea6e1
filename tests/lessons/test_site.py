"""The site that `make site` builds: whole, linked, described and free of the network."""

import sys
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT, run

import nbhelpers
from nbhelpers.tools.lessons import all_lessons

pytestmark = pytest.mark.later_lesson


def test_the_site(tmp_path):
    done = run(sys.executable, "-m", "scripts.build_site", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    files = [file for file in tmp_path.rglob("*.html") if "_static" not in file.parts]
    pages = {file: BeautifulSoup(file.read_text(), "html.parser") for file in files}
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

    for lesson in all_lessons():
        page = pages[tmp_path / "notebooks" / f"{lesson.stem}.html"]
        assert page.select_one("a.download")["href"].endswith(lesson.name)
        assert (
            page.select(".prev-page") and page.select(".next-page") and page.select(".cell_output")
        )
    documented = anchors[tmp_path / "docs" / "python.html"]
    names = set(nbhelpers.__all__) - {"plots", "exercises"}
    assert {f"nbhelpers.{name}" for name in names} <= documented
    assert "nbhelpers.training.plan.Plan.steps_per_epoch" in documented
