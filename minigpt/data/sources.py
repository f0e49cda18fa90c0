"""Where training text comes from: files, Python's own reference text, or Tiny Shakespeare.

PDF, RTF, Word and similar formats are refused by name. A run's own files never count as data, even if --data and --out
are the same folder, and the files of --val-data are left out of --data.
"""

import hashlib
import http.client
import logging
import os
import re
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from minigpt.data.chat import Conversation
from minigpt.data.records import JSON_LINES, PARQUET, RECORD_FILES, read_records
from minigpt.data.text import BLOCK, NotTextError, file_type, read_blocks
from minigpt.errors import InputError, require
from minigpt.system.files import atomic_file, holds_a_run
from minigpt.system.machine import cache_folder

log = logging.getLogger(__name__)

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
SHAKESPEARE_FILE = "tinyshakespeare.txt"
LARGEST_DOWNLOAD = 1 << 24
TOKEN_FILE = ".bin"

# A tokenizer never joins a word to the space after it, so cutting the text there does not change its tokens.
LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


class Piece(NamedTuple):
    text: str
    starts_document: bool


class Source:
    """The documents in some files, as a stream of pieces. It can be read many times, and need not fit in memory.

    `names` are files, folders or "shakespeare". With no names, the source is Python's reference text.
    With `plain_text`, .json, .csv and .tsv files are read as they are, and the gzipped files in folders are skipped.
    JSON Lines files are still read as records. The files in `leave_out` are passed over in folders, with no message.
    """

    def __init__(
        self,
        names: Sequence[str] = (),
        *,
        encoding: str | None = None,
        text_field: str = "text",
        plain_text: bool = False,
        leave_out: Sequence[Path] = (),
    ) -> None:
        self.encoding = encoding
        self.text_field = text_field
        self.plain_text = plain_text
        self.leave_out = leave_out
        self._has_named_field = False
        self.files: list[Path] = []
        for path in map(data_path, names):
            self.files += self._files_in(path) if path.is_dir() else [path]
        self._check_files(names)
        if plain_text and any(file_type(path) in JSON_LINES for path in self.files):
            log.warning("--plain-text does not apply to .jsonl and .ndjson files, which are still read as records.")

    def __iter__(self) -> Iterator[Piece]:
        for blocks in self._documents():
            for index, text in enumerate(_cut_between_words(blocks)):
                yield Piece(text, starts_document=index == 0)

    def start(self, characters: int) -> str:
        """The first `characters` characters, with a line break between documents."""
        text = ""
        for piece in self:
            if piece.starts_document and text:
                text += "\n"
            text += piece.text
            if len(text) >= characters:
                break
        return text[:characters]

    def holds_conversations(self) -> bool:
        """Whether the source has records of `messages` or completions. It may then have nothing else."""
        first_records = (next(self._records(path), None) for path in self.files if self._has_records(path))
        return any(isinstance(record, Conversation) for record in first_records)

    def conversations(self) -> Iterator[Conversation]:
        for path in self.files:
            mixed = (
                f"The data mixes conversations or completions with plain text, which {path} holds; give only one kind."
            )
            require(self._has_records(path), mixed)
            for record in self._records(path):
                if isinstance(record, str):
                    raise InputError(mixed)
                yield record

    def _documents(self) -> Iterator[Iterator[str]]:
        """Each document, as a stream of blocks of text."""
        if not self.files:
            yield _blocks(python_reference())
        for path in self.files:
            if not self._has_records(path):
                yield read_blocks(path, self.encoding)
                continue
            for record in self._records(path):
                if not isinstance(record, str):
                    raise InputError(f"The data mixes plain text with conversations, in {path}; give only one kind.")
                yield _blocks(record)

    def _has_records(self, path: Path) -> bool:
        return file_type(path) in ((*JSON_LINES, PARQUET) if self.plain_text else RECORD_FILES)

    def _records(self, path: Path) -> Iterator[str | Conversation]:
        return read_records(path, self.text_field, self.encoding, on_both_fields=self._name_field)

    def _name_field(self, warning: str) -> None:
        if not self._has_named_field:
            log.warning("%s", warning)
        self._has_named_field = True

    def _files_in(self, folder: Path) -> list[Path]:
        """The files that we can read in a folder and its subfolders. Each skipped one is logged."""
        files = []
        for entry in sorted(folder.iterdir()):
            if entry in self.leave_out:
                continue
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                log.warning("Skipping %s: it is hidden.", entry)
            elif holds_a_run(entry):
                log.warning("Skipping %s: it holds a model or a training run.", entry)
            elif entry.is_dir() and not entry.is_symlink():
                files += self._files_in(entry)
            elif not entry.is_file():
                log.warning("Skipping %s: it is not a text file.", entry)
            elif entry.suffix.lower() == TOKEN_FILE:  # it may hold weights, or the validation split
                log.warning("Skipping %s: a file of token ids is read only if you name it.", entry)
            elif self.plain_text and entry.suffix.lower() == ".gz":
                log.warning("Skipping %s: --plain-text skips a folder's gzipped files. Name it to read it.", entry)
            elif self._is_readable(entry):
                files.append(entry)
        return files

    def _is_readable(self, path: Path) -> bool:
        try:
            if file_type(path) != PARQUET:
                next(read_blocks(path, self.encoding), None)
            if self._has_records(path) and file_type(path) not in JSON_LINES:  # it may hold settings or numbers
                next(read_records(path, self.text_field, self.encoding), None)
        except NotTextError as reason:
            log.warning("Skipping a file: %s", reason)
            return False
        return True

    def _check_files(self, names: Sequence[str]) -> None:
        require(self.files or not names, f"There are no text files in {', '.join(names)}; name another folder.")
        require(
            self.text_field == "text" or any(map(self._has_records, self.files)),
            "--text-field applies only to the records in .jsonl, .json, .csv and .parquet files; remove it.",
        )


def data_path(name: str) -> Path:
    return shakespeare() if name == "shakespeare" else Path(name).expanduser()


def python_reference() -> str:
    """About half a megabyte of prose that ships with the interpreter, so it needs no network."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def shakespeare(url: str = SHAKESPEARE_URL, sha256: str = SHAKESPEARE_SHA256) -> Path:
    """The path of Tiny Shakespeare. It is downloaded once, unless the folder named by MINIGPT_DATA has a copy."""
    folder = os.environ.get("MINIGPT_DATA")
    if folder and (Path(folder) / SHAKESPEARE_FILE).is_file():
        return Path(folder) / SHAKESPEARE_FILE
    with cache_folder("data") as cache:
        path = cache / SHAKESPEARE_FILE
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
            with atomic_file(path) as partial:
                partial.write_bytes(_download(url, sha256))
    return path


def _download(url: str, sha256: str) -> bytes:
    log.info("Downloading %s", url)
    way_out = f"Save it as {SHAKESPEARE_FILE} in a folder, and set MINIGPT_DATA to that folder."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content: bytes = response.read(LARGEST_DOWNLOAD)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} ({error}). {way_out}") from None
    require(hashlib.sha256(content).hexdigest() == sha256, f"The download of {url} has the wrong hash. {way_out}")
    return content


def _blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _cut_between_words(blocks: Iterator[str]) -> Iterator[str]:
    """Move the boundaries between blocks back to the end of a word."""
    pending = ""
    for block in blocks:
        if pending:
            match = LAST_WORD_END.match(pending)
            cut = match.end() if match else len(pending)
            yield pending[:cut]
            pending = pending[cut:]
        pending += block
    if pending:
        yield pending
