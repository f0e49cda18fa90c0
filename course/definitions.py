"""Python source as named pieces: what each top-level statement defines, and which other names it uses."""

import ast
import copy
import symtable
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

SOLUTIONS = "minigpt.course.solutions"


@dataclass(frozen=True)
class Definition:
    """A function, a class, an assignment, or the import of one name."""

    node: ast.stmt
    text: str
    lines: range  # that it takes in its source, counted from 0
    file: str

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_function_or_class(self) -> bool:
        return isinstance(self.node, ast.FunctionDef | ast.ClassDef)

    @property
    def imports_our_solution(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and (self.node.module or "").startswith(SOLUTIONS)

    @cached_property
    def uses(self) -> list[str]:
        """The global names that it reads, in its body or its annotations."""
        tables = [symtable.symtable(self.text, self.file, "exec")]
        names = set()
        for table in tables:
            tables += table.get_children()
            names |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        return sorted(names)

    def is_same_as(self, other: "Definition") -> bool:
        return ast.dump(self.node) == ast.dump(other.node)


def definitions_in(source: str, file: str = "<cell>") -> dict[str, Definition]:
    """By name. A later definition replaces an earlier one, as it does when the source runs."""
    lines = source.split("\n")
    found = {}
    for node in ast.parse(source, file).body:
        first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        own_lines = range(first_line - 1, node.end_lineno or node.lineno)
        whole = Definition(node, "\n".join(lines[own_lines.start : own_lines.stop]), own_lines, file)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = whole
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= dict.fromkeys(_assigned_names(node), whole)
        for name, single in _single_imports(node):
            text = ast.unparse(single)
            if isinstance(node, ast.If | ast.Try):  # it is of an extra, which another machine may lack
                text = f"try:\n    {text}\nexcept ImportError:\n    pass"
            found[name] = Definition(single, text, own_lines, file)
    return found


def with_all_they_use(names: Iterable[str], definitions: Mapping[str, Definition]) -> list[str]:
    """These names and every name that they lead to, each after those that it uses."""
    ordered: list[str] = []
    seen = set()

    def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for used in definitions[name].uses if name in definitions else ():
                visit(used)
            ordered.append(name)

    for name in names:
        visit(name)
    return ordered


def _assigned_names(node: ast.stmt) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def _single_imports(node: ast.stmt) -> Iterator[tuple[str, ast.stmt]]:
    """`from a import b, c` as two imports. One under an `if` or a `try` counts too, as that of an extra does."""
    if isinstance(node, ast.If | ast.Try):
        for inner in node.body:
            yield from _single_imports(inner)
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            single = copy.copy(node)
            single.names = [alias]
            yield alias.asname or alias.name.split(".")[0], single
