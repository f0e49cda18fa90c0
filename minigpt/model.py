"""The decoder: embed the tokens, run the blocks, and predict the next token. The config makes it a GPT or a Llama.

Shapes: B batch, T new tokens, S cached slots, H query heads, G KV heads, D head width, C model width.
Modules keep nothing between calls. What is remembered lives in a cache, which the caller owns.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.attention.deltanet import GatedDeltaNet
from minigpt.attention.gated import GatedAttention
from minigpt.attention.grouped import GroupedAttention
from minigpt.attention.landmarks import Landmarks
from minigpt.attention.mixed import needs_mixed_loop, run_mixed_blocks
from minigpt.attention.mla import LatentAttention
from minigpt.attention.rope import Rotary
from minigpt.attention.shared import ReaderAttention
from minigpt.cache.cache import Cache
from minigpt.cache.interface import AttentionCache, ModelCache, check_is_cache
from minigpt.cache.layer import LayerCache
from minigpt.cache.policy import Policy
from minigpt.cache.registry import load_cache, make_cache
from minigpt.cache.stores.store import Store
from minigpt.cache.uncached import NoCache
from minigpt.config import Backend, Config, LayerConfig
from minigpt.experts import Experts
from minigpt.kernels.backends import kernels, require_backend
from minigpt.layers import MLP, Linear, ScaledEmbedding, UsesKernels, make_norm
from minigpt.system.machine import require_memory

INIT_STD = 0.02


class Block(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.input_layernorm = make_norm(config)
        self.self_attn = make_attention(config, layer)
        self.post_attention_layernorm = make_norm(config)
        self.mlp = Experts(config, layer) if layer.n_experts else MLP(config, layer)
        self.dropout = config.dropout

    def forward(self, x: Tensor, rope: Rotary, cache: AttentionCache) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), rope, cache)
        x = x + F.dropout(attended, self.dropout, self.training)
        transformed = self.mlp(self.post_attention_layernorm(x))
        return x + F.dropout(transformed, self.dropout, self.training)


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, rope: Rotary, caches: Sequence[AttentionCache]) -> Tensor:
    for block, cache in zip(blocks, caches, strict=True):
        x = block(x, rope, cache)
    return x


class Model(UsesKernels):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.name: str | None = None  # what it was loaded as, for titles
        self.tokenizer: Any = None  # what it was loaded with, for stop strings
        has_real_weights = torch.get_default_device().type != "meta"
        if has_real_weights:
            require_memory(4 * count_parameters(config), "The model", "Choose a smaller shape.")

        def embedding(rows: int, is_scaled: bool = False) -> nn.Embedding:
            kind = ScaledEmbedding if is_scaled else nn.Embedding
            return kind.from_pretrained(torch.empty(rows, config.d_model), freeze=False)

        self.embed_tokens = embedding(config.vocab_size, config.scale_embeddings)
        self.embed_positions = embedding(config.max_seq_len) if config.position == "learned" else None
        self.embed_landmark = Landmarks(config) if config.landmark_block else None
        block = SandwichBlock if config.sandwich_norms else Block
        self.layers = nn.ModuleList(block(config, layer) for layer in config.layers)
        # Most models use the plain loop above. Landmarks, and layers that differ, each have a loop of their own.
        loop: Any = run_mixed_blocks if needs_mixed_loop(config) else run_blocks
        self.run_blocks = self.embed_landmark.run_blocks if self.embed_landmark else loop
        self.norm = make_norm(config)
        self.lm_head = None if config.tie_embeddings else Linear(config.d_model, config.vocab_size)
        if has_real_weights:
            self._initialise()

    def forward(
        self,
        ids: Tensor,
        cache: ModelCache | None = None,
        *,
        last_only: bool = False,
        only: Sequence[int] | None = None,
    ) -> Tensor:
        """(B, T) token ids -> (B, T, vocab_size) logits, or (B, 1, vocab_size) with `last_only`.

        With a cache, `ids` continue the tokens that it has seen. Without one, they are the whole sequence.
        With `only`, logits are computed for just those columns.
        """
        needs_gradients = torch.is_grad_enabled() and cache is None  # a cache is written in place
        cache = NoCache() if cache is None else check_is_cache(cache)
        with torch.set_grad_enabled(needs_gradients):
            positions, layer_caches = cache.begin(self, ids)  # (1, T), and one cache for each block
            x = self.embed(ids, positions)  # (B, T, C)
            rope = Rotary.of(self.config, positions, x.dtype, self.kernels)
            x = self.run_blocks(self.layers, x, rope, layer_caches)
            x = x if only is None else x[:, only]
            logits = self.head(x[:, -1:] if last_only else x)
            cache.end()
        return logits

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(ids).to(self.dtype)
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions.clamp(min=0))  # a padded batch has positions of -1
        return F.dropout(x, self.config.dropout, self.training)

    def head(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.lm_head is None:  # tied embeddings: the same matrix maps tokens in and out
            return self.kernels.linear(x, self.embed_tokens.weight, None)
        return self.lm_head(x)

    def new_cache(self, policy: str | Policy = "full", **options: Any) -> Cache:
        """An empty cache, such as `new_cache("snapkv", budget=256, kv_bits=8)`. docs/methods.md has the options."""
        return make_cache(self, policy, **options)

    def load_cache(self, path: str | Path) -> Cache:
        """Read a cache that `cache.save(path)` wrote. It must have been filled by this model, in this dtype."""
        return load_cache(self, Path(path).expanduser())

    def new_layer_cache(self, index: int, policy: Policy, store: Store) -> LayerCache:
        """Each attention builds its own part of a cache."""
        block = self.layers[index]
        assert isinstance(block, Block)
        return block.self_attn.new_cache(policy, store)

    def use_backend(self, backend: Backend) -> "Model":
        """Choose the kernels that this model calls: "reference", "sdpa" or "triton"."""
        require_backend(backend, self.device, self.dtype)
        for module in self.modules():
            if isinstance(module, UsesKernels):
                module.kernels = kernels(backend)
        return self

    @property
    def backend(self) -> Backend:
        return self.kernels.name

    @property
    def head_weight(self) -> Tensor:
        if self.lm_head is None:
            return self.embed_tokens.weight
        return self.lm_head.matrix(self.embed_tokens.weight.dtype)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations, and so of the cache. The matrices may be stored in fewer bits."""
        return self.norm.weight.dtype

    @property
    def n_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def _initialise(self) -> None:
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # 2 × n_layers branches add to the residual stream. This keeps its variance the same at any depth.
                branches = 2 * self.config.n_layers if writes_to_residual(name) else 1
                nn.init.normal_(weight, std=INIT_STD / branches**0.5)


