"""A twin of `LayerCache.attend` on the CPU kernels: append, attend and evict, right in the store's buffers.

It serves a policy that describes its decoding step as a `StaticRule`, and asks that rule what to keep.
"""

from functools import lru_cache

import numpy as np
import torch

from minigpt.attention.rope import Rotary
from minigpt.cache.interface import AttentionCache
from minigpt.cache.layer import LayerCache
from minigpt.cache.policy import Policy, StaticRule
from minigpt.cache.stores.contiguous import GrowingStore
from minigpt.config import Config
from minigpt.kernels.cpu.backend import NO_ROPE_KEYS, attend_arrays
from minigpt.kernels.cpu.product import Array
from minigpt.kernels.cpu.steps import append, move_slot, rotate


class FusedCaches:
    """What the layers share during one forward pass."""

    def __init__(self, rope: Rotary, splits: int) -> None:
        self.config = rope.config
        self.cos, self.sin = _angles(rope)
        self.splits = splits
        self.rules: dict[int, StaticRule | None] = {}  # by the policy's id
        self.evicted: dict[int, int] = {}  # layers with the same policy evict the same slot

    def attend(self, heads: Array, layer: AttentionCache, scale: float) -> Array | None:
        """(T, H + 2G, D) unrotated queries, keys and values -> (T, H × D); or None, if this cache has no twin."""
        if not isinstance(layer, LayerCache) or not isinstance(layer.store, GrowingStore):
            return None
        tokens, _, width = heads.shape
        rule = self._rule(layer, tokens)
        if rule is None:
            return None

        store = layer.store
        keys, values, positions = store.arrays(room_for=tokens)  # (G, capacity, D) twice, and (G, capacity)
        append(heads, self.cos, self.sin, keys, values, positions, store.length, layer.call.start)
        store.length += tokens

        query = sink_query = self._query(heads, self.cos, self.sin, scale, len(keys))
        sinks = 0
        if rule.sink_query_stops_at is not None and layer.call.start > rule.sink_query_stops_at:
            sinks = rule.sinks
            sink_query = self._query(heads, *_angles_at(self.config, rule.sink_query_stops_at), scale, len(keys))
        slots = range(max(0, store.length - layer.window) if layer.window else 0, store.length)
        tables = (keys.reshape(-1, width), values.reshape(-1, width), NO_ROPE_KEYS)
        out = attend_arrays(query, sink_query, tables, keys.shape[1], slots, sinks, tokens, self.splits)
        layer.last_read = len(slots)

        if rule.budget is not None and store.length > rule.budget:
            layer.note_eviction()
            move_slot(keys, values, positions, store.length - 1, self._slot_to_evict(layer, rule))
            store.length -= 1
        return out

    def _rule(self, layer: LayerCache, tokens: int) -> StaticRule | None:
        """A rule describes one new token of one sequence. An exact policy does the same for several."""
        policy: Policy = layer.policy
        if id(policy) not in self.rules:
            is_covered = layer.call.decoding and len(layer.call.ids) == 1 and (tokens == 1 or policy.is_exact)
            self.rules[id(policy)] = policy.compilable_rule() if is_covered else None
        needs_a_mask = layer.window and (layer.last_eviction or tokens > 1)
        return None if needs_a_mask else self.rules[id(policy)]

    def _query(self, heads: Array, cos: Array, sin: Array, scale: float, kv_heads: int) -> Array:
        tokens, _, width = heads.shape
        query = np.empty((self.config.n_heads, tokens, width), np.float32)
        rotate(heads, cos, sin, scale, query, 0)
        return query.reshape(kv_heads, -1, width)

    def _slot_to_evict(self, layer: LayerCache, rule: StaticRule) -> int:
        if id(layer.policy) not in self.evicted:
            assert rule.survivors is not None
            length = layer.store.length
            kept = rule.survivors(layer.store.positions[:, :1, :length])
            (self.evicted[id(layer.policy)],) = np.flatnonzero(np.bincount(kept.flatten(), minlength=length) == 0)
        return self.evicted[id(layer.policy)]


def _angles(rope: Rotary) -> tuple[Array, Array]:
    """The (T, D) cosines and sines of the first row."""
    return rope.cos.numpy()[0, 0], rope.sin.numpy()[0, 0]


@lru_cache(maxsize=8)
def _angles_at(config: Config, position: int) -> tuple[Array, Array]:
    return _angles(Rotary.of(config, torch.tensor([[position]]), torch.float32))
