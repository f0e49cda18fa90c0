"""A corpus from .bin files, which hold token ids that another program has written.

nanoGPT's files are nothing but ids. Those of llm.c and modded-nanogpt begin with a header of 256 int32 numbers, of
which the first three are a magic number, a version and the number of ids. Neither kind names its tokenizer.

Ids are uint16, or uint32 if the vocabulary has over 65,536 tokens. A .bin file is read only if it is named, and is
skipped inside a folder. The validation split's size in bytes is estimated from its first million tokens.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from minigpt.data.corpus import TRAIN_SHARE, Corpus, cached_ids, id_dtype
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.system.machine import cache_folder

log = logging.getLogger(__name__)

HEADER_BYTES = 1024
DTYPE_BY_MAGIC = {20240520: np.uint16, 20240801: np.uint32}
BLOCK = 1 << 20  # ids at a time

Ids = np.ndarray[Any, Any]


def read_token_files(paths: Sequence[Path], validation_paths: Sequence[Path], tokenizer: Tokenizer) -> Corpus:
    train, train_hash = _joined(paths, tokenizer)
    if validation_paths:
        validation, validation_hash = _joined(validation_paths, tokenizer)
    else:
        train, validation = np.split(train, [int(len(train) * TRAIN_SHARE)])
        validation_hash = ""

    # Decoding a billion tokens would take minutes, so the bytes of a long split are estimated from its start.
    sample = validation[:BLOCK].tolist()
    sample_bytes = len(tokenizer.backend.decode(sample, skip_special_tokens=True).encode())
    validation_bytes = max(1, sample_bytes * len(validation) // len(sample))
    digest = hashlib.sha256(f"{train_hash} {validation_hash} {tokenizer.backend.to_str()}".encode())
    return Corpus(tokenizer, train, validation, validation_bytes, fingerprint=digest.hexdigest()[:32])


def _joined(paths: Sequence[Path], tokenizer: Tokenizer) -> tuple[Ids, str]:
    """The files' ids as one memory-mapped array, and their hash. Several files are copied into one, in the cache."""
    digest = hashlib.sha256()
    for block in _checked_blocks(paths, tokenizer):
        digest.update(block.data)
    name = digest.hexdigest()[:32]
    if len(paths) == 1:
        return _memory_map(paths[0], tokenizer), name
    # With several processes, one copies and the others wait for its file.
    with cache_folder("corpora") as folder, FileLock(folder / f"{name}.lock"):
        return cached_ids(_checked_blocks(paths, tokenizer), tokenizer, folder / f"{name}.joined"), name


def _memory_map(path: Path, tokenizer: Tokenizer) -> Ids:
    size = path.stat().st_size
    header = np.fromfile(path, np.int32, count=3).tolist()
    if len(header) == 3 and header[0] in DTYPE_BY_MAGIC:
        dtype = np.dtype(DTYPE_BY_MAGIC[header[0]])
        offset = HEADER_BYTES
        count = header[2]
    else:
        dtype = id_dtype(tokenizer)
        offset = 0
        count = size // dtype.itemsize
    require(
        count > 0 and size == offset + count * dtype.itemsize,
        f"{path} is empty or truncated, or does not hold {dtype} token ids; write it again.",
    )
    return np.memmap(path, dtype, "r", offset)


def _checked_blocks(paths: Sequence[Path], tokenizer: Tokenizer) -> Iterator[Ids]:
    for path in paths:
        ids = _memory_map(path, tokenizer)
        highest = int(ids.max())
        require(
            highest < tokenizer.vocab_size,
            f"{path} holds the id {highest:,}, but the tokenizer has {tokenizer.vocab_size:,} tokens; "
            f"give the tokenizer that wrote it, and check that it holds {ids.dtype} ids.",
        )
        # If uint32 ids are read as uint16, each small id is followed by a zero.
        require(ids[1:BLOCK:2].any(), f"Every second id in {path} is 0; write it again with the dtype {ids.dtype}.")
        if highest < tokenizer.vocab_size // 16:
            log.warning("No id in %s is above %d. Check that this tokenizer wrote it.", path, highest)
        yield from np.split(ids, range(BLOCK, len(ids), BLOCK))
