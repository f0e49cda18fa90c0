"""Tokenised conversations in a temporary file, so that they need not fit in memory."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigpt.system.machine import cache_folder

Array = np.ndarray[Any, Any]

TOKEN = np.dtype([("id", np.int32), ("is_scored", bool)])


class Example(NamedTuple):
    ids: Array
    is_scored: Array


@dataclass(frozen=True)
class Examples:
    tokens: Array  # the tokens of all N examples, end to end, in a memory-mapped file
    bounds: Array  # (N + 1,): example i is tokens[bounds[i] : bounds[i + 1]]
    first_scored: Array  # (N,): where in each example its first answer starts

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Examples":
        """There must be at least one example, and each must have a scored token."""
        bounds = array("q", [0])  # "q" is int64. Such an array takes a fifth of the memory of a list.
        first_scored = array("q")

        def note_and_pack(example: Example) -> Array:
            bounds.append(bounds[-1] + len(example.ids))
            first_scored.append(int(example.is_scored.argmax()))
            tokens = np.empty(len(example.ids), TOKEN)
            tokens["id"] = example.ids
            tokens["is_scored"] = example.is_scored
            return tokens

        tokens = memory_mapped(map(note_and_pack, examples), TOKEN)
        return cls(tokens, np.asarray(bounds), np.asarray(first_scored))

    def __len__(self) -> int:
        return len(self.first_scored)

    def __getitem__(self, index: int) -> Example:
        tokens = self.tokens[self.bounds[index] : self.bounds[index + 1]]
        return Example(tokens["id"].copy(), tokens["is_scored"].copy())

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def ids(self) -> Array:
        return self.tokens["id"]

    @property
    def lengths(self) -> Array:
        """How many tokens of each example the model reads. The last one is only a target."""
        return np.diff(self.bounds) - 1

    def answered_within(self, seq_len: int) -> Array:
        """The indices of the examples that still have a scored token, if the model reads only `seq_len` of each."""
        return np.flatnonzero(self.first_scored <= seq_len)

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """The first `count` examples, and the rest."""
        cut = self.bounds[count]
        first = Examples(self.tokens[:cut], self.bounds[: count + 1], self.first_scored[:count])
        rest = Examples(self.tokens[cut:], self.bounds[count:] - cut, self.first_scored[count:])
        return first, rest


def memory_mapped(blocks: Iterable[Array], dtype: np.dtype[Any]) -> Array:
    """The blocks, end to end, in a file that is gone once nothing uses it, even if the process is killed."""
    # The file is not in /tmp, which may itself be held in memory.
    with cache_folder("corpora") as folder, tempfile.TemporaryFile(dir=folder) as file:
        for block in blocks:
            file.write(block.tobytes())
        file.flush()
        return np.asarray(np.memmap(file, dtype, mode="r"))  # the mapping outlives the closing of the file
