"""A JSON Lines file of small records, such as questions or requests. records.py reads those of training text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigpt.data.text import read_blocks
from minigpt.errors import InputError, require


def read_objects(path: Path, example: str, encoding: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, and where it stands, for messages. Blank lines are skipped."""
    for number, line in enumerate(read_blocks(path, encoding, by_line=True), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"{where} is not valid JSON; put one object on each line, such as {example}.") from None
        require(isinstance(record, dict), f"{where} is not a JSON object; write one such as {example}.")
        yield where, record
