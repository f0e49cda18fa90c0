"""Files of records: JSON Lines, JSON arrays, CSV and Parquet. Each record holds a document or a conversation.

JSON records are objects at the top level of the file, one on each line or all in one array. A record with both `text`
and `messages` is read as text, unless --text-field says otherwise. `messages` may also be a string of JSON, as it must
be in a table. The same records give the same corpus in every format.

A table's cells are separated by commas, semicolons, tabs or |, and lines above its header are ignored. In a .tsv file
with several columns, quotation marks are ordinary text if every line has as many tabs as the header and some cell
breaks CSV's rules for quoting.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minigpt.data.chat import Conversation
from minigpt.data.json_records import Records, read_json_records
from minigpt.data.messages import FIELDS, clean, is_list_of_objects, listed, read_completion, read_conversation
from minigpt.data.parquet import read_rows
from minigpt.data.text import NotTextError, file_type, read_blocks
from minigpt.errors import InputError, require

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
PARQUET = ".parquet"
RECORD_FILES = (*JSON_LINES, ".json", *TABLES, PARQUET)
MESSAGES = "messages"
COMPLETION = "completion"
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a spreadsheet may have a title and notes above its header
LONGEST_CELL = 2**31 - 1
CSV_CELL = re.compile(r'[^"]*|"(?:[^"]|"")*"')  # it has no quotation marks, or is quoted, with those inside doubled
PLAIN_TEXT = "To read the file as it is, markup included, add --plain-text."


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter


def read_records(
    path: Path, field: str, encoding: str | None, on_both_fields: Callable[[str], None] | None = None
) -> Iterator[str | Conversation]:
    """The text in each record's `field`, or else its `messages`, or else its `prompt` and `completion`.

    `on_both_fields` gets a warning for each record whose messages or completion are passed over for its `text`.
    """
    for index, (where, record) in enumerate(_records(path, field, encoding)):
        if isinstance(record, str):
            yield clean(record, where)
            continue
        fields = record if isinstance(record, dict) else {}
        present = [name for name in _candidates(field) if name in fields] or [field]
        name = next((name for name in present if fields.get(name) is not None), present[-1])
        if name not in fields:
            message = (
                f"{where} has no text field {field!r}; name the right one with --text-field. Its fields are "
                f"{listed(fields)}. Records must be objects at the top level: one on each line, or all in one array."
            )
            if "prompt" in fields:
                message += " To learn the answers to these prompts, name their field 'completion'."
            if index == 0 and file_type(path) == ".json":  # such a file may well hold settings, and no records
                raise NotTextError(f"{message} {PLAIN_TEXT}")
            raise InputError(message)
        if on_both_fields and name == "text" and fields.get(MESSAGES):
            on_both_fields(
                f"{where} has both 'text' and 'messages'. Using 'text'; for the other, add --text-field messages."
            )
        elif on_both_fields and name == "text" and fields.get(COMPLETION) and "prompt" in fields:
            on_both_fields(
                f"{where} has both 'text' and 'completion'. Using 'text'; to score only completions, remove it."
            )
        is_completion = name == COMPLETION and field != COMPLETION  # --text-field completion reads it as a document
        yield read_completion(fields, where) if is_completion else _document(fields, name, where)


def _candidates(field: str) -> list[str]:
    """The fields that may hold a record's content, in order of preference."""
    return [field, MESSAGES, COMPLETION] if field == "text" else [field]


def _document(record: dict[str, Any], field: str, where: str) -> str | Conversation:
    value = record[field]
    if field.casefold() == MESSAGES and isinstance(value, str) and re.match(r"\s*\[\s*[{\]]", value):
        try:
            value = json.loads(value)  # a table holds a conversation as JSON inside a string
        except (ValueError, RecursionError):
            raise InputError(f"{where} has messages that are not JSON; write them with json.dumps.") from None
    if isinstance(value, str):
        return clean(value, where)
    require(not (field == MESSAGES and value == []), f"{where} is an empty conversation; remove that record.")
    require(
        is_list_of_objects(value),
        f"{where} has {value!r:.40} in its field {field!r}, which is not text; give each record one text, as pandas "
        'does with to_json(orient="records"), or name another field with --text-field.',
    )
    return read_conversation(value, record, where)


