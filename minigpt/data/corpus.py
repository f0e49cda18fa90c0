"""A corpus as token ids. The text is tokenised once, piece by piece, into files that later runs memory-map.

A file is reused if the text and the tokenizer are the same. It is first checked against its SHA-256 hash, and is made
again if it is damaged.
"""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from filelock import FileLock
from numpy.typing import ArrayLike
from torch import Tensor

from minigpt.data.pieces import encode_batch, recut
from minigpt.data.sources import Piece
from minigpt.data.spelling import SpellablePieces
from minigpt.data.text import BLOCK
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.system.files import atomic_file, write_text
from minigpt.system.machine import cache_folder

log = logging.getLogger(__name__)

TRAIN_SHARE = 0.9
BPE_SAMPLE = 1 << 24  # BPE learns from about this many characters, sampled evenly from the training split
ENCODE_BATCH = 16 * BLOCK  # characters tokenised at a time
EDITION = 2  # in the names of cached token files. Raise it whenever the same text comes to give other ids.
IGNORED = -100  # F.cross_entropy ignores targets with this value

Batch = tuple[Tensor, Tensor]  # inputs and targets, both (B, T); each target is the token after its input
Pieces = Iterator[Piece]


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray[Any, Any]
    validation: np.ndarray[Any, Any]
    validation_bytes: int
    fingerprint: str  # a hash of the text and the tokenizer

    def require_length(self, seq_len: int) -> None:
        for split, tokens in (("training", self.train), ("validation", self.validation)):
            require(
                len(tokens) > seq_len,
                f"The {split} split has {len(tokens)} tokens and needs at least {seq_len + 1}; use more text "
                "(without --val-data, the last 10% is the validation split), or lower --max-seq-len.",
            )

    def batch(self, rng: np.random.Generator, size: int, seq_len: int) -> Batch:
        """`size` sequences from random places in the training split."""
        starts = rng.integers(len(self.train) - seq_len, size=size)
        return _windows(self.train, starts, seq_len)

    def validation_batches(self, size: int, seq_len: int, max_batches: int | None = None) -> Iterator[Batch]:
        """Batches that cover the whole validation split, or up to `max_batches` batches spread evenly over it."""
        n_windows, leftover = divmod(len(self.validation) - 1, seq_len)
        stride = max(1, n_windows // (max_batches * size)) if max_batches else 1
        starts = np.arange(0, n_windows, stride) * seq_len
        for first in range(0, len(starts), size)[:max_batches]:
            yield _windows(self.validation, starts[first : first + size], seq_len)
        if leftover and max_batches is None:
            yield _windows(self.validation, np.array([n_windows * seq_len]), leftover)

    def sample_prompt(self, seq_len: int) -> str:
        """A few words from the start of the text, on one printable line so that they fit in a shell command."""
        n_tokens = min(8, seq_len // 2 + 1)
        opening = self.tokenizer.decode(self.train[:n_tokens].tolist())
        for line in opening.split("\n"):
            if line.strip() and line.isprintable():
                return line
        return opening[:1]


def _windows(tokens: np.ndarray[Any, Any], starts: np.ndarray[Any, Any], length: int) -> Batch:
    indices = starts[:, None] + np.arange(length + 1)  # (B, T + 1)
    rows = torch.from_numpy(tokens[indices].astype(np.int64))
    return rows[:, :-1], rows[:, 1:]


def prepare(
    source: Iterable[Piece],
    tokenizer: Tokenizer | str = "bpe",
    *,
    held_out: Iterable[Piece] | None = None,
    vocab_size: int = 1024,
    end_of_text: int | None = None,
) -> Corpus:
    """Tokenise a source. `tokenizer` is an existing tokenizer, or the kind to train on the text: bpe or char.

    `held_out` is the validation split. Default: the end of the source.
    `end_of_text` is the token between documents. Default: the tokenizer's own, or else a line break.
    """
    digest = hashlib.sha256()
    source, characters = _survey(source, tokenizer, digest)
    require(characters, "The data is empty, so the training split has 0 tokens; give a file with some text.")
    if held_out is None:
        boundary = int(characters * TRAIN_SHARE)
        validation_span = (source, boundary, characters)
    else:
        boundary = characters
        digest.update(b"\xfe")  # like \xff, it never occurs in UTF-8
        held_out, held_out_characters = _survey(held_out, tokenizer, digest)
        validation_span = (held_out, 0, held_out_characters)

    # With several processes, one tokenises and the others wait for its files.
    with cache_folder(f"corpora/{digest.hexdigest()[:32]}") as folder, FileLock(folder / ".lock"):
        if tokenizer == "char":
            tokenizer = _char_tokenizer(itertools.chain(source, held_out or ()))
        elif not isinstance(tokenizer, Tokenizer):
            tokenizer = _bpe_tokenizer(source, boundary, vocab_size, folder)
        if end_of_text is None:
            end_of_text = tokenizer.end_of_text
        digest.update(f"{end_of_text} {tokenizer.backend.to_str()}".encode())
        fingerprint = digest.hexdigest()[:32]

        train_ids = _encode(_between(source, 0, boundary), tokenizer, end_of_text)
        train = cached_ids(train_ids, tokenizer, folder / f"{fingerprint}-{EDITION}.train")
        validation_ids = _encode(_between(*validation_span), tokenizer, end_of_text)
        validation = cached_ids(validation_ids, tokenizer, folder / f"{fingerprint}-{EDITION}.validation")
    validation_bytes = sum(len(piece.text.encode()) for piece in _between(*validation_span))
    return Corpus(tokenizer, train, validation, validation_bytes, fingerprint)


def _survey(
    source: Iterable[Piece], tokenizer: Tokenizer | str, digest: "hashlib._Hash"
) -> tuple[Iterable[Piece], int]:
    """The text that the tokenizer can spell, and its number of characters. It is added to `digest`."""
    if isinstance(tokenizer, Tokenizer):
        source = SpellablePieces(source, tokenizer)
        digest.update("".join(map(chr, sorted(source.skipped))).encode())  # a resumed run must notice a new one too
    characters = 0
    for piece in source:
        if piece.starts_document:
            digest.update(b"\xff")  # this byte never occurs in UTF-8, so it can mark where a document starts
        digest.update(piece.text.encode())
        characters += len(piece.text)
    return source, characters


def _between(source: Iterable[Piece], start: int, stop: int) -> Pieces:
    """The pieces from one character offset to another."""
    offset = 0
    for piece in source:
        if offset >= stop:
            return
        text = piece.text[max(0, start - offset) : stop - offset]
        if text:
            yield Piece(text, piece.starts_document and offset >= start)
        offset += len(piece.text)


def _char_tokenizer(source: Iterable[Piece]) -> Tokenizer:
    alphabet: set[str] = set()
    for piece in source:
        if piece.starts_document and alphabet:
            alphabet.add("\n")  # it separates this document from the previous one
        alphabet.update(piece.text)
    return Tokenizer.of_characters(alphabet)


def _bpe_tokenizer(source: Iterable[Piece], characters: int, vocab_size: int, folder: Path) -> Tokenizer:
    """Train BPE on a sample of the first `characters` characters, unless an earlier run has left it in `folder`."""
    path = folder / f"bpe-{vocab_size}.json"
    if not _is_intact(path):
        texts = (piece.text for piece in _between(source, 0, characters))
        stride = characters // BPE_SAMPLE + 1
        sample = itertools.islice(texts, 0, None, stride)
        write_text(path, Tokenizer.train_bpe(sample, vocab_size).backend.to_str())
        _record_checksum(path)
    return Tokenizer(tokenizers.Tokenizer.from_file(str(path)))


def id_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype(np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32)


def cached_ids(blocks: Iterable[ArrayLike], tokenizer: Tokenizer, path: Path) -> np.ndarray[Any, Any]:
    """Write blocks of token ids to `path`, unless an earlier run has done so, and memory-map the file."""
    dtype = id_dtype(tokenizer)
    if not _is_intact(path):
        with atomic_file(path) as partial, partial.open("wb") as file:
            for ids in blocks:
                file.write(np.array(ids, dtype).data)
        _record_checksum(path)
    if path.stat().st_size == 0:  # an empty file can't be memory-mapped
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r")


def _is_intact(path: Path) -> bool:
    """Whether an earlier run made this file, and it is still what that run wrote."""
    recorded = _checksum_file(path)
    if not (path.is_file() and recorded.is_file()):
        return False
    if recorded.read_bytes() != _checksum(path).encode():
        log.warning("%s is damaged, so it is made again.", path)
        return False
    return True


def _record_checksum(path: Path) -> None:
    write_text(_checksum_file(path), _checksum(path))


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n"


def _encode(pieces: Pieces, tokenizer: Tokenizer, end_of_text: int | None) -> Iterator[list[int]]:
    """The token ids of the pieces, with a separator between documents, unless they hold it already."""
    end_text = None if end_of_text is None else tokenizer.backend.id_to_token(end_of_text)
    (line_break,) = tokenizer.encode_continuations([tokenizer.spellable("\n")])
    is_open = False  # whether a document has begun, and has not ended itself
    for count, batch in enumerate(_batches(recut(pieces, tokenizer)), 1):
        encoded = encode_batch(batch, tokenizer)
        for piece, ids in zip(batch, encoded, strict=True):
            if piece.starts_document and is_open and ids[:1] != [end_of_text]:
                yield line_break if end_of_text is None else [end_of_text]
            yield ids
            is_open = not (end_text and piece.text.rstrip().endswith(end_text))
        if count % 50 == 0:
            log.info("Tokenised %d million characters.", count * ENCODE_BATCH // 10**6)


def _batches(pieces: Pieces) -> Iterator[list[Piece]]:
    """Group the pieces, because the tokenizer encodes the pieces of a group in parallel."""
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= ENCODE_BATCH:
            yield batch
            batch = []
            characters = 0
    yield batch
