"""Recording what a forward pass hands to each layer's cache, so as to hand the same to another cache later.

Playing a tape runs the attention, but none of the projections or MLPs. It fills a cache exactly as the model would,
provided that this cache's attention gives the outputs that the recorded one gave.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.interface import AttentionCache, CachedModel, Expand, ModelCache, Rope, Update
from minigpt.kernels.inputs import KV


class Tape:
    """Pass this to the model in place of `cache`, for one forward pass."""

    def __init__(self, cache: ModelCache) -> None:
        self.cache = cache
        self.ids = torch.empty(0)
        self.layers: list[RecordingLayer] = []

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        positions, layers = self.cache.begin(model, ids)
        self.ids = ids
        self.layers = [RecordingLayer(layer) for layer in layers]
        return positions, self.layers

    def end(self) -> None:
        self.cache.end()

    def part(self, tokens: slice, slots: slice) -> "Tape":
        """The tape of some of its tokens, which took these of the layers' slots."""
        part = Tape(self.cache)
        part.ids = self.ids[:, tokens]
        part.layers = [layer.part(slots) for layer in self.layers]
        return part

    @torch.no_grad()
    def play(self, model: CachedModel, cache: ModelCache) -> None:
        _, layers = cache.begin(model, self.ids)
        for layer, recorded in zip(layers, self.layers, strict=True):
            recorded.play(layer)
        cache.end()


@dataclass
class RecordingLayer:
    cache: Any  # an AttentionCache or a Recurrence
    attended: tuple[Tensor, KV, Rope, float, Expand | None] | None = None  # the arguments of `attend`
    recurred: tuple[Update, Tensor] | None = None  # or those of `recur`

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        self.attended = (query, kv, rope, scale, expand)
        return self.cache.attend(*self.attended)

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        self.recurred = (update, inputs)
        return self.cache.recur(*self.recurred)

    @property
    def decoding(self) -> bool:
        return self.cache.decoding

    def part(self, slots: slice) -> "RecordingLayer":
        if self.recurred:
            update, inputs = self.recurred
            return RecordingLayer(self.cache, recurred=(update, inputs[:, slots]))
        assert self.attended is not None
        query, kv, rope, scale, expand = self.attended
        own_kv = kv.slots(slots.start, slots.stop)
        return RecordingLayer(self.cache, (query[:, :, slots], own_kv, rope.part(slice(None), slots), scale, expand))

    def play(self, cache: Any) -> None:
        if self.attended:
            cache.attend(*self.attended)
        if self.recurred:
            cache.recur(*self.recurred)
