"""Sharing keys and values across layers (CLA, Brandon et al., 2024; YOCO, Sun et al., 2024; Gemma 3n).

GQA shares keys and values among the heads of one layer. Here whole layers share them: a *reader* computes only
queries, and attends over the keys and values of an earlier layer, their *owner*. So a reader stores nothing,
and gives its cache None in place of new keys and values.

Under MLA, a reader has its own up-projection for the owner's latents. A DeltaNet layer is never a reader.
"""

from torch import Tensor, nn

from minigpt.attention.rope import Rotary
from minigpt.cache.interface import AttentionCache
from minigpt.config import Config, LayerConfig
from minigpt.layers import Linear, RMSNorm


class ReaderAttention(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.config = config
        self.scale = config.softmax_scale
        self.q_proj = Linear(config.d_model, config.n_heads * config.head_dim, bias=config.attention_bias != "none")
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.o_proj = Linear(config.n_heads * config.value_dim, config.d_model, bias=config.attention_bias == "all")

    def forward(self, x: Tensor, rope: Rotary, cache: AttentionCache) -> Tensor:
        query = self.q_proj(x).unflatten(2, (self.config.n_heads, -1)).transpose(1, 2)  # (B, H, T, D)
        out = cache.attend(self.q_norm(query), None, rope, self.scale)  # (B, H, T, Dv)
        return self.o_proj(out.transpose(1, 2).flatten(2))
