"""One layer's stored tokens: a page table and a length for each row of the batch and each set of heads.

A *slot* holds one token, and a *set* is the heads that keep the same tokens: one KV head, or all of them if they
share a field, as under MLA. Slot s of a set lies in the page table[s // page_size] of a pool. Each slot knows its
token's position, so slots need not be in order. Every kind of cache is a case of this:

growing   A store that has a pool to itself lays each set's pages side by side, as one *run*, and reads them as a
          view. When the run is full, the store moves to a larger pool.
fixed     The same, with a run that is as long as it will ever be.
paged     Pages come one by one from a pool that sequences share, and a read gathers them.
unequal   Sets that keep different numbers of tokens have different lengths. A read pads the shorter ones.
forked    A fork copies the table. Whoever must change a shared page first takes a copy, which is *copy-on-write*.
"""

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from minigpt.cache.eviction import Eviction
from minigpt.cache.interface import Rope
from minigpt.cache.pool import Pool
from minigpt.kernels.inputs import KV
from minigpt.kernels.tables import Pages, Ranges, gather, gather_places, gather_slots

NO_PAGE = -1
PAGES_FOR_FORKS = 2  # for each set, beside a run, so that a fork's first tokens don't make the pool grow


class Store:
    is_quantised = False

    def __init__(self, pool: Pool | None = None, capacity: int | None = None) -> None:
        """With a pool it is paged, with a capacity it is fixed, and otherwise it grows."""
        self.is_paged = pool is not None
        self.capacity = capacity
        self.pool = pool or Pool()
        self.table: np.ndarray = np.zeros((0, 0, 0), np.int64)  # (B, sets, pages); replaced, and never written to
        self.is_one_run = False

        # A set's length is what it was given less what it lost. So one assignment adds tokens, or takes them back.
        self.appended = 0
        self.evicted: np.ndarray = np.zeros((0, 0), np.int64)  # (B, sets)
        self.least_evicted = 0
        self.total_evicted = 0
        self.last_eviction = 0  # what `appended` was then

        self.reserved = 0  # `appended` can rise this far in pages that the store is known to be free to write
        self.last_read: Tensor | int = 0  # a (B, heads, S) mask, or the number of slots if they were consecutive
        self._pages: tuple[np.ndarray, np.ndarray, int, Pages] | None = None

    def append(self, kv: KV, rope: Rope) -> None:
        """Add (B, G, T, D) fields. `rope` has their tokens' positions."""
        positions = rope.positions  # (B or 1, T)
        count = positions.size(1)
        self.reserve(count, kv)
        if self.is_one_run:
            run, run_positions = self.pool.buffers.run
            start = self.length
            for buffer, new in zip(run, kv, strict=True):  # the keys, the values, and any rotary key
                if buffer is not None and new is not None:
                    buffer[:, :, start : start + count] = new  # this is the caching
            run_positions[:, :, start : start + count] = positions[:, None]
        else:
            self.pool.write(self._pages_at(self.appended + count).last(count), kv, positions[:, None])
        self.appended += count

    def read(self, slots: Tensor | slice | None = None) -> KV:
        """The keys and values of every slot, or only of a slice of them, or of the (B, heads, n) `slots`."""
        if isinstance(slots, Tensor):
            self.last_read = mask_of_slots(slots, self.length)
            if self.is_one_run:
                return gather(self.pool.buffers.run[0], slots)
            places = gather_slots(self.pages.places.unsqueeze(3), slots).squeeze(3)
            return gather_places(self.pool.buffers.kv, places)

        start, stop, _ = (slots or slice(None)).indices(self.length)
        self.last_read = stop - start
        if self.is_one_run:
            return self.pool.buffers.run[0].slots(start, stop)
        if self.has_empty_slots and slots is None:
            self.last_read = self.pages.is_in_use
        return gather_places(self.pool.buffers.kv, self.pages.places[:, :, start:stop])

    def read_ranges(self, ranges: Ranges) -> tuple[KV, Ranges]:
        """Read some runs of slots. Gives keys and values that hold them, and where in those the runs lie."""
        if self.is_one_run and not self.is_quantised:  # nothing is copied: a kernel can read them where they lie
            kv = self.read()
            self.last_read = mask_of_slots(ranges.slots(), self.length)
            return kv, ranges
        start = torch.zeros_like(ranges.starts[:, :, :1])
        return self.read(ranges.slots()), Ranges(start, start + ranges.total, ranges.total)

    def keep(self, eviction: Eviction | None) -> None:
        """End a forward pass. Survivors move into the gaps that evicted tokens leave, and so change their order."""
        if eviction is None:
            return
        self.last_eviction = self.appended
        is_large = eviction.is_large(self.pool.page_size)
        if is_large and not self.capacity and (not self.is_paged or self._has_pool_to_itself()):
            self._start_new_pool(*self._contents(eviction.is_kept), eviction.lengths)  # so that the memory goes back
            return

        if self.pool.is_shared:
            self._own_pages_of(eviction.gaps)
        table = self.table.tobytes()
        if table not in eviction.places:
            eviction.places[table] = (self._places(eviction.movers), self._places(eviction.gaps))
        self.pool.copy(*eviction.places[table])
        self.count_eviction(self.appended - eviction.lengths)

    def count_eviction(self, evicted: np.ndarray) -> None:
        """The survivors have moved into place, and each set has now lost these (B, sets) numbers of tokens in all."""
        length_before = self.length
        was_unequal = self.has_empty_slots
        self.last_eviction = self.appended
        self._set_evicted(evicted)
        dropped = length_before - self.length
        if self.has_empty_slots:
            self.is_one_run = False
        if was_unequal or self.has_empty_slots or dropped > self.pool.page_size:
            self.release_spare_pages()
        elif self.reserved:  # a store that evicts at every token would give back a page, only to take it again
            self.reserved += dropped
        self._distrust_reservation()

    def change(self, kv: KV, is_changed: Tensor) -> Tensor:
        """Give the slots of a (B, sets, S) mask their contents in `kv`, whose fields are (B, G, S, D).

        Gives the mask of the slots that were written. A codec may have had to write more.
        """
        self.last_eviction = self.appended  # like an eviction, this can't be rewound
        self.rewrite(kv, is_changed)
        return is_changed

    def rewrite(self, kv: KV, is_changed: Tensor) -> None:
        """The same with fields as the pool holds them. A page that a fork shares is copied first."""
        changed = is_changed.cpu().numpy().nonzero()
        self._own_pages_of(changed)
        places = self._places(changed)
        for buffer, new in zip(self.pool.buffers.kv.fields, kv.fields, strict=True):
            buffer[0, :, places] = new.unflatten(1, (is_changed.size(1), -1)).movedim(2, 0)[:, is_changed]

    def can_go_back_to(self, appended: int) -> bool:
        """Whether `go_back_to` would leave the store exactly as it was then. With a codec, it may not."""
        return True

    def go_back_to(self, appended: int) -> None:
        """Forget the tokens that came after so many had been appended."""
        self._distrust_reservation()
        self.appended = appended

    def fork(self, as_a_copy: bool = False) -> Self:
        """An independent store, which shares every page with this one; or which, `as_a_copy` of a run, shares none."""
        if self.is_one_run:
            self.reserve(0)  # the fork never reads the rest of the last page, so this store may go on filling it
        self.pool.retain(self.table[self.table != NO_PAGE])
        twin = copy.copy(self)
        if as_a_copy and self.is_one_run:
            twin._move_to_new_run()
        else:
            twin.is_one_run = False
            twin.release_spare_pages()
        return twin

    def adopt(self, pages: np.ndarray) -> None:
        """Begin with the (B, sets, n) full pages that another sequence has computed."""
        self.pool.retain(pages.ravel())
        self.table = pages
        self.evicted = np.zeros(pages.shape[:2], np.int64)
        self.appended = pages.shape[2] * self.pool.page_size

    def release_spare_pages(self) -> None:
        """Give back the pages that hold no token. A run keeps them, as its room to grow."""
        if self.is_one_run:
            return
        size = self.pool.page_size
        is_spare = np.arange(self.table.shape[2]) * size >= self.lengths[:, :, None]
        spare = self.table.T[(is_spare & (self.table != NO_PAGE)).T]  # the sets' first pages, their second, and so on
        self.reserved = 0
        self.table = np.where(is_spare, NO_PAGE, self.table)[:, :, : pages_for(self.length, size)]
        self.pool.release(spare[::-1])  # the last go first, so that a beginning stays longest for others to find

    def release_all_pages(self) -> None:
        self.go_back_to(0)
        self.release_spare_pages()

    def __del__(self) -> None:
        """A fork that is thrown away gives its pages back."""
        self.pool.release(self.table[self.table != NO_PAGE])

    # Its sizes.

    @property
    def length(self) -> int:
        """The number of slots in use, in the longest set."""
        return self.appended - self.least_evicted

    @property
    def lengths(self) -> np.ndarray:
        """(B, sets)."""
        return self.appended - self.evicted

    @property
    def mean_length(self) -> float:
        return self.appended - self.total_evicted / (self.evicted.size or 1)

    @property
    def has_empty_slots(self) -> bool:
        """True if the sets' lengths differ, so that a read pads some."""
        return self.total_evicted != self.least_evicted * self.evicted.size

    @property
    def positions(self) -> Tensor:
        """(B, sets, S): the position of each slot's token, or -1 for an empty slot."""
        if self.is_one_run:
            return self.pool.buffers.run[1][:, :, : self.length]
        if not self.table.size:
            return torch.empty(*self.evicted.shape, 0, dtype=torch.long)
        positions = self.pool.buffers.positions[self.pages.places]
        return positions.where(self.pages.is_in_use, -1) if self.has_empty_slots else positions

    @property
    def pages(self) -> Pages:
        """The table and the lengths, as tensors."""
        return self._pages_at(self.appended)

    @property
    def nbytes(self) -> int:
        """The bytes of the slots in use. The rest of a page is spare room."""
        return (self.appended * self.evicted.size - self.total_evicted) * self.pool.bytes_per_slot

    @property
    def kv_heads(self) -> int:
        return self.evicted.shape[1] * self.pool.buffers.kv.key.size(1)

    @property
    def values_per_token(self) -> int:
        return self.evicted.shape[1] * values_per_token(self.pool.buffers.kv)

    # Saving it.

    def state(self) -> dict[str, Any]:
        """The contents. `load` takes the same. The fields hold the tokens of one set after another."""
        kv, positions = self._contents(self._is_in_use())
        counts = {"lengths": self.lengths.tolist(), "appended": self.appended, "last_eviction": self.last_eviction}
        return {**kv._asdict(), "positions": positions, **counts}

    def load(self, state: dict[str, Any]) -> None:
        if state["appended"]:
            self.appended = state["appended"]
            self.last_eviction = state["last_eviction"]
            kv = KV(state["key"], state["value"], state["rope_key"])
            self._start_new_pool(kv, state["positions"], np.array(state["lengths"]))

    # Finding room.

    def reserve(self, count: int, like: KV | None = None) -> None:
        """Make sure that `count` more tokens can be written. The first call needs some tokens, for their shapes."""
        if self.appended + count <= self.reserved:
            return
        if not self.table.size and like is not None:
            rows = like.key.size(0)
            sets = min(field.size(1) for field in like.fields)
            self.evicted = np.zeros((rows, sets), np.int64)
            self.table = np.zeros((rows, sets, 0), np.int64)
            if self.is_paged:
                self.pool.prepare(like, sets)

        size = self.pool.page_size
        fits_its_run = self.is_one_run and self.length + count <= self.table.shape[2] * size
        if not fits_its_run and self._can_be_one_run() and self._has_pool_to_itself():
            self._move_to_new_run(count, like)  # a lone sequence starts, or has outgrown its run
        elif fits_its_run and not self.pool.is_shared:  # all the rest of its run is free to write
            self.reserved = self.least_evicted + self.table.shape[2] * size
        else:  # take a page wherever the new tokens would fall in a missing or a shared one
            lengths = self.lengths
            stops = pages_for(lengths + count, size)
            pages = np.arange(max(stops.max(), self.table.shape[2]))
            self._own_pages((pages >= lengths[:, :, None] // size) & (pages < stops[:, :, None]))
            self.reserved = self.appended + int((stops * size - lengths).min())

    def _move_to_new_run(self, room_for: int = 0, like: KV | None = None) -> None:
        """Copy the tokens to a pool of its own, in which each set's pages lie side by side."""
        size = self.pool.page_size
        rows, sets = self.evicted.shape
        stored = like if like is not None and not self.length else Store.read(self)
        with_room_to_spare = (self.length + room_for) * 5 // 4 + 1  # so that moving is rare
        pages = pages_for(self.capacity or with_room_to_spare, size)

        pool = Pool(size)
        pool.prepare(stored, sets, rows * sets * (pages + PAGES_FOR_FORKS), run_shape=(rows, sets, pages * size))
        table = pool.allocate(rows * sets * pages).reshape(rows, sets, pages)  # a new pool gives its pages in order
        if self.length:
            run, run_positions = pool.buffers.run
            run.slots(0, self.length).map(Tensor.copy_, stored)
            run_positions[:, :, : self.length] = self.positions
        self._switch_to(pool, table, is_one_run=True)
        self.reserved = self.least_evicted + pages * size

    def pages_needed(self, count: int, sets: int) -> int:
        """How many more pages a store that shares none of its last ones would take, for `count` more tokens."""
        if self.appended + count <= self.reserved:
            return 0
        lengths = self.lengths if self.table.size else np.zeros(sets, np.int64)
        held = (self.table != NO_PAGE).sum(axis=2) if self.table.size else 0
        return int(np.maximum(pages_for(lengths + count, self.pool.page_size) - held, 0).sum())

    def _own_pages(self, is_written: np.ndarray) -> None:
        """Each entry of the table in a (B, sets, pages) mask gets a page that no other table holds."""
        table = np.full(is_written.shape, NO_PAGE)
        table[:, :, : self.table.shape[2]] = self.table
        is_replaced = is_written & (table == NO_PAGE)
        if self.pool.is_shared:
            is_held = is_written & ~is_replaced
            is_replaced[is_held] = self.pool.references[table[is_held]] > 1
        old = table[is_replaced]
        if not old.size:
            return

        new = self.pool.allocate(old.size)
        table[is_replaced] = new
        shared = old[old != NO_PAGE]
        if shared.size:  # copy-on-write
            self.pool.copy(self.pool.places_in(shared), self.pool.places_in(new[old != NO_PAGE]))
        self.is_one_run = False
        self.table = table
        self.pool.release(shared)

    def _own_pages_of(self, slots: tuple[np.ndarray, ...]) -> None:
        row, set_index, slot = slots
        is_written = np.zeros(self.table.shape, bool)
        is_written[row, set_index, slot // self.pool.page_size] = True
        self._own_pages(is_written)

    def _start_new_pool(self, kv: KV, positions: Tensor, lengths: np.ndarray) -> None:
        """Move to a pool of its own that holds just these tokens, which are those of one set after another."""
        size = self.pool.page_size
        is_filled = np.arange(lengths.max()) < lengths[:, :, None]
        has_page = is_filled[:, :, ::size]
        pool = Pool(size)
        pool.prepare(kv, sets=1, pages=has_page.sum() + PAGES_FOR_FORKS * lengths.size)
        table = np.full(has_page.shape, NO_PAGE)
        table[has_page] = pool.allocate(has_page.sum())
        self._switch_to(pool, table, is_one_run=False)
        pool.write(self._places(is_filled.nonzero())[None, None], kv, positions)
        self._set_evicted(self.appended - lengths)
        if self._can_be_one_run():
            self._move_to_new_run()

    def _switch_to(self, pool: Pool, table: np.ndarray, is_one_run: bool) -> None:
        old_pool = self.pool
        old_pages = self.table[self.table != NO_PAGE]
        self.reserved = 0
        self.pool, self.table, self.is_one_run = pool, table, is_one_run  # at once, in case of Ctrl-C
        old_pool.release(old_pages)

    # Helpers.

    def _places(self, slots: tuple[np.ndarray, ...]) -> Tensor:
        """Where some slots lie in the pool. Each is given by its row, its set and its number."""
        row, set_index, slot = slots
        page, offset = np.divmod(slot, self.pool.page_size)
        return self.pool.as_index(self.table[row, set_index, page] * self.pool.page_size + offset)  # this is the paging

    def _contents(self, is_kept: np.ndarray) -> tuple[KV, Tensor]:
        """A copy of the slots of a (B, sets, S) mask: fields of (1, heads in a set, n, D), and n positions."""
        places = self._places(is_kept.nonzero())
        return self.pool.buffers.kv.map(lambda field: field[:, :, places]), self.pool.buffers.positions[places]

    def _pages_at(self, appended: int) -> Pages:
        """They are made again only after a change."""
        known = self._pages
        if not (known and known[0] is self.table and known[1] is self.evicted and known[2] == appended):
            pages = Pages.of(
                self.table, appended - self.evicted, self.pool.page_size, self.pool.buffers.positions.device
            )
            known = self._pages = (self.table, self.evicted, appended, pages)
        return known[3]

    def _set_evicted(self, evicted: np.ndarray) -> None:
        self.evicted = evicted
        counts = self.evicted.ravel().tolist()
        self.least_evicted = min(counts)
        self.total_evicted = sum(counts)

    def _is_in_use(self) -> np.ndarray:
        return np.arange(self.length) < self.lengths[:, :, None]

    def _can_be_one_run(self) -> bool:
        return not self.is_paged and not self.has_empty_slots

    def _has_pool_to_itself(self) -> bool:
        return not self.pool.limit and self.pool.references.sum() == (self.table != NO_PAGE).sum()

    def _distrust_reservation(self) -> None:
        """A store that gets shorter will next write to slots that a fork may be reading."""
        if self.pool.is_shared:
            self.reserved = 0


def pages_for(slots: Any, page_size: int) -> Any:
    return (slots + page_size - 1) // page_size


def mask_of_slots(slots: Tensor, length: int) -> Tensor:
    """(B, heads, n) slots -> a (B, heads, length) mask."""
    return slots.new_zeros(*slots.shape[:2], length, dtype=torch.bool).scatter_(2, slots, True)


def values_per_token(kv: KV) -> int:
    return sum(field.size(1) * field.size(3) for field in kv.fields)
