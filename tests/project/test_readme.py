"""The README and the tour say how long the core is. These tests hold them to the files, within a tenth."""

import re

import pytest

from helpers import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")
TOUR = (ROOT / "docs/tour.md").read_text(encoding="utf-8")
STATED_LINES = {ROOT / path: int(lines) for path, lines in re.findall(r"\]\(([\w/]+\.py)\) \((\d+)\)", README)}


def lines_of(*paths):
    return sum(len(path.read_text(encoding="utf-8").splitlines()) for path in paths)


def stated_total(text):
    return int(re.search(r"about ([\d,]+) lines", text)[1].replace(",", ""))


def the_tours_core():
    """What the tour says of the files to read first, and what it says of the rest."""
    section = TOUR.split("## The core, in reading order")[1].split("\n## ")[0]
    return section.split("The rest of the core")


def files_in(text):
    return {ROOT / path for path in re.findall(r"\]\(\.\./([\w/]+\.py)\)", text)}


def test_the_readme_lists_the_files_that_the_tour_reads_first():
    first, _ = the_tours_core()
    assert ROOT / "minigpt/model.py" in STATED_LINES
    assert STATED_LINES.keys() == files_in(first)


@pytest.mark.parametrize("path", STATED_LINES, ids=lambda path: path.name)
def test_a_file_of_the_core_is_as_long_as_the_readme_says(path):
    assert STATED_LINES[path] == pytest.approx(lines_of(path), rel=0.1)


def test_the_core_is_as_long_as_the_readme_and_the_tour_say():
    _, rest = the_tours_core()
    assert stated_total(README) == pytest.approx(lines_of(*STATED_LINES), rel=0.1)
    assert stated_total(rest) == pytest.approx(lines_of(*files_in(rest)), rel=0.1)
