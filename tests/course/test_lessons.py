"""What every lesson must be, and that each runs from top to bottom, blank or solved."""

import json
import re

import pytest

from minigpt.course.definitions import definitions_in
from minigpt.course.exercises import exercises_of
from minigpt.course.grading import grade
from minigpt.course.lessons import fill_in_solutions, lesson_paths, solutions_path, tagged, topic_of

every_lesson = pytest.mark.parametrize("path", lesson_paths(), ids=topic_of)


def text_of(notebook, kind):
    return "\n".join("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind)


@every_lesson
def test_a_lesson_has_its_parts(path):
    notebook, exercises = json.loads(path.read_bytes()), exercises_of(topic_of(path))
    prose, code = text_of(notebook, "markdown"), text_of(notebook, "code")
    words = re.findall(r"[A-Za-z][\w'-]+", re.sub(r"\$\$.*?\$\$|\$.*?\$|\(http.*?\)", "", prose, flags=re.DOTALL))
    assert 950 <= len(words) <= 2000
    for part in ("$$", "**Predict", "## Find the bug", "## Recap", "https://arxiv.org/"):
        assert part in prose
    assert "course.solutions" not in code
    assert not re.search(r"\]\((?!https://|#)", prose)  # a copied lesson has no neighbours to link to
    assert 4 <= len(exercises) == len(tagged(notebook, "exercise")) <= 8
    assert re.findall(r"^(\w+) = check\.\1\(\1\)\.or_solution\(\)", code, re.MULTILINE) == [e.name for e in exercises]


@every_lesson
def test_a_lesson_is_stored_blank_with_the_outputs_of_its_solutions(path):
    notebook = json.loads(path.read_bytes())
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    images = ["".join(each["data"]["text/plain"]) for each in outputs if "image/png" in each.get("data", {})]
    diagrams = [text for text in images if text.startswith("Diagram: ")]
    assert 2 <= len(diagrams) < len(images)
    printed = "".join("".join(each.get("text", "")) for each in outputs)
    assert (printed.count("Not yet"), printed.count("Passed.")) == (0, len(exercises_of(topic_of(path))))
    assert printed.count("Kept in my_model.py") == printed.count("Passed.")
    assert "fill in" not in printed
    assert not re.search(r"/(tmp|home|root|Users)/", printed)
    assert "error" not in [each["output_type"] for each in outputs]
    assert path.stat().st_size < 400_000


def test_no_two_lessons_define_the_same_name():
    """They all go into one file."""
    sources = [solutions_path(topic_of(path)).read_text(encoding="utf-8") for path in lesson_paths()]
    names = [name for source in sources for name, each in definitions_in(source).items() if not each.is_import]
    assert len(names) == len(set(names))


def test_all_lessons_have_the_same_first_code_cell():
    setups = set()
    for path in lesson_paths():
        notebook = json.loads(path.read_bytes())
        assert tagged(notebook, "setup") == [cell for cell in notebook["cells"] if cell["cell_type"] == "code"][:1]
        setups.add(re.sub(r"zoo\[\w+\]", "zoo", "".join(tagged(notebook, "setup")[0]["source"])))
    assert len(setups) == 1


@pytest.mark.slow
@every_lesson
@pytest.mark.parametrize("is_solved", [False, True], ids=["blank", "solved"])
def test_the_solutions_get_full_marks_and_a_blank_lesson_gets_none(path, is_solved, tmp_path, monkeypatch):
    if is_solved and topic_of(path) == "flash":
        pytest.importorskip("triton")
    monkeypatch.delenv("MINIGPT_DATA", raising=False)
    notebook = json.loads(path.read_bytes())
    if is_solved:
        fill_in_solutions(notebook, topic_of(path))
    (tmp_path / "mine.ipynb").write_text(json.dumps(notebook), encoding="utf-8")
    result = grade(tmp_path / "mine.ipynb", seconds=600)
    assert (result.problem, result.errors) == (None, [])
    assert result.passed == (result.total if is_solved else 0), result.exercises
    assert "did not run" not in str(result.exercises)
