"""A store whose tokens lie in pages of a shared pool. Slot s is in page table[s // page_size].

A fork copies only the table, and adds a reference to each page. Whoever then writes to a shared page first takes a
copy of it, which is called copy-on-write. An eviction packs the survivors into fewer pages, and gives the rest back.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.stores.pool import PagePool
from minigpt.cache.stores.store import mask_of_slots, read_as_one_run, values_per_token
from minigpt.kernels.inputs import KV, Ranges


class PagedStore:
    has_empty_slots = False
    shrinks_after_call = False
    allows_unequal_heads = False

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.table: list[int] = []
        self.length = 0
        self.last_read: Tensor | int = 0

    def append(self, kv: KV, positions: Tensor) -> None:
        self._write(kv, positions[:, None])

    def claim(self, tokens: int, like: KV) -> list[int]:
        """Make room for more tokens, in pages that no other table holds. Gives their slots in the pool."""
        if not self.pool.suits(like):
            self.pool = PagePool(self.pool.page_size)
        size = self.pool.page_size
        if self.length % size and (self.pool.references[self.table[-1]] > 1 or self.table[-1] in self.pool.name_of):
            shared = self.table[-1]
            self.table[-1] = self.pool.allocate(like)
            self.pool.copy_page(shared, self.table[-1])
            self.pool.release(shared)
        start = self.length
        self.length += tokens
        while len(self.table) * size < self.length:
            self.table.append(self.pool.allocate(like))
        return [self.table[slot // size] * size + slot % size for slot in range(start, self.length)]

    def adopt(self, page: int) -> None:
        """Add a full page that another sequence has computed."""
        self.pool.retain(page)
        self.table.append(page)
        self.length += self.pool.page_size

    def read(self, slots: Tensor | slice | None = None) -> KV:
        """A copy of the slots in use, or of those that are asked for. No other slot of the pool is touched."""
        in_pool = self._slots_in_pool()
        if isinstance(slots, Tensor):
            self.last_read = mask_of_slots(slots, self.length)
            return self.pool.buffers.gather(in_pool[slots])
        in_pool = in_pool if slots is None else in_pool[slots]
        self.last_read = len(in_pool)
        return self.pool.buffers.gather(in_pool[None, None])

    def read_ranges(self, ranges: Ranges) -> tuple[KV, Ranges]:
        return read_as_one_run(self, ranges)

    def keep(self, slots: Tensor | None) -> None:
        if slots is not None:
            positions = self.positions
            slots = slots.sort(dim=2).values.expand(*positions.shape[:2], -1)
            self._replace_contents(self.pool.buffers.gather(self._slots_in_pool()[slots]), positions.gather(2, slots))

    def rewrite(self, kv: KV) -> None:
        self._replace_contents(kv, self.positions)

    def can_drop_last(self, count: int) -> bool:
        return True

    def drop_last(self, count: int) -> None:
        """The last pages go first, so that a beginning stays longest in the pool for others to find."""
        self.length -= count
        while (len(self.table) - 1) * self.pool.page_size >= self.length:
            self.pool.release(self.table.pop())

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.table = list(self.table)
        for page in self.table:
            self.pool.retain(page)
        return twin

    def __del__(self) -> None:
        """A fork that is thrown away gives its pages back."""
        self.drop_last(self.length)

    def state(self) -> dict[str, Any]:
        fields = (
            self.pool.buffers.gather(self._slots_in_pool()[None, None])
            if self.length
            else self.pool.buffers.slots(0, 0)
        )
        return {**fields._asdict(), "positions": self.positions}

    def load(self, state: dict[str, Any]) -> None:
        if state["key"].size(2):
            self._write(KV(state["key"], state["value"], state["rope_key"]), state["positions"])

    @property
    def positions(self) -> Tensor:
        return self.pool.positions.index_select(2, self._slots_in_pool())

    @property
    def nbytes(self) -> int:
        """Of the slots in use. The rest of the last page is spare room."""
        return self.length * self.pool.bytes_per_slot

    @property
    def values_per_token(self) -> int:
        return values_per_token(self.pool.buffers)

    def _slots_in_pool(self) -> Tensor:
        """Where each of the S slots lies in the pool."""
        size = self.pool.page_size
        device = self.pool.positions.device
        first_slots = torch.tensor(self.table, dtype=torch.long, device=device) * size
        return (first_slots[:, None] + torch.arange(size, device=device)).flatten()[: self.length]

    def _write(self, kv: KV, positions: Tensor) -> None:
        """`positions` is (B or 1, sets or 1, T)."""
        slots = torch.tensor(self.claim(positions.size(2), kv), dtype=torch.long, device=positions.device)
        self.pool.buffers.map(lambda buffer, new: buffer.index_copy_(2, slots, new), kv)
        self.pool.positions[:, :, slots] = positions

    def _replace_contents(self, kv: KV, positions: Tensor) -> None:
        self.drop_last(self.length)
        self._write(kv, positions)
