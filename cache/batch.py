"""Several sequences of unequal length in one forward pass.

Each sequence has a cache of its own, and its new tokens are a *span* of the input. Projections and MLPs treat all
tokens alike, so they run on the whole input at once. Attention runs span by span, each on its own cache. So a
policy only ever sees one sequence, and never sees padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from minigpt.cache.interface import AttentionCache, CachedModel, Expand, ModelCache, Rope, Update, check_ids
from minigpt.cache.layer import LayerCache
from minigpt.cache.stacked import StackedLayer, can_stack
from minigpt.errors import require
from minigpt.kernels.inputs import KV


class SequenceCache(ModelCache, Protocol):
    """The `Cache` of cache/cache.py, as far as a batch needs it."""

    seen: int
    layers: list[LayerCache]

    def check_call(self, model: CachedModel, batch_size: int, tokens: int) -> None: ...
    def advance(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]: ...


@dataclass(frozen=True)
class Span:
    """The new tokens of one sequence. The spans in a row of the input stand side by side, and end where it ends."""

    cache: SequenceCache
    length: int
    row: int = 0


class Batch:
    """Pass this to the model in place of a cache, for one forward pass.

    For example, `model(torch.tensor([a + b]), Batch([Span(first, len(a)), Span(second, len(b))]))` continues the
    cache `first` with the ids `a`, and `second` with `b`.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        self._check_call(model, ids)
        return self.advance(model, ids)

    def advance(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        # A landmark model inserts tokens, so its layers see longer spans than the input holds.
        slots = [model.config.slots_between(span.cache.seen, span.cache.seen + span.length) for span in self.spans]
        places_in_layers = self._places(slots)

        positions = torch.full(ids.shape, -1, device=ids.device)  # a token outside every span is padding
        layers_of_spans = []
        for span, place in zip(self.spans, self._places_in_input(), strict=True):
            positions[place], layers = span.cache.advance(model, ids[place])
            layers_of_spans.append(layers)
        return positions, [SpanLayer(caches, places_in_layers) for caches in zip(*layers_of_spans, strict=True)]

    def end(self) -> None:
        for span in self.spans:
            span.cache.end()

    def _check_call(self, model: CachedModel, ids: Tensor) -> None:
        """Check every span before any has begun, so that a refused call changes no cache."""
        check_ids(ids, model.config.vocab_size)
        caches = {id(span.cache) for span in self.spans}
        require(0 < len(caches) == len(self.spans), "A batch needs one or more spans, each with a cache of its own.")
        for span, place in zip(self.spans, self._places_in_input(), strict=True):
            require(ids[place].shape == (1, span.length), f"The spans don't fit in ids of shape {tuple(ids.shape)}.")
            span.cache.check_call(model, 1, span.length)

    def _places_in_input(self) -> list[tuple[slice, slice]]:
        return self._places([span.length for span in self.spans])

    def _places(self, lengths: Sequence[int]) -> list[tuple[slice, slice]]:
        """The row and the columns of each span, counted from the end of its row."""
        taken: dict[int, int] = {}  # columns at the end of each row
        places = []
        for span, length in zip(reversed(self.spans), reversed(lengths), strict=True):
            after = taken.get(span.row, 0)
            taken[span.row] = after + length
            places.append((slice(span.row, span.row + 1), slice(-after - length, -after or None)))
        return places[::-1]


@dataclass(frozen=True)
class SpanLayer:
    """One layer's attention for a whole batch."""

    caches: Sequence[Any]  # each an AttentionCache or a Recurrence
    places: Sequence[tuple[slice, slice]]

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        outputs = []
        for cache, (rows, tokens) in zip(self.caches, self.places, strict=True):
            span_kv = KV._make(None if field is None else field[rows, :, tokens] for field in kv)
            outputs.append(cache.attend(query[rows, :, tokens], span_kv, rope.part(rows, tokens), scale, expand))

        out = outputs[0].new_zeros(*query.shape[:3], outputs[0].size(3))  # (B, H, T, Dv)
        for output, (rows, tokens) in zip(outputs, self.places, strict=True):
            out[rows, :, tokens] = output
        return out

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        outputs = [cache.recur(update, inputs[place]) for cache, place in zip(self.caches, self.places, strict=True)]
        out = outputs[0].new_zeros(*inputs.shape[:2], outputs[0].size(2))
        for output, place in zip(outputs, self.places, strict=True):
            out[place] = output
        return out

    @property
    def decoding(self) -> bool:
        return all(cache.decoding for cache in self.caches)


RowCache = TypeVar("RowCache", bound=SequenceCache)


class PaddedRows(Generic[RowCache]):
    """The batch behind `cache.expect_prompt(length, padding)`: each row is one span, which follows its padding."""

    def __init__(self, caches: Sequence[RowCache], padding: tuple[int, ...]) -> None:
        self.caches = caches
        self.padding = padding
        self.batch = Batch([])
        self.stacked: list[StackedLayer] = []

    def advance(self, model: CachedModel, ids: Tensor, start: int) -> tuple[Tensor, Sequence[AttentionCache]]:
        self.batch = self._batch(start, ids.size(1))
        positions, layers = self.batch.advance(model, ids)
        if ids.size(1) > 1 or not all(can_stack(layer) for cache in self.caches for layer in cache.layers):
            return positions, layers
        if not self.stacked:
            self.stacked = [StackedLayer(rows) for rows in zip(*(cache.layers for cache in self.caches), strict=True)]
        return positions, self.stacked

    def end(self) -> None:
        self.batch.end()

    def check_call(self, model: CachedModel, start: int, columns: int) -> None:
        for span in self._batch(start, columns).spans:
            span.cache.check_call(model, 1, span.length)

    def _batch(self, start: int, columns: int) -> Batch:
        spans = []
        for row, (cache, padding) in enumerate(zip(self.caches, self.padding, strict=True)):
            length = min(columns, start + columns - padding)
            if length > 0:
                spans.append(Span(cache, length, row))
        return Batch(spans)