def _records(path: Path, field: str, encoding: str | None) -> Records:
    if file_type(path) == PARQUET:
        return read_rows(path, _candidates(field), other_columns=("prompt", "weight", "functions", *FIELDS))
    if file_type(path) in TABLES:
        return _table_rows(path, field, encoding)
    return read_json_records(path, '{"text": "Hello"}', encoding, f"fix it, or leave it out. {PLAIN_TEXT}")


def _table_rows(path: Path, field: str, encoding: str | None) -> Records:
    csv.field_size_limit(LONGEST_CELL)
    header = _find_header(path, field, encoding)
    quoting: Any = csv.QUOTE_NONE if _is_unquoted(header, path, encoding) else csv.QUOTE_MINIMAL
    rows = csv.reader(
        _lines_below(header, path, encoding),
        delimiter=header.delimiter,
        quoting=quoting,
        skipinitialspace=header.is_spaced,
        strict=True,  # otherwise a quotation mark that is never closed would swallow the later rows
    )
    width = len(header.names)
    column = next(name for name in _candidates(field) if name in header.names)
    way_out = 'put each cell that holds a delimiter or a line break in "quotes", and double the quotes inside it'
    where = f"{path}, line {header.line + 1}"
    try:
        for row in rows:
            if _count_filled(row):
                record = dict(zip(header.names, row, strict=False))
                counts = f"{where} has {len(row)} cells, but the header has {width}"
                require(column in record, f"{counts}; add its {column!r} cell, or remove the row.")
                require(not _count_filled(row[width:]), f"{counts}; {way_out}.")
                yield where, record
            where = f"{path}, line {header.line + rows.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where} is not valid CSV ({error}); {way_out}.") from None


def _find_header(path: Path, field: str, encoding: str | None) -> Header:
    """The first line that names the column, in any case. Its delimiter is the one that makes the name a whole cell."""
    lines = list(itertools.islice(read_blocks(path, encoding, by_line=True), HEADER_LINES))
    delimiters = "\t" + DELIMITERS if file_type(path) == ".tsv" else DELIMITERS
    for (index, line), name, delimiter in itertools.product(enumerate(lines), _candidates(field), delimiters):
        names = _cells(line, delimiter)
        if name not in names:
            names = [name if cell.casefold() == name.strip().casefold() else cell for cell in names]
        if name == COMPLETION and field != COMPLETION:
            names = [cell.casefold() for cell in names]  # so that "Prompt" is found too
        # A title is narrower than the table. Below a line as wide as this one, the name is merely a value.
        widest_above = max((_count_filled(_cells(above, delimiter)) for above in lines[:index]), default=0)
        if name in names and widest_above < max(2, _count_filled(names)):
            require(names.count(name) == 1, f"{path} has several columns {name!r}; keep only one.")
            is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            return Header(index + 1, names, delimiter, is_spaced)
    first_line = lines[0].strip()[:200] if lines else ""
    raise NotTextError(
        f"{path} has no column {field!r}; name the right one with --text-field. Its first line is {first_line!r}. "
        f"{PLAIN_TEXT}"
    )


def _lines_below(header: Header, path: Path, encoding: str | None) -> Iterator[str]:
    return itertools.islice(read_blocks(path, encoding, by_line=True), header.line, None)


def _is_unquoted(header: Header, path: Path, encoding: str | None) -> bool:
    """Whether this is a TSV in which quotation marks are ordinary text.

    In such a file, each line is a whole row, and some cell has quotation marks that no CSV writer would write.
    """
    # With one column there are no tabs, so a line inside a quoted cell would also look like a whole row.
    if file_type(path) != ".tsv" or header.delimiter != "\t" or len(header.names) == 1:
        return False
    has_stray_quote = False
    for line in filter(str.strip, _lines_below(header, path, encoding)):
        cells = line.split("\t")
        if len(cells) != len(header.names):
            return False
        has_stray_quote = has_stray_quote or not all(CSV_CELL.fullmatch(cell.strip()) for cell in cells)
    return has_stray_quote


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
