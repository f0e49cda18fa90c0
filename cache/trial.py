"""Trying some tokens on a cache, and then keeping only the first few. Speculative decoding needs this.

Afterwards the cache is exactly as if the kept tokens had been decoded one at a time, and the others had never come.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.batch import Batch, Span, SpanLayer
from minigpt.cache.cache import Cache
from minigpt.cache.interface import AttentionCache, CachedModel, Expand, Rope, Update, check_ids
from minigpt.cache.step import Call
from minigpt.cache.tape import Tape
from minigpt.kernels.inputs import KV


class RewindingTrial:
    """A full cache gives a chunk the logits that its tokens would get one at a time, and can forget them again.

    It also serves any cache when there is only one token, since nothing can then be rejected.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.start = cache.seen

    def run(self, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        """(1, T) ids -> (T, vocab_size) logits."""
        return forward(ids, self.cache)[0]

    def commit(self, count: int) -> Iterator[None]:
        """Keep the first `count` tokens. Each time that this yields, the cache holds one more of them.

        One rewind would do, if the caller took all the tokens at once. But it may stop after any of them.
        """
        cache = self.cache
        if cache.seen == self.start + 1:
            yield
            return
        later = slice(self.start + 1, self.start + count)
        set_aside = [layer.store.read(later).map(Tensor.clone) for layer in cache.layers] if count > 1 else []
        cache.rewind(cache.seen - self.start - 1)
        for index in range(count):
            if index > 0:
                position = torch.tensor([[cache.seen]], device=set_aside[0].key.device)
                for layer, kv in zip(cache.layers, set_aside, strict=True):
                    layer.store.append(kv.slots(index - 1, index), position)
                cache.seen += 1
            for layer in cache.layers:
                layer.last_read = cache.seen
            yield


class ReplayingTrial:
    """Any other cache may evict, round or keep a state. So a fork takes the tokens one by one, in a single pass.

    The real cache then gets the kept tokens' queries, keys and values from a tape of that pass.
    """

    def __init__(self, model: CachedModel, cache: Cache) -> None:
        self.model = model
        self.cache = cache

    def run(self, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        self.tape = Tape(OneByOne(self.cache.fork(), ids.size(1)))
        return forward(ids, self.tape)[0]

    def commit(self, count: int) -> Iterator[None]:
        first_slot = 0
        for index in range(count):
            slots = self.model.config.slots_between(self.cache.seen, self.cache.seen + 1)  # 2 before a landmark
            self.tape.part(slice(index, index + 1), slice(first_slot, first_slot + slots)).play(self.model, self.cache)
            first_slot += slots
            yield


def trial_of(model: CachedModel, cache: Cache, tokens: int) -> RewindingTrial | ReplayingTrial:
    return RewindingTrial(cache) if cache.is_plain or tokens == 1 else ReplayingTrial(model, cache)


class OneByOne(Batch):
    """One forward pass in which each token is a span, and all the spans are on the same cache."""

    def __init__(self, cache: Cache, tokens: int) -> None:
        super().__init__([Span(cache, 1)] * tokens)
        self.cache = cache

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        check_ids(ids, model.config.vocab_size)
        start = self.cache.seen
        calls = []
        for column in ids.split(1, dim=1):
            self.cache.begin(model, column)
            calls.append(self.cache.call)
            self.cache.is_mid_call = False
        places = self._places([model.config.slots_between(call.start, call.stop) for call in calls])
        layers = [SpanLayer([_InCall(layer, call) for call in calls], places) for layer in self.cache.layers]
        return torch.arange(start, self.cache.seen, device=ids.device)[None], layers


@dataclass
class _InCall:
    layer: Any  # a LayerCache, or the RecurrentCache of a DeltaNet layer
    call: Call
    decoding = True

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        self.layer.call = self.call
        return self.layer.attend(query, kv, rope, scale, expand)

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        return self.layer.recur(update, inputs)
