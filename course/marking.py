"""Import a student's Python file, and run its checks. grading.py starts this as a process of its own.

Usage: python -P -m minigpt.course.marking FILE
"""

import __future__

import ast
import os
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from minigpt.course.definitions import definitions_in
from minigpt.course.exercises import Result, exercises_of, fresh_seed, record
from minigpt.course.lessons import lesson_of_each_exercise, project_topic, solutions_path


def topics_in(path: Path) -> list[str]:
    """The file's project, or else the lessons that it has an answer to. This runs none of its code."""
    source = _source_of(path)
    names = [name for name, each in definitions_in(source, path.name).items() if not each.imports_our_solution]
    project = project_topic(source)
    if project:
        return [project] if solutions_path(project).exists() else []
    return list(dict.fromkeys(lesson for name, lesson in lesson_of_each_exercise().items() if name in names))


def results_of(path: Path, seed: int) -> Iterator[Result]:
    topics = topics_in(path)
    module = _imported(path)
    for topic in topics:
        for exercise in exercises_of(topic):
            answer = module if topic.startswith("project_") else getattr(module, exercise.name, None)
            if answer is None:
                yield Result(topic, exercise.name, False, f"Not yet: {path.name} has no {exercise.name}.", None)
            else:
                yield exercise.mark(answer, seed)


def _imported(path: Path) -> ModuleType:
    """Run it one statement at a time, so that an import which fails costs only the answers that need it."""
    module = sys.modules["student"] = ModuleType("student")  # dataclasses look their module up there
    module.__file__ = str(path)
    source = _source_of(path)
    flags = __future__.annotations.compiler_flag if "from __future__ import annotations" in source else 0
    for statement in ast.parse(source).body:
        try:
            exec(compile(ast.Module([statement], []), path, "exec", flags), vars(module))
        except (Exception, SystemExit) as error:  # the student's code can raise anything
            record(Result("", "", False, f"{type(error).__name__}: {error}, in line {statement.lineno}", None))
    return module


def _source_of(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # before the student's file imports Triton
    sys.path.append(os.getcwd())  # the student's other files are here; last, so that none hides a library
    for result in results_of(Path(sys.argv[1]), fresh_seed()):
        record(result)
