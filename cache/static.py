"""One decoding step with fixed shapes and no branch on data, which `--fast` compiles on a GPU.

The store's buffers are read whole, and the slot to write is given as a tensor. The caller counts and evicts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from minigpt.cache.interface import Expand, Rope
from minigpt.cache.stores.contiguous import GrowingStore
from minigpt.kernels import reference
from minigpt.kernels.inputs import KV, Visible


class StaticLayer(NamedTuple):
    store: GrowingStore
    slot: Tensor  # (1,)
    window: int | None
    sinks: int  # the first slots, which are read with the query rotated by `sink_rope`
    sink_rope: Rope | None

    @property
    def decoding(self) -> bool:
        return True

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        self.store.write(rope.keys(kv), rope.positions, self.slot)
        kv = expand(self.store.buffers) if expand else self.store.buffers
        logits = reference.logits(rope.queries(query), kv, scale)  # (1, H, 1, S)
        if self.sink_rope is not None:
            to_sinks = reference.logits(self.sink_rope.queries(query), kv.slots(0, self.sinks), scale)
            logits = torch.cat([to_sinks, logits[..., self.sinks :]], dim=3)

        visible = Visible(rope.positions, self.store.slot_positions, self.window)
        sees = reference.mask(visible, query, logits.size(3))
        assert sees is not None
        weights = logits.masked_fill(~sees, -torch.inf).softmax(dim=3)
        return reference.mix(weights, kv)
