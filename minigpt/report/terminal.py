"""Print to the terminal. Text from a user or a model is never read as markup, and control characters are escaped."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

Item = TypeVar("Item")

# All control characters except tab and newline, and the Unicode marks that change the direction of text.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def console(stderr: bool = False, for_a_file: bool = False) -> Console:
    plain = Console(
        stderr=stderr,
        force_terminal=False if for_a_file else None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    if not plain.is_terminal:
        plain.width = 160  # output to a file or a pipe need not wrap at 80 columns
    return plain


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    print(format_table(header, rows), end="")


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]], for_a_file: bool = False) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(one_line(str(cell)) for cell in row))
    output = console(for_a_file=for_a_file)
    with output.capture() as captured:
        output.print(table)
    return captured.get()


def print_json(content: object) -> None:
    print(json.dumps(finite(content)))


def finite(content: object) -> object:
    """Replace NaN and infinity with None, because JSON can't represent them."""
    if isinstance(content, dict):
        return {key: finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [finite(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content


def with_progress(items: Sequence[Item], label: str, show: bool = True, lines: int = 5) -> Iterator[Item]:
    """Yield the items and show progress: a bar on a terminal, or else so many `lines` in all."""
    errors = console(stderr=True)
    if show and errors.is_terminal:
        yield from track(items, label, console=errors, transient=True)
        return
    for done, item in enumerate(items, 1):
        yield item
        lines_due = done * lines // len(items)
        lines_printed = (done - 1) * lines // len(items)
        if show and lines_due > lines_printed:
            errors.print(f"{label}: {done} of {len(items)}")
