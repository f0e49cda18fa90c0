"""Heads that keep different numbers of tokens. Each has a store of its own, so what it evicts is really freed.

A policy asks for this by padding a head's survivors with -1. Until it does, one store holds all the heads. A read
pads the shorter heads with empty slots, in a copy that lasts for one layer's attention.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.stores.store import Store, mask_of_slots, read_as_one_run
from minigpt.kernels.inputs import KV, Ranges

Place = tuple[slice, slice]  # the rows and the heads that one store holds
EVERYWHERE = (slice(None), slice(None))


class RaggedStore:
    allows_unequal_heads = True

    def __init__(self, new_store: Callable[[], Store]) -> None:
        self.new_store = new_store
        self.parts = [new_store()]
        self.places: list[Place] = [EVERYWHERE]
        self.shrinks_after_call = self.parts[0].shrinks_after_call
        self.last_read: Tensor | int = 0

    def append(self, kv: KV, positions: Tensor) -> None:
        for part, place in zip(self.parts, self.places, strict=True):
            part.append(KV._make(_cut(field, place) for field in kv), positions)

    def read(self, slots: Tensor | slice | None = None) -> KV:
        if len(self.parts) == 1:
            kv = self.parts[0].read(slots)
            self.last_read = self.parts[0].last_read
            return kv
        first, *others = [part.read() for part in self.parts]
        kv = first.map(lambda *fields: self._padded(fields, fill=0), *others)
        self.last_read = self.positions >= 0
        if slots is None:
            return kv
        if isinstance(slots, slice):
            slots = torch.arange(self.length, device=kv.key.device)[slots].expand(len(kv.key), 1, -1)
        self.last_read = mask_of_slots(slots, kv.key.size(2))
        return kv.gather(slots)

    def read_ranges(self, ranges: Ranges) -> tuple[KV, Ranges]:
        return read_as_one_run(self, ranges)

    def keep(self, slots: Tensor | None) -> None:
        if slots is not None and len(self.parts) == 1 and (slots < 0).any():
            self._split()
        if slots is None or len(self.parts) == 1:
            for part in self.parts:
                part.keep(slots)
            return
        slots = slots.expand(*self.positions.shape[:2], -1)
        for part, place in zip(self.parts, self.places, strict=True):
            own = slots[place]
            own = own[own >= 0].view(1, 1, -1)
            part.keep(own if own.size(2) < part.length else None)

    def _split(self) -> None:
        whole = self.parts[0].state()
        self.places = _places(*self.positions.shape[:2])
        self._load_parts([_copy_of_part(whole, place) for place in self.places])

    def _padded(self, tensors: Sequence[Tensor], fill: int) -> Tensor:
        """Each part's (1, heads, slots, ...) tensor -> (B, all heads, the most slots, ...)."""
        if len(tensors) == 1:
            return tensors[0]
        first = tensors[0]
        longest = max(each.size(2) for each in tensors)
        padded = first.new_full((len(tensors), first.size(1), longest, *first.shape[3:]), fill)
        for index, each in enumerate(tensors):
            padded[index, :, : each.size(2)] = each[0]
        rows = self.places[-1][0].stop
        return padded.view(rows, -1, *padded.shape[2:])

    def can_drop_last(self, count: int) -> bool:
        return all(part.can_drop_last(count) for part in self.parts)

    def drop_last(self, count: int) -> None:
        for part in self.parts:
            part.drop_last(count)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.parts = [part.fork() for part in self.parts]
        return twin

    def state(self) -> dict[str, Any]:
        return {"parts": [part.state() for part in self.parts], "rows_and_sets": tuple(self.positions.shape[:2])}

    def load(self, state: dict[str, Any]) -> None:
        self.places = _places(*state["rows_and_sets"]) if len(state["parts"]) > 1 else [EVERYWHERE]
        self._load_parts(state["parts"])

    def _load_parts(self, states: Sequence[dict[str, Any]]) -> None:
        self.parts = [self.new_store() for _ in states]
        for part, state in zip(self.parts, states, strict=True):
            part.load(state)

    @property
    def has_empty_slots(self) -> bool:
        return len(self.parts) > 1 or self.parts[0].has_empty_slots

    @property
    def length(self) -> int:
        """Of the longest head."""
        return max(part.length for part in self.parts)

    @property
    def positions(self) -> Tensor:
        return self._padded([part.positions for part in self.parts], fill=-1)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def values_per_token(self) -> int:
        first_row = (part for part, (rows, _) in zip(self.parts, self.places, strict=True) if not rows.start)
        return sum(part.values_per_token for part in first_row)


def _places(rows: int, sets: int) -> list[Place]:
    """Heads that share a field, as in MLA, are one set, and stay together."""
    heads = [slice(head, head + 1) for head in range(sets)] if sets > 1 else [slice(None)]
    return [(slice(row, row + 1), head) for row in range(rows) for head in heads]


def _cut(field: Tensor | None, place: Place) -> Tensor | None:
    return None if field is None else field[place]


def _copy_of_part(state: Any, place: Place) -> Any:
    """In a store's state, every tensor that holds something for each head begins with the dimensions (B, G)."""
    if isinstance(state, dict):
        return {name: _copy_of_part(each, place) for name, each in state.items()}
    return state[place].clone() if isinstance(state, Tensor) and state.ndim > 2 else state
