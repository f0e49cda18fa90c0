"""What every attention kernel is given: the stored keys and values, and a description of what each query may see.

Shapes here and throughout: B batch, T new tokens, S cached slots, H query heads, G KV heads, D head width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class KV(NamedTuple):
    """The tensors that attention stores for its tokens. We call each a field; each has its own number of heads."""

    key: Tensor  # (B, G, S, D)
    value: Tensor | None = None  # (B, G, S, Dv), or None if the key is the value too, as MLA's latent is
    rope_key: Tensor | None = None  # (B, 1, S, R), shared by all heads; multiplied with the query's last R channels

    def slots(self, start: int | None, stop: int | None) -> "KV":
        """A view of the slots from `start` up to `stop`."""
        key = self.key[:, :, start:stop]
        value = None if self.value is None else self.value[:, :, start:stop]
        rope_key = None if self.rope_key is None else self.rope_key[:, :, start:stop]
        return KV(key, value, rope_key)

    def gather(self, slots: Tensor) -> "KV":
        """A copy of the (B, heads, n) slots. See `gather_slots`."""
        return self.map(lambda field: gather_slots(field, slots))

    def map(self, function: Callable[..., Tensor], *others: "KV") -> "KV":
        """Apply `function` to each field, with the same field of `others` as further arguments."""
        results = []
        for field, *other_fields in zip(self, *others, strict=True):
            results.append(None if field is None else function(field, *other_fields))
        return KV._make(results)

    def whole_keys(self) -> Tensor:
        """Each head's own key followed by the shared rotary key, if there is one: (B, G, S, D + R)."""
        if self.rope_key is None:
            return self.key
        return torch.cat([self.key, self.rope_key.expand(-1, self.key.size(1), -1, -1)], dim=-1)

    @property
    def values(self) -> Tensor:
        return self.key if self.value is None else self.value

    @property
    def fields(self) -> list[Tensor]:
        return [field for field in self if field is not None]


class Visible(NamedTuple):
    """Which keys a query sees: those with 0 <= key position <= query position, within the window.

    Usually the positions are not given, because the slots are in order. Key j is then at position j, and query i
    at position S - T + i.
    """

    query_positions: Tensor | None = None  # (B, T)
    key_positions: Tensor | None = None  # (B, G or 1, S), with -1 for an empty slot
    window: int | None = None  # how many of the latest positions a query sees, its own included
    causal: bool = True  # query i sees no slot past S - T + i; False if the last keys are not the queries' own

    def is_plain(self, slots: int) -> bool:
        """True if nothing but causality hides a key, so that no mask is needed."""
        return self.key_positions is None and (self.window is None or self.window >= slots)


CAUSAL = Visible()  # each query sees its own token and all that came before


class Ranges(NamedTuple):
    """The runs of slots that each head reads. They don't overlap, and the last ends with the queries' own tokens."""

    starts: Tensor  # (B, H or G, ranges)
    lengths: Tensor
    total: int  # every head's lengths add up to this
    listed: Tensor | None = None  # `slots()`, if it is known already

    @classmethod
    def of(cls, starts: Tensor, length: int, last: tuple[int, int], first: int = 0) -> "Ranges":
        """The `first` slots, then `length` slots from each of `starts`, then the slots from last[0] to last[1]."""
        last_start, last_stop = last
        device = starts.device
        rows = (*starts.shape[:2], -1)
        chosen = (starts.unsqueeze(3) + torch.arange(length, device=device)).flatten(2)
        listed = torch.cat([chosen, torch.arange(last_start, last_stop, device=device).expand(rows)], dim=2)
        if first:
            listed = torch.cat([torch.arange(first, device=device).expand(rows), listed], dim=2)
        lengths = torch.tensor([first, *[length] * starts.size(2), last_stop - last_start], device=device)
        starts = F.pad(starts, (1, 1))
        starts[:, :, -1] = last_start
        return cls(starts, lengths.expand(rows), listed.size(2), listed)

    def slots(self) -> Tensor:
        """The same slots, listed one by one: (B, H or G, total)."""
        if self.listed is not None:
            return self.listed
        ends = self.lengths.cumsum(dim=2)  # where each range ends in that list
        places = torch.arange(self.total, device=ends.device).repeat(*ends.shape[:2], 1)
        range_of_place = torch.searchsorted(ends, places, right=True)
        offsets = self.starts - (ends - self.lengths)  # from a place in the list to its slot
        return places + offsets.gather(2, range_of_place)


