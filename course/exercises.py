"""An exercise is a check with a name. It runs a student's answer, prints a verdict, and never stops a notebook."""

import io
import json
import os
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from minigpt.course.answers import keep
from minigpt.course.blocking import borrowed_part, noting_our_versions
from minigpt.course.definitions import SOLUTIONS
from minigpt.course.lessons import lesson_of_each_exercise

RESULTS_FILE = "MINIGPT_RESULTS"  # the grader names a file in this variable, and each result is appended to it


class Hint(Exception):
    """A check raises this with the likely mistake. Any other exception is the student's own."""


@dataclass(frozen=True)
class Result:
    """True if the answer passed."""

    lesson: str
    exercise: str
    passed: bool
    message: str
    answer: Any = field(repr=False)

    def or_solution(self) -> Any:
        """The student's answer if it passed, and otherwise ours, so that the rest of the lesson still runs."""
        if self.passed:
            return self.answer
        print("Until it passes, the rest of the lesson uses our solution.")
        return getattr(import_module(f"{SOLUTIONS}.{self.lesson}"), self.exercise)

    def __bool__(self) -> bool:
        return self.passed

    def _ipython_display_(self) -> None:
        """The verdict has been printed already, so a notebook shows nothing more."""


class Exercise:
    """Decorate a check with this. The check's module names the lesson, and its own name is that of the solution.

    A project's stages are exercises too, whose answer is the student's whole module. A check may return a remark.
    """

    def __init__(self, check: Callable[[Any], str | None]) -> None:
        self.check = check
        self.lesson = check.__module__.rpartition(".")[2]
        self.name = check.__name__

    def __call__(self, answer: Any) -> Result:
        """In a notebook: print the verdict, and keep an answer that passes."""
        result = self.mark(answer, seed=fresh_seed() if RESULTS_FILE in os.environ else 0)
        print(result.message)
        record(result)
        cells = getattr(sys.modules["__main__"], "In", None)  # IPython's list of the cells that have run
        if result and cells:
            keep(self.name, cells, passes)
        return result

    def mark(self, answer: Any, seed: int) -> Result:
        """Judge an answer that must be the student's own work."""
        if answer is None:
            return self._result(answer, f"Not yet: {self.name} was never defined. Its cell may have a syntax error.")
        if borrowed := borrowed_part(answer):
            way_out = "Write your own; in a notebook, run its cell above, and then this one."
            return self._result(answer, f"Not yet: {borrowed} is our solution. {way_out}")
        may_call = getattr(sys.modules[self.check.__module__], "MAY_CALL", ())
        with noting_our_versions(answer, self.lesson, self.name, may_call) as called:
            result = self.judge(answer, seed)
        if called:
            return self._result(answer, f"Not yet: your code calls our own version, {called[0]}. Write that yourself.")
        return result

    def judge(self, answer: Any, seed: int = 0) -> Result:
        """The checks draw their inputs from the generators of torch and random, which get this seed."""
        state = random.getstate()
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                random.seed(seed)
                remark = self.check(answer)
        except NotImplementedError as error:
            if str(error):  # PyTorch raises this too, but always with a message
                return self._result(answer, describe(error))
            return self._result(answer, f"Not yet: {_what_is_blank(error)}")
        except Hint as hint:
            return self._result(answer, f"Not yet: {hint}")
        except (Exception, SystemExit) as error:  # the student's code can raise anything
            return self._result(answer, describe(error))
        finally:
            random.setstate(state)
        return self._result(answer, f"Passed. {remark}" if remark else "Passed.", passed=True)

    def _result(self, answer: Any, message: str, passed: bool = False) -> Result:
        return Result(self.lesson, self.name, passed, message, answer)


def exercises_of(lesson: str) -> list[Exercise]:
    module = import_module(f"minigpt.course.checks.{lesson}")
    return [each for each in vars(module).values() if isinstance(each, Exercise) and each.lesson == lesson]


def passes(name: str, answer: Any) -> bool:
    """Run a lesson's check in silence."""
    checks = import_module(f"minigpt.course.checks.{lesson_of_each_exercise()[name]}")
    with redirect_stdout(io.StringIO()):
        return bool(getattr(checks, name).judge(answer))


def fresh_seed() -> int:
    return random.SystemRandom().randrange(2**31)


def _what_is_blank(error: NotImplementedError) -> str:
    function = traceback.extract_tb(error.__traceback__)[-1].name
    return f"`{function}` still raises NotImplementedError. Fill in that function, run it, and then check again."


def describe(error: BaseException) -> str:
    """The error with its traceback, less the frames of the checks themselves."""
    course = Path(__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    ours = (course / "checks", course / "exercises.py", course / "hints.py", course / "marking.py")
    own_frames = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, ours))]
    lines = [*traceback.format_list(own_frames), *traceback.format_exception_only(error)]
    if isinstance(error, NameError) and error.name in lesson_of_each_exercise():
        lines.append(f'If it is from an earlier lesson, fetch it: {error.name} = from_my_model("{error.name}")')
    return "Not yet: your code raised an error on the check's own small inputs.\n" + "".join(lines).rstrip()


def record(result: Result) -> None:
    if RESULTS_FILE in os.environ:
        row = {"lesson": result.lesson, "exercise": result.exercise, "passed": result.passed, "message": result.message}
        with open(os.environ[RESULTS_FILE], "a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
