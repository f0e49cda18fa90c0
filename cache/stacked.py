"""Decoding a batch of full caches with one kernel call per layer, in place of one per sequence.

The sequences' stores move into the rows of one tensor, and go on working there as they did. A mask hides the
slots that a shorter sequence has not filled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from minigpt.cache.interface import Expand, Rope
from minigpt.cache.layer import LayerCache
from minigpt.cache.policy import Full
from minigpt.cache.stores.contiguous import GrowingStore, with_room_to_spare
from minigpt.kernels.inputs import KV, Visible


def can_stack(layer: LayerCache) -> bool:
    """True for a decoding layer that reads every token, and keeps the token at position p in slot p."""
    is_plain = type(layer.policy) is Full and type(layer.store) is GrowingStore and layer.window is None
    return is_plain and type(layer) is LayerCache and layer.call.decoding


class StackedLayer:
    """The same layer of several sequences, each with one new token."""

    decoding = True

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        self.layers = layers
        self.stack = GrowingStore()  # its rows are the stores' buffers
        self.views: list[KV] = []

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        stores = [layer.store for layer in self.layers if isinstance(layer.store, GrowingStore)]
        longest = 1 + max(store.length for store in stores)
        if longest > self.stack.capacity or self._has_one_moved(stores):
            self._restack(stores, kv, with_room_to_spare(longest))

        rows = torch.arange(len(stores), device=query.device)
        slots = rope.positions[:, 0]  # (B,)
        for buffer, new in zip(self.stack.buffers.fields, rope.keys(kv).fields, strict=True):
            buffer[rows, :, slots] = new[:, :, 0]
        self.stack.slot_positions[rows, :, slots] = rope.positions
        for layer, store in zip(self.layers, stores, strict=True):
            store.length += 1
            layer.last_read = store.length

        stored = self.stack.buffers.slots(0, longest)
        visible = Visible(rope.positions, self.stack.slot_positions[:, :1, :longest])
        return rope.kernels.attend(rope.queries(query), expand(stored) if expand else stored, scale, visible)

    def _has_one_moved(self, stores: Sequence[GrowingStore]) -> bool:
        """A store that outgrows its row, in a call with several tokens, moves to buffers of its own."""
        return any(store.buffers is not view for store, view in zip(stores, self.views, strict=True))

    def _restack(self, stores: Sequence[GrowingStore], like: KV, capacity: int) -> None:
        self.stack.reallocate(like, capacity)
        for row, store in enumerate(stores):
            view = KV._make(None if field is None else field[row : row + 1] for field in self.stack.buffers)
            store.move_into(view, self.stack.slot_positions[row : row + 1])
        self.views = [store.buffers for store in stores]
