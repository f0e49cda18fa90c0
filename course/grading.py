"""Grading: run a student's Python file or notebook in a fresh process, and collect what the checks report."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minigpt.course.exercises import RESULTS_FILE, exercises_of
from minigpt.course.lessons import lesson_paths, topic_of
from minigpt.course.marking import topics_in
from minigpt.errors import require

NOT_RUN = "Its check did not run."
STOPPED = "It was stopped after {:g} s. The exercises before that point still count."
CRASHED = "Python exited or crashed. The exercises before that point still count."


@dataclass
class Grade:
    notebook: str  # or the Python file
    lesson: str | None = None
    passed: int = 0
    total: int = 0
    exercises: list[dict[str, Any]] = field(default_factory=list)  # each has name, passed and message
    errors: list[str] = field(default_factory=list)  # of cells that raised, which don't stop the others
    problem: str | None = None  # why the notebook could not be run to its end


def require_jupyter() -> None:
    require(
        find_spec("nbclient") and find_spec("ipykernel"),
        "Grading a notebook needs Jupyter's kernel and client; run `pip install nbclient ipykernel`.",
    )


def grade_file(path: Path, seconds: float) -> list[Grade]:
    """A project's file gets one grade, and my_model.py gets one for each lesson that it has an answer to."""
    try:
        topics = topics_in(path)
    except (SyntaxError, ValueError) as error:
        return [Grade(str(path), problem=f"This is not valid Python: {error}.")]
    except OSError as error:
        return [Grade(str(path), problem=f"It can't be read: {error.strerror}.")]
    if not topics:
        return [Grade(str(path), problem="It has no answer to any lesson, and no project's line PROJECT = ...")]

    problem = None
    with _scratch_folder(path) as folder:
        log = folder / "results.jsonl"
        program = [sys.executable, "-P", "-m", "minigpt.course.marking", str(path.resolve())]
        quiet: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        try:
            if subprocess.run(program, cwd=folder, env=_environment(log), timeout=seconds, **quiet).returncode:
                problem = CRASHED
        except subprocess.TimeoutExpired:
            problem = STOPPED.format(seconds)
        rows = _rows_of(log)
    grades = [_with_results(Grade(str(path), topic), rows) for topic in topics]
    unfinished = [each for each in grades if each.exercises[-1]["message"] == NOT_RUN]
    (unfinished or grades)[0].problem = problem
    grades[0].errors = [row["message"] for row in rows if not row["lesson"]]
    return grades


def grade(path: Path, seconds: float) -> Grade:
    """One bad notebook must not stop a class's grading, so its fault becomes the grade's `problem`."""
    import nbformat

    result = Grade(str(path))
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        result.lesson = _lesson_of(notebook)
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError):
        result.problem = "This is not a Jupyter notebook, or it is damaged."
        return result
    if result.lesson is None:
        result.problem = "This is not one of the lessons: it imports no lesson's checks."
        return result

    with _scratch_folder(path) as folder:
        log = folder / "results.jsonl"
        result.problem = _run(notebook, folder, log, seconds)
        rows = _rows_of(log)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    result.errors = [f"{each.ename}: {each.evalue}" for each in outputs if each.output_type == "error"]
    return _with_results(result, rows)


@contextmanager
def _scratch_folder(submission: Path) -> Iterator[Path]:
    """It has copies of the Python files beside the submission, such as my_model.py, so the originals stay unchanged."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for path in submission.parent.glob("*.py"):
            if path.is_file() and os.access(path, os.R_OK):
                shutil.copyfile(path, Path(folder) / path.name)
        yield Path(folder)


def _environment(log: Path) -> dict[str, str]:
    log.touch()
    return {**os.environ, RESULTS_FILE: str(log), "MINIGPT_QUICK": "1"}


def _rows_of(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines() if line.endswith("}")]


def _with_results(grade: Grade, rows: list[dict[str, Any]]) -> Grade:
    latest = {row["exercise"]: row for row in rows if row["lesson"] == grade.lesson}
    for exercise in exercises_of(str(grade.lesson)):
        row = latest.get(exercise.name, {"passed": False, "message": NOT_RUN})
        grade.exercises.append({"name": exercise.name, "passed": row["passed"], "message": row["message"]})
    grade.passed = sum(each["passed"] for each in grade.exercises)
    grade.total = len(grade.exercises)
    return grade


def _lesson_of(notebook: Any) -> str | None:
    """A notebook is known by the checks that it imports, since students rename their files."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    imported = re.findall(r"^from minigpt\.course\.checks import (\w+)", code, re.MULTILINE)
    topics = [topic_of(path) for path in lesson_paths()]
    return next((name for name in imported if name in topics), None)


def _run(notebook: Any, folder: Path, log: Path, seconds: float) -> str | None:
    from nbclient import NotebookClient
    from nbclient.exceptions import CellTimeoutError, DeadKernelError

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            # A syntax error leaves an answer undefined. Its check must still run, so that our solution stands in.
            cell.source = re.sub(r"(?m)^(\w+) = check\.\1\(\1\)", r'\1 = check.\1(globals().get("\1"))', cell.source)
    deadline = time.monotonic() + seconds
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        allow_errors=True,
        timeout_func=lambda _: max(1, round(deadline - time.monotonic())),
        shutdown_kernel="immediate",
        resources={"metadata": {"path": folder}},
    )
    try:
        with client.setup_kernel(env=_environment(log), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
            for index, cell in enumerate(notebook.cells):
                if time.monotonic() > deadline:
                    raise CellTimeoutError
                client.execute_cell(cell, index)
    except CellTimeoutError:
        return STOPPED.format(seconds)
    except DeadKernelError:
        return CRASHED
    return None
