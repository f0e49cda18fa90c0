"""my_model.py: the student's passing answers, in one plain file that later lessons build on."""

import __future__

import ast
import builtins
import linecache
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from minigpt.course.definitions import SOLUTIONS, Definition, definitions_in, with_all_they_use
from minigpt.course.lessons import lesson_of_each_exercise, lesson_paths, solutions_path, topic_of
from minigpt.errors import require
from minigpt.system.files import write_text

FILE = Path("my_model.py")  # in the notebook's folder
OPENING = '''"""My model. Each answer that passes its check in a lesson is copied here, with everything that it uses."""

from __future__ import annotations
'''
PROGRAM = """if __name__ == "__main__":
    import sys

    from minigpt.course.weights import load_weights

    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    print(chat(load_weights("HuggingFaceTB/SmolLM2-135M-Instruct"), question))
"""

Definitions = dict[str, Definition]  # by name
Passes = Callable[[str, Any], bool]  # whether an answer passes the check of this name


class NotKept(Exception):
    """Says why an answer can't go into the file."""


def from_my_model(*names: str) -> Any:
    """Earlier lessons' functions: one, or a tuple of several. Ours fills in only for those that the file lacks."""
    try:
        own = {name: each for name, each in _in_the_file().items() if not each.imports_our_solution}
    except NotKept as problem:
        print(f"{problem} Until then, this lesson uses our solutions.")
        own = {}
    definitions = _our_definitions() | own
    for name in names:
        require(name in definitions, f"Neither {FILE} nor any lesson defines `{name}`; check its spelling.")
    namespace = _run(names, definitions)

    needed = with_all_they_use(names, definitions)
    exercises = [name for name in lesson_of_each_exercise() if name in needed]
    if yours := [name for name in exercises if name in own]:
        print(f"From your {FILE}: {', '.join(yours)}.")
    if ours := [name for name in exercises if name not in own]:
        print(f"Our solutions fill in for what {FILE} lacks: {', '.join(ours)}.")
    return namespace[names[0]] if len(names) == 1 else tuple(namespace[name] for name in names)


def keep(name: str, cells: list[str], passes: Passes) -> None:
    """Copy a function from the notebook's cells into the file. The one named `chat` also makes that a program."""
    try:
        in_cells = _in_the_cells(cells)
        in_file = _in_the_file()
        source = _with_definition(name, in_cells, in_file)
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder) / FILE
            draft.write_text(source, encoding="utf-8")  # Triton reads a kernel's source from its file
            in_draft = definitions_in(source, str(draft))
            _check_the_copy(name, in_draft, in_cells, passes)
            _check_earlier_answers(name, in_draft, in_file, passes)
        becomes_a_program = name == "chat" and "__name__" not in source
        write_text(FILE, f"{source}\n\n{PROGRAM}" if becomes_a_program else source)
    except (NotKept, OSError) as problem:
        print(f"But it was NOT saved in {FILE}. {problem}")
    else:
        print(f"Kept in {FILE}.")


def _with_definition(name: str, in_cells: Definitions, in_file: Definitions) -> str:
    """The file's source, with this definition and all that it uses."""
    if name not in in_cells:
        raise NotKept(f"Define it with `def {name}`, at the top level of a cell.")
    ours = _our_definitions()
    exercises = lesson_of_each_exercise()

    # The cells supply the answer and its helpers. They don't replace a function that a lesson has given,
    # and another exercise gets into the file only by passing its own check. Until then, the file imports ours.
    fixed = (exercises.keys() | (in_file.keys() & ours.keys())) - {name}
    offered = {each: definition for each, definition in in_cells.items() if each not in fixed}
    reached = [each for each in with_all_they_use([name], offered) if each in in_cells]
    for each in reached:
        _check_name_is_free(each, in_cells[each], in_file, exercises[name])
    stand_ins = {each: _import_of_ours(each) for each in exercises}
    definitions = ours | stand_ins | in_file | {each: offered[each] for each in reached if each in offered}

    source = FILE.read_text(encoding="utf-8-sig") if FILE.exists() else OPENING
    for used in with_all_they_use([name], definitions):
        if used not in definitions and not hasattr(builtins, used):
            raise NotKept(f"It uses the notebook's variable `{used}`; compute that inside the function instead.")
        if used in definitions and definitions[used] is not in_file.get(used):
            users = [each for each, definition in definitions.items() if used in definition.uses]
            source = _put(source, used, definitions[used], users)
    return source


def _check_name_is_free(name: str, new: Definition, in_file: Definitions, lesson: str) -> None:
    """A helper must not take the place of something that another lesson relies on."""
    ours = _our_definitions().get(name)
    if ours is None or ours.is_import or new.is_import or ours.file == str(solutions_path(lesson)):
        return
    if not new.is_same_as(in_file.get(name, ours)):
        raise NotKept(f"Another lesson has its own `{name}`; give yours another name.")


