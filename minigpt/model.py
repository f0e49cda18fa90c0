"""The decoder: embed the tokens, run the blocks, and predict the next token. The config makes it a GPT or a Llama.

Shapes: B batch, T new tokens, S cached slots, H query heads, G KV heads, D head width, C model width.
Modules keep nothing between calls. What is remembered lives in a cache, which the caller owns.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.attention.grouped import GroupedAttention
from minigpt.attention.mla import LatentAttention
from minigpt.attention.rope import Rotary, rotations_by_layer
from minigpt.cache.interface import AttentionCache, ModelCache, check_call
from minigpt.cache.plain import PlainCache
from minigpt.config import Backend, Config, LayerConfig
from minigpt.errors import require, require_memory
from minigpt.kernels.backends import kernels, require_backend
from minigpt.layers import MLP, Linear, UsesKernels, make_embedding, make_norm

if TYPE_CHECKING:
    from minigpt.attention.landmarks import Landmarks
    from minigpt.cache.cache import Cache
    from minigpt.cache.policy import Policy

INIT_STD = 0.02
MOST_EXPERTS = 2**15


class Block(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.input_layernorm = make_norm(config)
        self.self_attn = make_attention(config, layer)
        self.post_attention_layernorm = make_norm(config)
        self.mlp = make_mlp(config, layer)
        self.dropout = config.dropout

    def forward(self, x: Tensor, rope: Rotary, cache: AttentionCache) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), rope, cache)
        x = x + F.dropout(attended, self.dropout, self.training)
        transformed = self.mlp(self.post_attention_layernorm(x))
        return x + F.dropout(transformed, self.dropout, self.training)


class Model(UsesKernels):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.name: str | None = None  # what it was loaded as, for titles
        self.tokenizer: Any = None  # what it was loaded with, for stop strings
        _check_memory(config)

        self.embed_tokens = make_embedding(config.vocab_size, config.d_model, config.scale_embeddings)
        is_learned = config.position == "learned"
        self.embed_positions = make_embedding(config.max_seq_len, config.d_model) if is_learned else None
        self.embed_landmark = make_landmarks(config) if config.landmark_block else None
        block = SandwichBlock if config.sandwich_norms else Block
        self.layers = nn.ModuleList(block(config, layer) for layer in config.layers)
        self.norm = make_norm(config)
        self.lm_head = None if config.tie_embeddings else Linear(config.d_model, config.vocab_size)
        if not self.norm.weight.is_meta:  # a model that is about to be loaded, or only counted, has no numbers yet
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

        With a cache, `ids` continue the tokens that it has seen, and no gradients are computed. Without one, as in
        training, they are the whole sequence.
        With `only`, logits are computed for just those columns.
        """
        check_call(ids, cache, self.config.vocab_size)
        needs_gradients = torch.is_grad_enabled() and cache is None
        if cache is None:
            cache = PlainCache(is_for_one_pass=True)  # it starts empty, so the tokens attend only to each other
        with torch.set_grad_enabled(needs_gradients):
            positions, layer_caches = cache.begin(self, ids)  # (1, T), and one cache for each block
            x = self.embed(ids, positions)  # (B, T, C)
            x = self.run_blocks(x, positions, layer_caches)
            if only is not None:
                x = x[:, only]
            logits = self.head(x[:, -1:] if last_only else x)
            cache.commit()
        return logits

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(ids).to(self.dtype)
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions.clamp(min=0))  # a padded batch has positions of -1
        return F.dropout(x, self.config.dropout, self.training)

    def run_blocks(self, x: Tensor, positions: Tensor, layer_caches: Sequence[AttentionCache]) -> Tensor:
        if self.embed_landmark:  # a rare kind of model adds tokens of its own here, and drops them after the loop
            x, positions, ordinary_tokens = self.embed_landmark.insert(x, positions)
        ropes = rotations_by_layer(self.config, positions, x.dtype, self.kernels)
        for block, rope, cache in zip(self.layers, ropes, layer_caches, strict=True):
            x = block(x, rope, cache)
        return x.gather(1, ordinary_tokens) if self.embed_landmark else x

    def head(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.lm_head is None:  # tied embeddings: the same matrix maps tokens in and out
            return self.kernels.linear(x, self.embed_tokens.weight, None)
        return self.lm_head(x)

    def new_cache(self, policy: "str | Policy" = "full", **options: Any) -> "Cache":
        """An empty cache, such as `new_cache("snapkv", budget=256, kv_bits=8)`. docs/methods.md has the options."""
        from minigpt.cache.registry import make_cache

        return make_cache(self, policy, **options)

    def load_cache(self, path: str | Path) -> "Cache":
        """Read a cache that `cache.save(path)` wrote. It must have been filled by this model, in this dtype."""
        from minigpt.cache.registry import load_cache

        return load_cache(self, Path(path).expanduser())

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


# The rarer kinds of layer are imported only by a model that has them.


def make_attention(config: Config, layer: LayerConfig) -> nn.Module:
    if layer.kind == "deltanet":
        from minigpt.attention.deltanet import GatedDeltaNet

        return GatedDeltaNet(config, layer)
    if config.has_own_attention:
        _ = config.own_attention_sizes  # measuring reports a mistake in the class, before a model is built on it
        return config.attention_class(config, layer)
    if layer.attention == "mla":
        return LatentAttention(config, layer)
    if layer.reads_from is not None:
        from minigpt.attention.shared import ReaderAttention

        return ReaderAttention(config, layer)
    return GroupedAttention(config, layer)


def make_mlp(config: Config, layer: LayerConfig) -> nn.Module:
    if layer.n_experts:
        from minigpt.experts import Experts

        return Experts(config, layer)
    return MLP(config, layer)


def make_landmarks(config: Config) -> "Landmarks":
    from minigpt.attention.landmarks import Landmarks

    return Landmarks(config)


def writes_to_residual(name: str) -> bool:
    return name.endswith(("o_proj.weight", "down_proj.weight"))


def _check_memory(config: Config) -> None:
    if torch.get_default_device().type != "meta":
        require_memory(4 * count_parameters(config), "The model", "Choose a smaller shape.")


def count_parameters(config: Config) -> float:
    """Count without allocating: tensors on the meta device have a shape but no memory."""
    experts = sum(layer.n_experts for layer in config.layers)  # even there, each is a few modules, which take time
    require(experts <= MOST_EXPERTS, f"The layers have {experts:,} experts in all; give at most {MOST_EXPERTS:,}.")
    try:
        with torch.device("meta"):
            return Model(config).n_parameters
    except (RuntimeError, TypeError):  # a tensor too large for PyTorch even to describe
        return 2.0**63
