"""The lessons and projects as files: finding them, copying them, and filling in their solutions."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from minigpt.course.definitions import definitions_in
from minigpt.errors import require
from minigpt.system.files import write_text

FOLDER = Path(__file__).parent
Notebook = dict[str, Any]


def lesson_paths() -> list[Path]:
    return sorted(FOLDER.glob("[0-9]*.ipynb"))


def topic_of(path: Path) -> str:
    """03_kv_cache.ipynb -> kv_cache, which also names the lesson's checks, diagrams and solutions."""
    return path.stem.partition("_")[2]


def solutions_path(topic: str) -> Path:
    return FOLDER / "solutions" / f"{topic}.py"


@cache
def lesson_of_each_exercise() -> dict[str, str]:
    """The topic of each exercise, by its name, in the course's order."""
    found: dict[str, str] = {}
    for path in lesson_paths():
        found |= dict.fromkeys(re.findall(r"(\w+) = check\.\1\(", path.read_text(encoding="utf-8")), topic_of(path))
    return found


def project_topic(source: str) -> str | None:
    """A project's file names it in a line such as PROJECT = "llama". Its checks and solution are project_llama.py."""
    line = re.search(r"""^PROJECT = ["'](\w+)["']""", source, re.MULTILINE)
    return f"project_{line[1]}" if line else None


def copy_course(folder: Path, source: str | None, solved: bool, outputs: bool) -> tuple[list[Path], list[Path]]:
    """Write the lessons and the projects. Gives the files that were written, and those left alone as they exist."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file; name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    contents = {path.name: _lesson_text(path, source, solved, outputs) for path in lesson_paths()}
    for path in sorted((FOLDER / "projects").glob("[0-9]*.md")):
        contents[f"project_{path.name}"] = path.read_text(encoding="utf-8")
    for path in sorted((FOLDER / "projects").glob("my_*.py")):
        topic = project_topic(path.read_text(encoding="utf-8"))
        contents[path.name] = (solutions_path(topic) if solved and topic else path).read_text(encoding="utf-8")

    written, kept = [], []
    for name, text in contents.items():
        target = folder / name
        if target.exists() or target.is_symlink():
            kept.append(target)
        else:
            write_text(target, text)
            written.append(target)
    return written, kept


def _lesson_text(path: Path, source: str | None, solved: bool, outputs: bool) -> str:
    notebook = json.loads(path.read_bytes())
    if source is not None:
        _set_source(notebook, source)
    for cell in tagged(notebook, "exercise"):  # refresh.py stores our solution there, for those who only read
        note = {"output_type": "stream", "name": "stdout", "text": "The stored outputs below are our solution's."}
        cell["outputs"] = [*cell["outputs"][:-1], note]
    if not outputs:
        _clear_outputs(notebook)
    if solved:
        fill_in_solutions(notebook, topic_of(path))
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def fill_in_solutions(notebook: Notebook, topic: str) -> None:
    """Replace what each exercise's cell defines by our solution of the same name."""
    for cell in tagged(notebook, "exercise"):
        source = "".join(cell["source"])
        for blank, solution in solutions_for(source, topic).items():
            source = source.replace(blank, solution)
        cell["source"] = source


def solutions_for(cell: str, topic: str) -> dict[str, str]:
    """The source of each function and class in an exercise's cell -> that of our solution."""
    solutions = definitions_in(solutions_path(topic).read_text(encoding="utf-8"))
    blanks = {name: each for name, each in definitions_in(cell).items() if each.is_function_or_class}
    return {blank.text: solutions[name].text for name, blank in blanks.items()}


def tagged(notebook: Notebook, tag: str) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if tag in cell["metadata"].get("tags", [])]


def _clear_outputs(notebook: Notebook) -> None:
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell["outputs"] = []
            cell["execution_count"] = None


def _set_source(notebook: Notebook, source: str) -> None:
    source = source.replace("git+file:///", "git+file://localhost/")  # older pips refuse a git URL that has no host
    (setup,) = tagged(notebook, "setup")
    setup["source"] = re.sub('(?m)^SOURCE = ""', lambda _: f"SOURCE = {source!r}", "".join(setup["source"]))
