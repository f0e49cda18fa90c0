"""`minigpt course copy` and `minigpt course grade`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from minigpt.cli.parsing import parse
from minigpt.errors import require, require_number
from minigpt.report.terminal import one_line, print_json, print_table, printable, with_progress


@dataclass(frozen=True)
class CopyOptions:
    """Copy the course's notebooks and projects into a folder, without overwriting any file.

    Examples:
      minigpt course copy my_course
      minigpt course copy handout --no-solutions --source git+https://example.edu/minigpt.git

    Common flags:
      --source URL     Where the notebooks' first cell installs minigpt from, if a student doesn't have it.
      --no-solutions   Make a handout for graded work.
      --solved         Fill in the solutions.
    """

    folder: Positional[Path]
    """The folder for the notebooks. It is created if need be."""
    source: str | None = None
    """What pip should install if minigpt is missing, such as git+URL. Default: the clone that holds the notebook."""
    solved: bool = False
    """Fill in the solutions."""
    solutions: bool = True
    """The exercises are blank either way, but the stored outputs show our results and the package's source. With
    --no-solutions, no file holds an answer or an output."""
    outputs: bool = True
    """Keep the stored outputs. Without them, students can't see a result before they have predicted it."""


@dataclass(frozen=True)
class GradeOptions:
    """Check a project's file, a my_model.py or a lesson's notebook, and list the exercises that pass.

    Examples:
      minigpt course grade my_llama.py
      minigpt course grade submissions/ --time-limit 60 --json

    Common flags:
      --time-limit SECONDS   How long each file may run.
      --json                 Print every exercise's verdict as JSON.
    """

    notebooks: Positional[tuple[Path, ...]]
    """Python files and notebooks, or folders of them. Their code runs with your permissions; the files are not
    changed."""
    time_limit: float = 300
    """The seconds that each file may take."""
    json: bool = False
    """Print the result as one JSON object, instead of a table."""


def copy(args: Sequence[str], prog: str) -> None:
    options = parse(CopyOptions, args, prog)
    require(options.solutions or not options.solved, "--solved and --no-solutions contradict each other; give one.")
    from minigpt.course.lessons import copy_course

    folder = options.folder.expanduser()
    outputs = options.outputs and options.solutions
    written, kept = copy_course(folder, options.source, options.solved, outputs)
    for path in kept:
        print(one_line(f"Left {path} as it is, because it exists already."))
    print(one_line(f"Wrote {len(written)} of the {len(written) + len(kept)} files in {folder.resolve()}"))
    print("Open that folder in Jupyter, and start with 01_attention.ipynb.")


def grade(args: Sequence[str], prog: str) -> None:
    options = parse(GradeOptions, args, prog)
    require_number("time_limit", options.time_limit, high=1e6, ends="()")
    paths = _notebooks_in(options.notebooks)
    from minigpt.course import grading

    if any(path.suffix != ".py" for path in paths):
        grading.require_jupyter()
    grades = []
    for path in with_progress(paths, "Files"):
        if path.suffix == ".py":
            grades += grading.grade_file(path, options.time_limit)
        else:
            grades.append(grading.grade(path, options.time_limit))
    if options.json:
        print_json({"notebooks": [asdict(each) for each in grades]})
        return
    rows = []
    for each in grades:
        missing = ", ".join(exercise["name"] for exercise in each.exercises if not exercise["passed"])
        missing = "all" if each.total and not each.passed else missing
        rows.append((each.notebook, each.lesson or "", f"{each.passed} of {each.total}", missing))
    print_table(["file", "lesson", "passed", "not passed"], rows)
    for each in grades:
        if len(paths) == 1:  # a student is checking their own work
            _print_verdicts(each.exercises)
        if each.problem:
            print(one_line(f"{each.notebook}: {each.problem}"))
        if each.errors:
            print(one_line(f"{each.notebook}: the first error outside a check was {each.errors[0][:200]}"))


def _print_verdicts(exercises: list[dict[str, Any]]) -> None:
    """Any score, and the hint for the next thing to mend."""
    first_failure = [each for each in exercises if not each["passed"]][:1]
    for each in exercises:
        if each in first_failure or (each["passed"] and each["message"] != "Passed."):
            print(printable(f"{each['name']}: {each['message']}"))


def _notebooks_in(paths: Sequence[Path]) -> list[Path]:
    notebooks = []
    for path in paths:
        require(path.exists(), f"{path} does not exist; check the path.")
        if path.is_dir():
            found = sorted([*path.rglob("*.ipynb"), *path.rglob("*.py")])
            notebooks += [each for each in found if each.is_file() and not _is_hidden(each.relative_to(path))]
        else:
            notebooks.append(path)
    require(notebooks, "There is nothing to grade; name .py or .ipynb files, or a folder that holds some.")
    return notebooks


def _is_hidden(path: Path) -> bool:
    """As those in .ipynb_checkpoints and .venv are."""
    return any(part.startswith(".") for part in path.parts)