class SandwichBlock(Block):
    """Gemma's block, which normalises what each branch gives back as well as what it is given."""

    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__(config, layer)
        self.attention_output_norm = make_norm(config)
        self.mlp_output_norm = make_norm(config)

    def forward(self, x: Tensor, rope: Rotary, cache: AttentionCache) -> Tensor:
        attended = self.attention_output_norm(self.self_attn(self.input_layernorm(x), rope, cache))
        x = x + F.dropout(attended, self.dropout, self.training)
        transformed = self.mlp_output_norm(self.mlp(self.post_attention_layernorm(x)))
        return x + F.dropout(transformed, self.dropout, self.training)


def make_attention(
    config: Config, layer: LayerConfig
) -> GroupedAttention | LatentAttention | ReaderAttention | GatedDeltaNet:
    if layer.kind == "deltanet":
        return GatedDeltaNet(config, layer)
    if layer.attention == "mla":
        return LatentAttention(config, layer)
    if layer.reads_from is not None:
        return ReaderAttention(config, layer)
    return GatedAttention(config, layer) if config.attention_gate else GroupedAttention(config, layer)


def writes_to_residual(name: str) -> bool:
    return name.endswith(("o_proj.weight", "down_proj.weight"))


def count_parameters(config: Config) -> float:
    """Count without allocating: tensors on the meta device have a shape but no memory."""
    try:
        with torch.device("meta"):
            return Model(config).n_parameters
    except (RuntimeError, TypeError):  # a tensor too large for PyTorch even to describe
        return 2.0**63
