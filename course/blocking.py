"""An answer must do its own work. While it is checked, a call from it into one of our versions fails the check.

This stops a wrapper around a solution, however that was imported. It is no defence against a determined cheat.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

from minigpt.course.definitions import SOLUTIONS
from minigpt.course.lessons import FOLDER, lesson_of_each_exercise, lesson_paths, topic_of

OUR_MODEL = ("model.py", "layers.py", "decoding.py", "attention/", "kernels/", "cache/plain.py")
BLOCKED = (*OUR_MODEL, "cache/policies/", "serving/", "lab/", "course/solutions/", "transformers/")
SOLUTIONS_FOLDER = str(FOLDER / "solutions")
TOPICS = [topic_of(path) for path in lesson_paths()]


def borrowed_part(answer: Any) -> str | None:
    """The name of what is ours, if the answer is that itself, or is a project's file that takes it as it is."""
    is_project = isinstance(answer, ModuleType)
    prefix = f"{SOLUTIONS}.project" if is_project else "minigpt."
    for part in vars(answer).values() if is_project else [answer]:
        part = getattr(part, "func", part) if callable(part) else None  # a functools.partial
        for each in part.__mro__ if isinstance(part, type) else [part]:
            is_solution = not is_project and _file_of(each).startswith(SOLUTIONS_FOLDER)
            if is_solution or str(getattr(each, "__module__", "")).startswith(prefix):
                return str(getattr(each, "__name__", each))
    return None


@contextmanager
def noting_our_versions(answer: Any, lesson: str, exercise: str, may_call: Sequence[str]) -> Iterator[list[str]]:
    """Gives a list, which gets the name of each function of ours that the answer calls and should not."""
    function = getattr(answer, "func", answer)  # a functools.partial
    home = answer.__name__ if isinstance(answer, ModuleType) else getattr(function, "__module__", None)
    called: list[str] = []

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        path = _path_in_package(frame)
        if not path.startswith(BLOCKED) or path.startswith(tuple(may_call)):
            return
        name = frame.f_code.co_qualname.split(".")[0]
        is_only_imported = name == "<module>"
        if (
            not is_only_imported
            and _is_called_from(home, frame)
            and not _is_an_earlier_part(path, name, lesson, exercise)
        ):
            called.append(f"{frame.f_code.co_qualname} in {path}")

    before = sys.gettrace()
    sys.settrace(on_call)  # as a debugger does, but it asks only about calls, and not about each line
    try:
        yield called
    finally:
        sys.settrace(before)


def _path_in_package(frame: FrameType) -> str:
    """Such as kernels/reference.py, or "" for code that is neither ours nor transformers'."""
    module = frame.f_globals.get("__name__") or ""
    if module.startswith(("minigpt.", "transformers.models.")):
        return module.removeprefix("minigpt.").replace(".", "/") + ".py"
    _, is_solution, name = frame.f_code.co_filename.rpartition(SOLUTIONS_FOLDER)  # one that stands in, in a lesson
    return f"course/solutions/{name[1:]}" if is_solution else ""


def _is_called_from(home: str | None, frame: FrameType) -> bool:
    """Whether the student's code made this call, perhaps through PyTorch's, and not a check or the package."""
    caller = frame.f_back
    while caller is not None and not _path_in_package(caller):
        if caller.f_globals.get("__name__") == home:
            return True
        caller = caller.f_back
    return False


def _is_an_earlier_part(path: str, name: str, lesson: str, exercise: str) -> bool:
    """Our solutions may stand in for earlier exercises that the student has skipped."""
    topic = path.removeprefix("course/solutions/").removesuffix(".py")
    if lesson not in TOPICS or topic not in TOPICS:
        return False
    exercises = list(lesson_of_each_exercise())
    if topic == lesson and name in exercises:
        return exercises.index(name) < exercises.index(exercise)
    return TOPICS.index(topic) <= TOPICS.index(lesson)


def _file_of(function: Any) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "")