@dataclass(frozen=True)
class Pages:
    """Where several sequences lie in a pool, whose fields are (1, G, pages × page_size, D)."""

    tables: Tensor  # (B, most pages): each sequence's pages, in order
    lengths: Tensor  # (B,)
    page_size: int
    longest: int

    @classmethod
    def of(cls, tables: list[list[int]], lengths: list[int], page_size: int, device: torch.device) -> "Pages":
        most = max(map(len, tables))
        padded = [table + table[:1] * (most - len(table)) for table in tables]
        return cls(torch.tensor(padded, device=device), torch.tensor(lengths, device=device), page_size, max(lengths))

    @cached_property
    def is_in_use(self) -> Tensor:
        """(B, longest)."""
        return torch.arange(self.longest, device=self.lengths.device) < self.lengths[:, None]

    @cached_property
    def slots(self) -> Tensor:
        """Each sequence's slots in the pool: (B, longest). A shorter one repeats its first, and reads no unused one."""
        offsets = torch.arange(self.page_size, device=self.tables.device)
        slots = (self.tables[:, :, None] * self.page_size + offsets).flatten(1)[:, : self.longest]
        return slots.where(self.is_in_use, slots[:, :1])

    def gather(self, pool: KV) -> KV:
        """A copy of the sequences' tokens, as a padded batch: (B, G, longest, D)."""
        return pool.gather(self.slots.view(1, 1, -1)).map(
            lambda field: field[0].unflatten(1, self.slots.shape).transpose(0, 1)
        )

    def visible(self) -> Visible:
        """For one query of each sequence, which sees all of its own slots and none of the padding."""
        key_positions = self.is_in_use.long()[:, None] - 1  # 0, or -1 for the padding
        return Visible(torch.zeros_like(self.lengths)[:, None], key_positions)


def gather_slots(field: Tensor, slots: Tensor) -> Tensor:
    """Pick (B, X, n) slots of a (B, G, S, D) field -> (B, max(G, X), n, D). X may be 1, G or H."""
    batch, kv_heads = field.shape[:2]
    table, capacity = as_table(field)  # picking rows of one table is several times as fast as indexing three dimensions
    rows = slots + _first_rows(batch, max(kv_heads, slots.size(1)), kv_heads, capacity, field.device)
    return table.index_select(0, rows.flatten()).view(*rows.shape, field.size(3))


def as_table(field: Tensor) -> tuple[Tensor, int]:
    """A (B, G, S, D) field as a table with a row for each slot, and the number of rows from one head to the next.

    That number may be above S, since a store's buffer has room to spare. Such a buffer is not copied.
    """
    batch, kv_heads, length, width = field.shape
    capacity = field.stride(1) // width
    if field.stride() != (kv_heads * capacity * width, capacity * width, width, 1) or capacity < length:
        field = field.contiguous()
        capacity = length
    return field.as_strided(((batch * kv_heads - 1) * capacity + length, width), (width, 1)), capacity


@lru_cache(maxsize=64)
def _first_rows(batch: int, heads: int, kv_heads: int, capacity: int, device: torch.device) -> Tensor:
    """The row of that table at which each head's slots begin: (B, heads, 1)."""
    kv_head = torch.arange(batch * heads, device=device) // (heads // kv_heads)
    return (kv_head * capacity).view(batch, heads, 1)
