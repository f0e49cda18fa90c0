"""The rows of a Parquet table, a few at a time, so that the table need not fit in memory."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from minigpt.data.json_records import Records
from minigpt.data.messages import listed
from minigpt.data.text import NotTextError, open_bytes
from minigpt.errors import InputError, require

ROWS = 256  # converted at a time
BUFFER = 1 << 20  # bytes read at a time. Without a buffer, pyarrow reads a row group whole, which may be the file.


def read_rows(path: Path, text_columns: Collection[str], other_columns: Collection[str]) -> Records:
    """Only these columns are read. The table must have one of `text_columns`."""
    require(find_spec("pyarrow"), f"Reading {path} needs the pyarrow package; run: pip install pyarrow")
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER, pre_buffer=False)
            names = table.schema_arrow.names
            if not any(name in text_columns for name in names):
                raise NotTextError(
                    f"{path} has no column of text; name one with --text-field. Its columns are {listed(names)}."
                )
            columns = [name for name in names if name in text_columns or name in other_columns]
            batches = table.iter_batches(ROWS, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(row.get(name) is not None for name in text_columns):  # like a blank row of a CSV file
                    yield f"{path}, row {number}", row
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is damaged, or is not Parquet ({error}); restore it from a copy.") from None
