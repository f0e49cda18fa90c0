"""The loop over the blocks, for a model whose layers differ in their RoPE or share their keys and values."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from minigpt.attention.rope import Rotary
from minigpt.cache.interface import AttentionCache, Expand, Rope
from minigpt.config import Config, LayerConfig
from minigpt.kernels.inputs import KV
from minigpt.layer_config import RopeConfig


def needs_mixed_loop(config: Config) -> bool:
    return any(layer.reads_from is not None or layer.rope != config.rope for layer in config.layers)


def run_mixed_blocks(blocks: Iterable[Any], x: Tensor, rope: Rotary, caches: Sequence[AttentionCache]) -> Tensor:
    """Stands in for `run_blocks` of minigpt/model.py."""
    given = rope.config  # the model has computed the global layers' rotations already
    ropes = {RopeConfig(given.rope_dim, given.rope_base, given.rope_scaling): rope}
    new_kv: dict[int, KV] = {}  # of each owner
    for block, cache in zip(blocks, caches, strict=True):
        layer = block.self_attn.layer
        if layer.rope not in ropes:
            ropes[layer.rope] = rope.under(layer.rope)
        x = block(x, ropes[layer.rope], cache if layer.last_reader is None else Sharing(cache, layer, new_kv))
    return x


class Sharing:
    """Goes around a layer's cache. It notes an owner's new keys and values, and gives a reader its owner's."""

    def __init__(self, cache: AttentionCache, layer: LayerConfig, new_kv: dict[int, KV]) -> None:
        self.cache = cache
        self.layer = layer
        self.new_kv = new_kv
        self.decoding = cache.decoding

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        if self.layer.reads_from is None:
            self.new_kv[self.layer.index] = kv
        else:
            kv = self.new_kv[self.layer.reads_from]
        return self.cache.attend(query, kv, rope, scale, expand)
