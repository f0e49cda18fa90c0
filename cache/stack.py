"""Evicting from many layers and sequences at once.

Asking a policy costs about the same for one row as for hundreds, since the time goes on starting small operations.
So the layers and sequences that have the same policy and length are shown to it as the rows of one batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from minigpt.cache.eviction import Eviction
from minigpt.cache.layer import LayerCache
from minigpt.cache.pool import Pool
from minigpt.cache.slot_state import SLOT_STATE, fitted
from minigpt.cache.step import Call, Inputs, Step
from minigpt.cache.store import Store
from minigpt.errors import InputError
from minigpt.kernels.inputs import KV
from minigpt.kernels.tables import Pages, gather_places, gather_slots

BYTES_AT_ONCE = 16 << 20


class Member(NamedTuple):
    """One layer of one sequence, which has just decoded a token."""

    index: int  # type: ignore[assignment]  # of the layer
    token: int  # the number of that token in the pass
    layer: LayerCache
    call: Call


def in_parts(members: Sequence[Member]) -> list[list[Member]]:
    """The members of each stack. Reading keys copies them, so a policy that does gets fewer rows at a time."""
    by_pool = sorted(members, key=lambda member: member.index)
    first = by_pool[0].layer
    rows = 1 + BYTES_AT_ONCE // first.store.nbytes if first.policy.keep_reads_keys else len(by_pool)
    return [by_pool[start : start + rows] for start in range(0, len(by_pool), rows)]


class Stack:
    """To a policy, this looks like one layer's cache."""

    def __init__(self, members: Sequence[Member], tables: np.ndarray, lengths: np.ndarray, inputs: Inputs) -> None:
        first = members[0].layer
        self.members = members
        self.config, self.index, self.window, self.policy = first.config, first.index, first.window, first.policy
        self.stores = StackedStores([member.layer.store for member in members], tables, lengths)
        self.store = cast(Store, self.stores)

        of_members = [member.layer.policy_state.get(SLOT_STATE, {}) for member in members]
        by_name = {name: _joined([each[name] for each in of_members]) for name in of_members[0]}
        self.policy_state: dict[Any, Any] = {SLOT_STATE: by_name}
        self.step = Step(self, replace(members[0].call, shared={}), inputs)
        self.survivors: Tensor | None = None

    def choose_survivors(self) -> None:
        self.survivors = self.step.survivors()
        self._hand_back_slot_state()
        for row, (index, _, layer, call) in enumerate(self.members):
            layer.last_asked = call.stop
            if call.is_watched and self.survivors is not None:
                call.stacked[index] = self.survivors[row : row + 1]

    def evict(self) -> None:
        if self.survivors is None:
            return
        eviction = Eviction(self.survivors, self.stores.lengths)
        if not self.stores.can_evict_in_place(eviction):
            for row, (_, _, layer, call) in enumerate(self.members):
                layer.drop_all_but(self.survivors[row : row + 1], call)
            return
        self.stores.keep(eviction)

        longest = eviction.lengths.max()
        for name, values in self.policy_state[SLOT_STATE].items():
            by_set = values.unflatten(1, (eviction.lengths.shape[1], -1)).movedim(2, 3)  # (rows, sets, S, heads)
            by_set[eviction.gaps] = by_set[eviction.movers]
            by_set[eviction.freed] = 0
            self.policy_state[SLOT_STATE][name] = values[:, :, :longest]
        self._hand_back_slot_state()

    def _hand_back_slot_state(self) -> None:
        for name, values in self.policy_state[SLOT_STATE].items():
            for member, own in zip(self.members, values.split(1), strict=True):
                length = member.layer.store.length
                own = own if own.size(2) == length else fitted(own, length)
                member.layer.policy_state.setdefault(SLOT_STATE, {})[name] = own


class StackedStores:
    """As much of a `Store` as a policy that only evicts needs. Each row is a store of its own."""

    is_one_run = False

    def __init__(self, stores: Sequence[Store], tables: np.ndarray, lengths: np.ndarray) -> None:
        self.stores = stores
        self.tables = tables  # (rows, sets, pages)
        self.lengths = lengths
        self.length = stores[0].length
        self.last_eviction = max(store.last_eviction for store in stores)
        self.has_empty_slots = lengths.min() < self.length
        self.page_size = stores[0].pool.page_size

        self.rows_of: dict[Pool, slice] = {}
        first = 0
        for pool, its_stores in groupby(stores, key=lambda store: store.pool):
            self.rows_of[pool] = slice(first, first + len(list(its_stores)))
            first = self.rows_of[pool].stop

    @cached_property
    def pages(self) -> Pages:
        return Pages.of(self.tables, self.lengths, self.page_size, self.stores[0].pool.buffers.positions.device)

    @cached_property
    def positions(self) -> Tensor:
        places = self.pages.places
        positions = torch.cat([pool.buffers.positions.take(places[rows]) for pool, rows in self.rows_of.items()])
        return positions.where(self.pages.is_in_use, -1) if self.has_empty_slots else positions

    def read(self, slots: Tensor | slice | None = None) -> KV:
        places = self.pages.places
        if isinstance(slots, Tensor):
            places = gather_slots(places.unsqueeze(3), slots).squeeze(3)
        elif slots is not None:
            places = places[:, :, slots]
        first, *others = (gather_places(pool.buffers.kv, places[rows]) for pool, rows in self.rows_of.items())
        return first.map(lambda *fields: torch.cat(fields), *others)

    def change(self, kv: KV, is_changed: Tensor) -> Tensor:
        raise InputError("This scorer calls step.store.write, so it must not set scores_row_by_row.")

    def can_evict_in_place(self, eviction: Eviction) -> bool:
        """Not if a fork still reads a page that would change, or if so much goes that the memory should go back."""
        if eviction.is_large(self.page_size):
            return False
        pages = self._places(eviction.gaps) // self.page_size
        shared = (pool.references[pages[own]] > 1 for pool, own in self._moves_of(eviction) if pool.is_shared)
        return not any(each.any() for each in shared)

    def keep(self, eviction: Eviction) -> None:
        """`Store.keep`, with one copy for each pool."""
        places = np.stack([self._places(eviction.movers), self._places(eviction.gaps)])
        for pool, own in self._moves_of(eviction):
            pool.copy(*pool.as_index(places[:, own]))
        evicted = np.array([[store.appended] for store in self.stores]) - eviction.lengths
        for store, own in zip(self.stores, evicted[:, None], strict=True):
            store.count_eviction(own)

    def _moves_of(self, eviction: Eviction) -> list[tuple[Pool, slice]]:
        """Which of the eviction's gaps and movers lie in each pool."""
        first_of_row = eviction.gaps[0].searchsorted(np.arange(len(self.stores) + 1)).tolist()
        return [(pool, slice(first_of_row[rows.start], first_of_row[rows.stop])) for pool, rows in self.rows_of.items()]

    def _places(self, slots: tuple[np.ndarray, ...]) -> np.ndarray:
        row, set_index, slot = slots
        page, offset = np.divmod(slot, self.page_size)
        return self.tables[row, set_index, page] * self.page_size + offset


def _joined(rows: Sequence[Tensor]) -> Tensor:
    longest = max(row.size(2) for row in rows)
    return torch.cat([fitted(row, longest) for row in rows])
