"""Gated attention (Qiu et al., 2025), as in Qwen3.5: each token decides how much of each head's output passes on."""

from typing import NamedTuple

from torch import Tensor

from minigpt.attention.grouped import GroupedAttention
from minigpt.attention.rope import Rotary
from minigpt.cache.interface import AttentionCache, Expand, Rope
from minigpt.config import Config, LayerConfig
from minigpt.kernels.inputs import KV
from minigpt.layers import Linear


class GatedAttention(GroupedAttention):
    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__(config, layer)
        self.gate_proj = Linear(config.d_model, config.n_heads * config.value_dim, bias=config.attention_bias != "none")

    def forward(self, x: Tensor, rope: Rotary, cache: AttentionCache) -> Tensor:
        gate = self.gate_proj(x).sigmoid().unflatten(2, (self.n_heads, -1)).transpose(1, 2)  # (B, H, T, Dv)
        return super().forward(x, rope, _Gate(cache, gate))


class _Gate(NamedTuple):
    """The gate acts between the cache and the output projection, so it goes around the cache."""

    cache: AttentionCache
    gate: Tensor

    @property
    def decoding(self) -> bool:
        return self.cache.decoding

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        return self.gate * self.cache.attend(query, kv, rope, scale, expand)
