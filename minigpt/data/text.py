"""Read text files, gzipped or not, with any line ending.

A file's encoding is the one that its byte order mark names, else the one that the user names, else UTF-8. It is never
guessed, and a file that is not valid in it is an error.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minigpt.errors import InputError, require

BLOCK = 1 << 16  # characters read at a time
GZIP_SIGNATURE = b"\x1f\x8b"
MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is the first half of this one
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
CONTROLS = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f]")
# Each format is known by how its files begin. Some would decode as text, and a model would then learn their markup.
OTHER_FORMATS = {
    "a PDF document": rb"(\xef\xbb\xbf)?\s*%PDF-\d",
    "an RTF document": rb"(\xef\xbb\xbf)?\s*\{\\rtf\d",
    "a PostScript document": rb"%!PS-",
    "a ZIP archive, or a document such as .docx, .xlsx, .odt or .epub": rb"PK\x03\x04",
    "a Word or Excel document": rb"\xd0\xcf\x11\xe0",
    "a Parquet table without the suffix .parquet": rb"PAR1\x15",
    "an Arrow table": rb"ARROW1\0|\xff\xff\xff\xff",
    "an SQLite database": rb"SQLite format 3\0",
    "a tar archive": rb"(?s).{257}ustar(\0|  \0)",
    "compressed with bzip2": rb"BZh\d1AY&SY",
    "compressed with xz": rb"\xfd7zXZ\0",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
}


class NotTextError(InputError):
    """The file is binary, in a format that we don't read, or has no text field. Inside a folder, it is skipped."""


def file_type(path: Path) -> str:
    """The suffix that names the file's format: ".csv" for both a.csv and a.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, encoding: str | None = None, limit: int | None = None) -> str:
    """The file's text. With `limit`, reading stops soon after that many characters."""
    blocks: list[str] = []
    for block in read_blocks(path, encoding):
        blocks.append(block)
        if limit is not None and len(blocks) * BLOCK >= limit:
            break
    return "".join(blocks)


def read_blocks(path: Path, encoding: str | None = None, by_line: bool = False) -> Iterator[str]:
    """Yield a file's text in blocks or lines, with every line ending converted to \\n."""
    _check_encoding_name(encoding)
    with open_bytes(path) as binary:
        head = binary.read(BLOCK)
        binary.seek(0)
        marked = next((name for mark, name in MARKS.items() if head.startswith(mark)), None)
        codec = marked or encoding or "utf-8"
        file = io.TextIOWrapper(binary, codec)  # type: ignore[type-var]
        try:
            _check_is_text(path, head, codec)
            for block in file if by_line else iter(lambda: file.read(BLOCK), ""):
                require("\0" not in block, f"{path} holds NUL characters; remove them, or give --encoding.")
                yield block
        except UnicodeError as error:
            cause = _describe(error, codec, bytes_read=binary.tell())
            way_out = "save it as UTF-8, or for data and prompts give --encoding, such as cp1252 or utf-16-le"
            if marked:
                raise InputError(f"{path} has a byte order mark, but {cause}; restore it from a copy.") from None
            raise InputError(f"{path} {cause}. It is damaged or in another encoding; {way_out}.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, unpacked if it is gzipped."""
    require(path.exists(), f"{path} does not exist; check the path.")
    require(path.is_file(), f"{path} is not a regular file; name a text file.")
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_SIGNATURE) else file
    except PermissionError:
        raise InputError(f"Permission to read {path} was denied; check its permissions.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error}); restore it from a copy.") from None


def _check_encoding_name(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"The encoding {encoding!r} is unknown; give one such as cp1252 or latin-1.") from None


def _check_is_text(path: Path, head: bytes, codec: str) -> None:
    for name, signature in OTHER_FORMATS.items():
        if re.match(signature, head):
            raise NotTextError(f"{path} is {name}, which minigpt does not read; convert it to text or JSON Lines.")
    text = head.decode(codec, errors="replace")
    is_marked = head.startswith(tuple(MARKS))
    if not is_marked and ("\0" in text or len(CONTROLS.findall(text)) > max(2, len(text) / 50)):
        raise NotTextError(
            f"{path} looks binary, because it holds NUL or other control characters. If it is text with no byte order "
            "mark, give its encoding, for example --encoding utf-16-le."
        )


def _describe(error: UnicodeError, codec: str, bytes_read: int) -> str:
    cause = f"is not valid {codec.removesuffix('-sig').upper()}"
    if not isinstance(error, UnicodeDecodeError):  # the codecs utf-16 and utf-32 raise this if there is no mark
        return f"{cause} ({error})"
    offset = bytes_read - len(error.object) + error.start  # error.object holds the bytes that were read last
    return f"{cause} at byte offset {offset} ({error.reason})"
