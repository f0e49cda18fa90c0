from __future__ import annotations  # `edited` compiles with this too, so a kernel's annotations need no Triton

import inspect
import linecache
from importlib import import_module

from minigpt.course.exercises import exercises_of


def edited(function, old, new):
    """Our solution, with one piece of its source replaced."""
    source = inspect.getsource(function)
    assert source.count(old) == 1, old
    source = source.replace(old, new)
    name = f"<{function.__name__} with {new!r} for {old!r}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # Triton reads the source
    namespace = dict(function.__globals__)
    exec(compile(source, name, "exec"), namespace)
    return namespace[function.__name__]


def assert_checks_teach(lesson, wrong_answers):
    """Our solutions pass. Each exercise has two or more (answer, words of its hint), and each hint is its own."""
    solutions = import_module(f"minigpt.course.solutions.{lesson}")
    assert list(wrong_answers) == [exercise.name for exercise in exercises_of(lesson)]
    for exercise in exercises_of(lesson):
        result = exercise.judge(getattr(solutions, exercise.name))
        assert result, f"{exercise.name}: {result.message}"
        messages = []
        for answer, words in wrong_answers[exercise.name]:
            result = exercise.judge(answer)
            assert not result and words in result.message, f"{exercise.name}, {words!r}: {result.message}"
            messages.append(result.message)
        assert len(set(messages)) == len(messages) >= 2, exercise.name
