"""What every store does: append tokens, read them, and keep only some of them.

A slot is the place where one token is stored. Each slot knows its token's position, or -1 if it is empty. So the
slots need not be in order: a query sees a key if 0 <= key position <= query position.
"""

from typing import Any, Protocol, Self

import torch
from torch import Tensor

from minigpt.kernels.inputs import KV, Ranges


class Store(Protocol):
    allows_unequal_heads: bool  # True if `keep` takes -1 for "no slot"
    shrinks_after_call: bool  # True if it frees memory at the end of a call even when every token is kept

    @property
    def has_empty_slots(self) -> bool:
        """True if `read()` gives more slots than are in use."""

    @property
    def length(self) -> int:
        """The number of slots in use."""

    @property
    def positions(self) -> Tensor:
        """(B, sets, S). Each KV head has its own set of tokens, unless the heads share a field: then sets is 1."""

    @property
    def last_read(self) -> Tensor | int:
        """What the latest read covered: a (B, heads, S) mask, or the number of slots if it read a run of them."""

    @property
    def nbytes(self) -> int:
        """The bytes of the slots in use."""

    @property
    def values_per_token(self) -> int: ...

    def append(self, kv: KV, positions: Tensor) -> None: ...

    def read(self, slots: Tensor | slice | None = None) -> KV:
        """The keys and values of every slot, or only of a slice of them, or of the (B, heads, n) `slots`."""

    def read_ranges(self, ranges: Ranges) -> tuple[KV, Ranges]:
        """Read some runs of slots. Gives keys and values that hold them, and where in those the runs lie."""

    def keep(self, slots: Tensor | None) -> None:
        """End a call. Drop all but these distinct (B, sets, kept) slots, which may then change their order."""

    def can_drop_last(self, count: int) -> bool:
        """Whether `drop_last` would leave the store exactly as it was before those tokens came."""

    def drop_last(self, count: int) -> None: ...

    def fork(self) -> Self:
        """An independent copy."""

    def state(self) -> dict[str, Any]:
        """The contents, for saving. `load` takes the same."""

    def load(self, state: dict[str, Any]) -> None: ...


def read_as_one_run(store: Store, ranges: Ranges) -> tuple[KV, Ranges]:
    """`read_ranges` for a store whose slots a kernel can't read where they lie."""
    start = torch.zeros_like(ranges.starts[:, :, :1])
    return store.read(ranges.slots()), Ranges(start, start + ranges.total, ranges.total)


def mask_of_slots(slots: Tensor, length: int) -> Tensor:
    """(B, heads, n) slots -> a (B, heads, length) mask."""
    return slots.new_zeros(*slots.shape[:2], length, dtype=torch.bool).scatter_(2, slots, True)


def values_per_token(kv: KV) -> int:
    return sum(field.size(1) * field.size(3) for field in kv.fields)
