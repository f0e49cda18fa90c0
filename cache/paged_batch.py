"""A batch in which all the decoding sequences share one attention call, which reads through their page tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.batch import Batch, SpanLayer
from minigpt.cache.interface import AttentionCache, CachedModel, Expand, Rope
from minigpt.cache.layer import LayerCache
from minigpt.cache.policy import Full
from minigpt.cache.stores.paged import PagedStore
from minigpt.kernels.inputs import KV, Pages


class PagedBatch(Batch):
    """Put the spans that decode one token first, all in one row. Any others attend one by one, as in any `Batch`."""

    def advance(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        positions, layers = super().advance(model, ids)
        count = 0
        while count < len(self.spans) and all(map(_reads_all_of_its_pages, self.spans[count].cache.layers)):
            count += 1
        if count == 0:
            return positions, layers

        shared: dict[str, Any] = {}
        together = (slice(0, 1), slice(0, count))
        joined = []
        for index, layer in enumerate(layers):
            assert isinstance(layer, SpanLayer)
            decoding = PagedLayer([span.cache.layers[index] for span in self.spans[:count]], shared)
            joined.append(SpanLayer([decoding, *layer.caches[count:]], [together, *layer.places[count:]]))
        return positions, joined


def _reads_all_of_its_pages(layer: LayerCache) -> bool:
    is_plain = type(layer.policy) is Full and type(layer.store) is PagedStore and layer.window is None
    is_one_token = layer.call.decoding and layer.call.stop - layer.call.start == 1
    return is_plain and type(layer) is LayerCache and is_one_token and layer.config.mla_decode == "absorbed"


class PagedLayer:
    """The same layer of several sequences that share a pool, each with one new token."""

    decoding = True

    def __init__(self, layers: Sequence[LayerCache], shared: dict[str, Any]) -> None:
        self.layers = layers
        self.shared = shared  # from layer to layer, whose tables are usually the same

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        """The sequences stand side by side where the tokens usually do: `query` is (1, H, sequences, D)."""
        stores = [layer.store for layer in self.layers if isinstance(layer.store, PagedStore)]
        pool = stores[0].pool
        slots = torch.tensor([store.claim(1, kv)[0] for store in stores], device=query.device)
        pool.buffers.map(lambda buffer, new: buffer.index_copy_(2, slots, new), rope.keys(kv))
        pool.positions[:, :, slots] = rope.positions[:, None]
        for layer, store in zip(self.layers, stores, strict=True):
            layer.last_read = store.length

        tables = [store.table for store in stores]
        if tables != self.shared.get("tables"):
            pages = Pages.of(tables, [store.length for store in stores], pool.page_size, query.device)
            self.shared.update(tables=tables, pages=pages)
        by_sequence = rope.queries(query).transpose(0, 2)  # (sequences, H, 1, D)
        return rope.kernels.attend_paged(by_sequence, pool.buffers, scale, self.shared["pages"]).transpose(0, 2)