def _check_the_copy(name: str, draft: Definitions, in_cells: Definitions, passes: Passes) -> None:
    """The cells' text is not always what ran, and a name may already mean something else in the file."""
    if _works(name, draft, passes):
        return
    lesson_of = lesson_of_each_exercise()
    for used in with_all_they_use([name], in_cells):
        is_of_this_lesson = lesson_of.get(used) == lesson_of[name]
        if used in in_cells and used in draft and not is_of_this_lesson and not draft[used].is_same_as(in_cells[used]):
            raise NotKept(f"That file has its own `{used}`; give yours another name.")
    raise NotKept(
        f"The copy in that file would fail this check. Define it as `def {name}` in a cell with no %% magic, and "
        "assign each constant only once. If you have edited the file, check the functions there that it calls."
    )


def _check_earlier_answers(name: str, draft: Definitions, in_file: Definitions, passes: Passes) -> None:
    """A helper that takes the place of an older one must not break the answers that use it."""
    unchanged = {each for each in in_file.keys() & draft.keys() if in_file[each].is_same_as(draft[each])}
    replaced = in_file.keys() - unchanged - {name}
    for earlier in (each for each in lesson_of_each_exercise() if each in in_file and each != name):
        helpers = [each for each in with_all_they_use([earlier], draft) if each in replaced]
        if helpers and _works(earlier, in_file, passes) and not _works(earlier, draft, passes):
            raise NotKept(f"In that file, `{earlier}` needs its own `{helpers[0]}`; give yours another name.")


def _works(name: str, definitions: Definitions, passes: Passes) -> bool:
    try:
        return passes(name, _run([name], definitions)[name])
    except Exception:  # the student's code can raise anything
        return False


def _run(names: Sequence[str], definitions: Definitions) -> dict[str, Any]:
    """Run only the definitions that these names need, so that a fault elsewhere in the file does no harm."""
    linecache.checkcache()  # so that a traceback shows the file as it is now
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for definition in (definitions[name] for name in with_all_they_use(names, definitions) if name in definitions):
        module = ast.Module([definition.node], [])
        with suppress(ImportError):  # of an extra, which matters only once a function uses it
            exec(compile(module, definition.file, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace


def _put(source: str, name: str, new: Definition, users: list[str]) -> str:
    """Replace or add one definition, and leave the rest as it is: the student may have edited the file."""
    lines = source.rstrip("\n").split("\n")
    in_source = definitions_in(source)
    old = in_source.get(name)
    if old and new.is_import:
        return source
    if old and not old.is_import:
        lines[old.lines.start : old.lines.stop] = [new.text]
        return "\n".join(lines) + "\n"

    body = ast.parse(source).body
    if new.is_function_or_class:  # before its users, which may need it for a default, and before the program
        starts = [each.lines.start for user, each in in_source.items() if user in users and each.is_function_or_class]
        starts += [number for number, line in enumerate(lines) if line.startswith("if __name__")]
        at = min(starts, default=len(lines))
        lines[at:at] = ["", "", new.text] if at == len(lines) else [new.text, "", ""]
    else:  # with the imports, which come before anything that could use it
        at = max((node.end_lineno or 0 for node in body if isinstance(node, ast.Import | ast.ImportFrom)), default=0)
        lines.insert(at, new.text)
    if old and old.imports_our_solution:
        lines.remove(source.split("\n")[old.lines.start])
    return "\n".join(lines) + "\n"


def _in_the_cells(cells: list[str]) -> Definitions:
    """What the cells that have run define. Of their variables, only constants count: the others are the lesson's."""
    found: Definitions = {}
    for cell in cells:
        try:
            definitions = definitions_in(cell)
        except SyntaxError:  # such a cell defined nothing
            continue
        for name, each in definitions.items():
            if each.is_import or each.is_function_or_class or _is_constant(each, found):
                found[name] = each
            elif name in found and not found[name].is_function_or_class:  # a check's cell assigns to a function's name
                del found[name]
    return found


def _is_constant(assignment: Definition, earlier: Definitions) -> bool:
    """Such as 1 / math.sqrt(2) or -torch.inf, but not load_weights("mha")."""
    allowed = {"float", "int", "math"}
    if not any(isinstance(node, ast.Call) for node in ast.walk(assignment.node)):
        allowed |= {name for name, each in earlier.items() if each.is_import}
    return set(assignment.uses) <= allowed


def _in_the_file() -> Definitions:
    try:
        return definitions_in(FILE.read_text(encoding="utf-8-sig"), str(FILE.resolve())) if FILE.exists() else {}
    except (SyntaxError, ValueError) as error:
        raise NotKept(f"{FILE} is not valid Python ({error}); mend it, and run this cell again.") from None


@cache
def _our_definitions() -> Definitions:
    """Those of all the lessons' solutions, whose names all differ."""
    found: Definitions = {}
    for path in (solutions_path(topic_of(lesson)) for lesson in lesson_paths()):
        definitions = definitions_in(path.read_text(encoding="utf-8"), str(path))
        found |= {name: each for name, each in definitions.items() if not each.imports_our_solution}
    return found


def _import_of_ours(name: str) -> Definition:
    line = f"from {SOLUTIONS}.{lesson_of_each_exercise()[name]} import {name}"
    return Definition(ast.parse(line).body[0], f"{line}  # ours, until yours passes", range(0), "<cell>")
