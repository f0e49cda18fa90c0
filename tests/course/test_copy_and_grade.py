import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from minigpt.course.checks import kv_cache as check
from minigpt.course.definitions import definitions_in
from minigpt.course.lessons import lesson_of_each_exercise, lesson_paths, solutions_path, tagged
from minigpt.course.solutions import kv_cache as solutions

MISTYPED = "def chunk_mask(new, total)"
CHECK_MISTYPED = "chunk_mask = check.chunk_mask(chunk_mask).or_solution()\nchunk_mask(1, 2)"
IMPORTS = "import torch\nfrom minigpt.course.checks import kv_cache as check"
APPEND = """
def append(cache, name, new):
    cache[name] = torch.cat([cache[name], new], dim=-2) if name in cache else new
    return cache[name]

append = check.append(append).or_solution()
"""


def test_copy_writes_every_lesson_and_overwrites_nothing(cli, tmp_path):
    mine = tmp_path / "03_kv_cache.ipynb"
    mine.write_text("my work")
    outcome = cli("course", "copy", tmp_path, "--source", 'git+https://example.edu/a"b.git')
    assert mine.read_text() == "my work"
    assert f"Left {mine}" in outcome.out
    assert sorted(path.name for path in tmp_path.glob("*.ipynb")) == [path.name for path in lesson_paths()]
    assert len(list(tmp_path.glob("project_*.md"))) == len(list(tmp_path.glob("my_*.py"))) == 3
    assert "<details>" not in (tmp_path / "01_attention.ipynb").read_text(encoding="utf-8")  # which fold our solutions

    (setup,) = tagged(nbformat.read(tmp_path / "01_attention.ipynb", as_version=4), "setup")
    exec(setup.source, names := {})  # the package is installed, so this installs nothing
    assert names["SOURCE"] == 'git+https://example.edu/a"b.git'
    assert cli("course", "copy", mine).refused("is a file")


def test_a_handout_can_hide_the_results(cli, tmp_path):
    assert cli("course", "copy", tmp_path, "--no-outputs").status == 0
    assert "image/png" not in (tmp_path / "01_attention.ipynb").read_text(encoding="utf-8")


def test_a_handout_holds_no_answer_and_no_output(cli, tmp_path):
    assert cli("course", "copy", tmp_path, "--no-solutions", "--solved").refused("contradict")
    assert cli("course", "copy", tmp_path, "--no-solutions").status == 0
    cells = [cell for path in tmp_path.glob("*.ipynb") for cell in nbformat.read(path, as_version=4).cells]
    assert not any(cell.get("outputs") for cell in cells)
    handout = "\n".join([cell.source for cell in cells] + [path.read_text("utf-8") for path in tmp_path.glob("*.py")])
    for name, topic in lesson_of_each_exercise().items():
        solution = definitions_in(solutions_path(topic).read_text(encoding="utf-8"))[name]
        assert solution.text not in handout, name
    assert all("NotImplementedError" in path.read_text("utf-8") for path in tmp_path.glob("*.py"))


def test_a_solved_copy_has_no_blank_left(cli, tmp_path):
    assert cli("course", "copy", tmp_path, "--solved").status == 0
    for path in tmp_path.glob("*.ipynb"):
        cells = tagged(nbformat.read(path, as_version=4), "exercise")
        assert cells and not [cell for cell in cells if "NotImplementedError" in cell.source]


def test_a_check_keeps_the_students_traceback_and_falls_back_to_the_solution(capsys):
    def append(cache, name, new):
        return cache["no such name"]

    result = check.append(append)
    out = capsys.readouterr().out
    assert not result
    assert 'cache["no such name"]' in out and "KeyError" in out and "exercises.py" not in out
    assert result.or_solution() is solutions.append
    assert "our solution" in check.append(result.or_solution()).message  # running the check's cell twice


def test_grade_refuses_what_it_cannot_find_and_survives_what_it_cannot_read(cli, tmp_path):
    assert cli("course", "grade", tmp_path / "absent.ipynb").refused("does not exist")
    assert cli("course", "grade", tmp_path).refused("nothing to grade")
    for name, content in {"a": "{", "b": "[]", "c": json.dumps(new_notebook())}.items():
        (tmp_path / f"{name}.ipynb").write_text(content)
    problems = [each["problem"] for each in cli("course", "grade", tmp_path, "--json").json["notebooks"]]
    assert ["damaged" in problem for problem in problems] == [True, True, False]
    assert "not one of the lessons" in problems[2]


@pytest.mark.slow
def test_grade_counts_what_passes_despite_errors_endless_loops_and_crashes(cli, tmp_path):
    for name, cells in {
        "crashes": [IMPORTS, APPEND, "import os; os._exit(1)"],
        "errs": [IMPORTS, "1 / 0", MISTYPED, CHECK_MISTYPED, APPEND],
        "loops": [IMPORTS, APPEND, "while True: pass"],
        "pretends": [IMPORTS, "print('Passed.')"],
    }.items():
        nbformat.write(new_notebook(cells=[new_code_cell(cell) for cell in cells]), tmp_path / f"{name}.ipynb")
    before = [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    crashes, errs, loops, pretends = cli("course", "grade", tmp_path, "--time-limit", 30, "--json").json["notebooks"]
    assert [each["passed"] for each in (crashes, errs, loops, pretends)] == [1, 1, 1, 0]
    assert "crashed" in crashes["problem"] and "30 s" in loops["problem"]
    assert [error.split(":")[0] for error in errs["errors"]] == ["ZeroDivisionError", "SyntaxError"]
    assert errs["problem"] is None and "chunk_mask was never defined" in str(errs["exercises"])
    assert before == [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    assert f"1 of {errs['total']}" in cli("course", "grade", tmp_path / "errs.ipynb").out
