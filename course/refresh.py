"""Run the notebooks with our solutions, and store outputs that are small and read well on GitHub.

The exercises' cells stay blank. Each gets our solution as its last output, folded away, which `course copy` removes.

Usage: python course/refresh.py [NOTEBOOK ...]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_output

from minigpt.course.answers import FILE, OPENING
from minigpt.course.definitions import definitions_in
from minigpt.course.lessons import lesson_paths, solutions_for, solutions_path, tagged, topic_of

FOLDED = (
    "<details><summary>Our solution, which the outputs below come from</summary>\n\n```python\n{}\n```\n\n</details>"
)


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    cells = list(notebook.cells)
    solutions = {}
    for cell in tagged(notebook, "exercise"):  # the cell itself runs first, since it may show a bug at work
        solutions[cell["id"]] = "\n\n\n".join(solutions_for(cell["source"], topic_of(path)).values())
        notebook.cells.insert(notebook.cells.index(cell) + 1, new_code_cell(_with_imports(cell, solutions[cell["id"]])))

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / FILE).write_text(_solved_before(path), encoding="utf-8")
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, record_timing=False, coalesce_streams=True, resources=resources).execute()

    notebook.cells = cells
    for number, cell in enumerate((each for each in cells if each.cell_type == "code"), start=1):
        _tidy(cell, number)
        if cell.id in solutions:
            cell.outputs.append(new_output("display_data", {"text/markdown": FOLDED.format(solutions[cell.id])}))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


def _with_imports(cell: Any, solution: str) -> str:
    imports = [each.text for each in definitions_in(cell["source"]).values() if each.is_import]
    return "\n".join([*imports, solution])


def _solved_before(path: Path) -> str:
    """The my_model.py of a student who has done all the earlier lessons."""
    texts: dict[str, str] = {}
    for earlier in (each for each in lesson_paths() if each.name < path.name):
        definitions = definitions_in(solutions_path(topic_of(earlier)).read_text(encoding="utf-8"))
        texts |= {name: each.text for name, each in definitions.items() if not each.imports_our_solution}
    return "\n".join([OPENING, *texts.values()])


def _tidy(cell: Any, number: int) -> None:
    cell.execution_count = number
    cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    for output in cell.outputs:
        if "execution_count" in output:
            output.execution_count = number
        data = output.get("data", {})
        data.pop("text/html", None)  # GitHub runs no scripts, so it gets the inspector's text form
        if "text/markdown" in data:
            data.pop("text/plain")


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(Path(__file__).parent.glob("*.ipynb")):
        started = time.perf_counter()
        refresh(path)
        print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)
