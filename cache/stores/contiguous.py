"""The usual store: one tensor for a layer's keys and one for its values, with a slot for each token."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.stores.store import mask_of_slots, values_per_token
from minigpt.kernels.inputs import KV, Ranges


def with_room_to_spare(slots: int) -> int:
    """A quarter more, so that moving to larger buffers is rare."""
    return slots + slots // 4 + 16


class GrowingStore:
    """Buffers with room to spare, so that appending a token writes one slot and copies nothing else."""

    has_empty_slots = False
    shrinks_after_call = False
    allows_unequal_heads = False
    _arrays: tuple[Any, ...] = ()
    _arrays_of: KV | None = None

    def __init__(self) -> None:
        self.buffers = KV(torch.empty(0, 0, 0, 0))  # (B, G, capacity, D) each
        self.slot_positions = torch.empty(0, 0, 0, dtype=torch.long)  # (B, sets, capacity); see store.py
        self.length = 0
        self.last_read: Tensor | int = 0
        self.bytes_per_slot = 0
        self.values_per_token = 0

    def append(self, kv: KV, positions: Tensor) -> None:
        start = self.length
        stop = start + positions.size(1)
        if stop > self.slot_positions.size(2):
            self.reallocate(kv, with_room_to_spare(stop))
        for buffer, new in zip(self.buffers, kv, strict=True):  # the keys, the values, and any rotary key
            if buffer is not None and new is not None:
                buffer[:, :, start:stop] = new  # this is the caching
        self.slot_positions[:, :, start:stop] = positions[:, None]
        self.length = stop

    def read(self, slots: Tensor | slice | None = None) -> KV:
        if slots is None:
            self.last_read = self.length
            return self.buffers.slots(0, self.length)
        if isinstance(slots, slice):
            start, stop, _ = slots.indices(self.length)
            self.last_read = stop - start
            return self.buffers.slots(start, stop)
        self.last_read = mask_of_slots(slots, self.positions.size(2))
        return self.buffers.gather(slots)

    def read_ranges(self, ranges: Ranges) -> tuple[KV, Ranges]:
        """Nothing is copied: the kernel reads the runs where they lie."""
        self.last_read = mask_of_slots(ranges.slots(), self.positions.size(2))
        return self.buffers.slots(0, self.length), ranges

    def keep(self, slots: Tensor | None) -> None:
        if slots is None:
            return
        if slots.size(2) == self.length - 1:
            self._drop_one(slots)
            return
        slots = slots.sort(dim=2).values.expand(*self.slot_positions.shape[:2], -1)
        self._replace_contents(self.buffers.gather(slots), self.slot_positions.gather(2, slots))

    def can_drop_last(self, count: int) -> bool:
        return True

    def drop_last(self, count: int) -> None:
        self.length -= count
        self.slot_positions[:, :, self.length : self.length + count] = -1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.buffers = self.buffers.map(Tensor.clone)
        twin.slot_positions = self.slot_positions.clone()
        twin._arrays = ()  # they are views of this store's buffers, and would keep those alive
        twin._arrays_of = None
        return twin

    def state(self) -> dict[str, Any]:
        return {**self.buffers.slots(0, self.length)._asdict(), "positions": self.slot_positions[:, :, : self.length]}

    def load(self, state: dict[str, Any]) -> None:
        kv = KV(state["key"], state["value"], state["rope_key"])
        if kv.key.size(2):
            self.append(kv, state["positions"][:, 0])
            self.slot_positions[:, :, : self.length] = state["positions"]  # each set may hold other tokens

    @property
    def positions(self) -> Tensor:
        return self.slot_positions[:, :, : self.length]

    @property
    def capacity(self) -> int:
        return self.slot_positions.size(2)

    @property
    def nbytes(self) -> int:
        return self.length * self.bytes_per_slot

    def reallocate(self, like: KV, capacity: int) -> None:
        """Move to buffers of another capacity. They take their other sizes, dtype and device from `like`."""
        buffers = like.map(lambda field: field.new_zeros(*field.shape[:2], capacity, field.size(3)))
        sets = min(field.size(1) for field in like.fields)
        positions = torch.full((like.key.size(0), sets, capacity), -1, device=like.key.device)
        self.move_into(buffers, positions)

    def move_into(self, buffers: KV, positions: Tensor) -> None:
        """Copy the contents into these empty buffers, and use them from now on."""
        if self.length:
            buffers.slots(0, self.length).map(Tensor.copy_, self.buffers.slots(0, self.length))
            positions[:, :, : self.length] = self.slot_positions[:, :, : self.length]
        self.buffers = buffers
        self.slot_positions = positions
        self.bytes_per_slot = sum(field[:, :, :1].nbytes for field in buffers.fields)
        self.values_per_token = values_per_token(buffers)

    def arrays(self, room_for: int) -> tuple[Any, ...]:
        """NumPy views of the first row's keys, values and positions, with room for more tokens, for a CPU kernel."""
        stop = self.length + room_for
        if self._arrays_of is not self.buffers or stop > self._arrays[2].shape[1]:  # making them takes a while
            if stop > self.capacity:
                self.reallocate(self.buffers, with_room_to_spare(stop))
            self._arrays = (self.buffers.key.numpy()[0], self.buffers.values.numpy()[0], self.slot_positions.numpy()[0])
            self._arrays_of = self.buffers
        return self._arrays

    def write(self, kv: KV, positions: Tensor, slots: Tensor) -> None:
        """Write to slots that are given as a tensor, as a compiled step must."""
        self.buffers.map(lambda buffer, new: buffer.index_copy_(2, slots, new), kv)
        self.slot_positions.index_copy_(2, slots, positions[:, None].expand(*self.slot_positions.shape[:2], -1))

    def rewrite(self, kv: KV) -> None:
        """Replace the keys and values of the slots in use. The tokens stay where they are."""
        self.buffers.slots(0, self.length).map(Tensor.copy_, kv.slots(0, self.length))

    def _drop_one(self, kept: Tensor) -> None:
        """A window drops one token per step. Moving the last slot into the gap avoids copying all the others."""
        last = self.length - 1
        buffers = (*self.buffers.fields, self.slot_positions.unsqueeze(3))
        if kept.numel() == last and kept.is_cpu:  # every row and head drops the same slot, so plain indexing will do
            gap = int(kept.flatten().bincount(minlength=self.length).argmin())
            for buffer in buffers:
                buffer.select(2, gap).copy_(buffer.select(2, last))
        else:
            is_kept = kept.new_zeros(*kept.shape[:2], self.length).scatter_(2, kept, 1)
            gaps = is_kept.argmin(dim=2)[:, :, None, None]  # (B, sets, 1, 1)
            for buffer in buffers:
                moved = buffer[:, :, last : last + 1].clone()
                buffer.scatter_(2, gaps.expand_as(moved), moved)
        self.slot_positions.select(2, last).fill_(-1)
        self.length = last

    def _replace_contents(self, kv: KV, positions: Tensor) -> None:
        """These take the place of the old buffers, whose memory is freed."""
        self.buffers = kv
        self.slot_positions = positions
        self.length = positions.size(2)


class FixedStore(GrowingStore):
    """Buffers that never change their shape, and are read whole, with the empty slots masked.

    Every step then has the same shapes and no branch on data, which is what a compiler or Core ML needs.
    """

    has_empty_slots = True

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.fixed_capacity = capacity

    def append(self, kv: KV, positions: Tensor) -> None:
        if not self.capacity:
            self.reallocate(kv, self.fixed_capacity)
        stop = self.length + positions.size(1)
        self.write(kv, positions, torch.arange(self.length, stop, device=positions.device))
        self.length = stop

    def read(self, slots: Tensor | slice | None = None) -> KV:
        in_use = super().read(slots)
        return self.buffers if slots is None else in_use

    @property
    def positions(self) -> Tensor:
        return self.slot_positions

    def _replace_contents(self, kv: KV, positions: Tensor) -> None:
        self.length = positions.size(2)
        self.slot_positions.fill_(-1)
        self.slot_positions[:, :, : self.length] = positions
        self.buffers.slots(0, self.length).map(Tensor.copy_, kv)
