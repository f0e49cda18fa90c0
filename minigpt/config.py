"""What a model is, as plain data. Nothing here imports torch."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, get_args

from minigpt.errors import require, require_choice, require_integer, require_number
from minigpt.layer_config import Activation as Activation
from minigpt.layer_config import Attention as Attention
from minigpt.layer_config import DeltaNetShape, LayerKind, RopeConfig, Routing, owners_of, read_pattern
from minigpt.layer_config import LayerConfig as LayerConfig
from minigpt.layer_config import RopeScaling as RopeScaling
from minigpt.shape import AttentionBias, Norm, Style
from minigpt.shape import MLADecode as MLADecode
from minigpt.shape import Position as Position
from minigpt.shape import Shape as Shape

Backend = Literal["reference", "sdpa", "triton"]

AUTO: Any = None  # the default of a field that is computed from the others
MAX_LAYERS = 1024
MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class Config(Shape):
    """A shape and a vocabulary. Making one checks it, and computes the default of every field that was not given."""

    vocab_size: int
    tokenizer_size: int | None = None  # if the tokenizer has fewer ids than the model, the rest are never sampled
    eos_token_ids: tuple[int, ...] = ()
    rope_scaling: RopeScaling | None = None

    # Details of some pretrained families.
    local_rope_base: float | None = None  # if local layers have a base of their own, which is never scaled
    attention_scale: float | None = None  # multiplies q·k, in place of 1 / √head_dim
    query_bias: bool = False  # in MLA, whose queries otherwise have none
    sandwich_norms: bool = False  # see SandwichBlock in model.py
    scale_embeddings: bool = False  # multiply them by √d_model
    deltanet: DeltaNetShape | None = None  # by default, DeltaNet layers have the same heads as the attention layers
    routing: Routing | None = None
    original_values_per_layer: int | None = None  # before `minigpt convert` made the model's cache smaller

    position: Position = AUTO
    n_kv_heads: int = AUTO
    head_dim: int = AUTO
    value_dim: int = AUTO
    rope_dim: int = AUTO
    norm: Norm = AUTO
    activation: Activation = AUTO
    bias: bool = AUTO
    attention_bias: AttentionBias = AUTO
    d_ff: int = AUTO

    def __post_init__(self) -> None:
        for name, kind in _NESTED.items():
            if isinstance(getattr(self, name), dict):  # as a file holds it
                object.__setattr__(self, name, kind(**getattr(self, name)))
        if self.has_own_attention:
            from minigpt.own_attention import resolved

            object.__setattr__(self, "attention", resolved(self.attention))
        self._check_fields()
        self._fill_heads()
        self._fill_position()
        is_gpt = self.style == "gpt"
        self._fill(norm="layernorm" if is_gpt else "rmsnorm", activation="gelu" if is_gpt else "swiglu")
        self._fill(bias=is_gpt)
        self._fill(attention_bias="all" if self.bias else "none")
        # SwiGLU has three matrices where GELU has two, so 8/3 gives both the same parameters.
        self._fill(d_ff=round(self.d_model / 3) * 8 if self.activation in ("swiglu", "geglu") else 4 * self.d_model)
        object.__setattr__(self, "eos_token_ids", tuple(self.eos_token_ids))
        self._fill_layers()
        self._fill_experts()
        _ = self.ropes  # cached now, with `layers`: Python 3.11 caches under a lock, which torch.compile can't trace

    def layer(self, index: int) -> LayerConfig:
        kinds = self._kinds()
        owners = owners_of(kinds, self.share_kv)
        last_readers = {owner: reader for reader, owner in owners.items()}
        routing = self.routing or Routing()
        n_experts = 0 if index in routing.dense_layers else self.n_experts
        return LayerConfig(
            index=index,
            kind=kinds[index],
            attention=self.attention,
            window=self.sliding_window if kinds[index] == "local" else None,
            rope=self._rope_of(kinds[index]),
            reads_from=owners.get(index),
            last_reader=last_readers.get(owners.get(index, index)),
            activation=self.activation,
            d_ff=(routing.expert_d_ff or self.d_ff) if n_experts else self.d_ff,
            n_experts=n_experts,
        )

    @cached_property
    def layers(self) -> tuple[LayerConfig, ...]:
        return tuple(map(self.layer, range(self.n_layers)))

    @cached_property
    def compressible_layers(self) -> tuple[int, ...]:
        """The layers that a cache's policy and codec apply to: those that grow, or all of a model such as Mistral."""
        return tuple(
            layer.index for layer in self.layers if layer.stores_tokens and layer.window == self.window_under_policy
        )

    @property
    def window_under_policy(self) -> int | None:
        """The window of the layers that a policy acts on. It is None unless every layer is local, as in Mistral."""
        return None if self.layer_pattern else self.sliding_window

    @cached_property
    def all_layers_grow(self) -> bool:
        return all(layer.grows for layer in self.layers)

    @property
    def rope(self) -> RopeConfig:
        """The RoPE settings of a global layer."""
        return RopeConfig(self.rope_dim, self.rope_base, self.rope_scaling)

    @cached_property
    def ropes(self) -> frozenset[RopeConfig]:
        """The RoPE settings that occur among the layers. Most models have one."""
        return frozenset(layer.rope for layer in self.layers)

    @property
    def kv_sets(self) -> int:
        """How many of a layer's heads can keep different tokens: each KV head, unless they all share a field."""
        if self.has_own_attention:
            return self.own_attention_sizes[1]
        return 1 if self.attention == "mla" or self.shared_key_dim else self.n_kv_heads

    @property
    def deltanet_shape(self) -> DeltaNetShape:
        return self.deltanet or DeltaNetShape(
            key_heads=self.n_kv_heads, value_heads=self.n_heads, key_dim=self.head_dim, value_dim=self.value_dim
        )

    @property
    def softmax_scale(self) -> float:
        scale = self.attention_scale or self.head_dim**-0.5
        return scale * (self.rope_scaling.logit_gain if self.rope_scaling else 1)

    @property
    def shared_key_dim(self) -> int:
        """Width of the rotary key that all heads share, or 0 without one."""
        return self.rope_dim if self.position == "decoupled" else 0

    @property
    def key_dim(self) -> int:
        """Width of the part of a key that is not shared between heads."""
        return self.head_dim - self.shared_key_dim

    @property
    def values_per_layer(self) -> int:
        """How many numbers a token stores in one layer, if that layer stores tokens."""
        if self.has_own_attention:
            return self.own_attention_sizes[0]
        own = self.kv_latent_dim or self.n_kv_heads * (self.key_dim + self.value_dim)
        return own + self.shared_key_dim

    @property
    def attention_class(self) -> Any:
        """The user's own, or None."""
        return getattr(self.attention, "cls", None)

    @cached_property
    def own_attention_sizes(self) -> tuple[int, int]:
        """`values_per_layer` and `kv_sets`, measured by running the user's class on a few tokens."""
        return self.attention_class.measure(self)

    @property
    def values_per_token(self) -> int:
        """How many numbers a cache stores per token, by the formula. A cache measures the same from its tensors."""
        return self.values_per_layer * sum(layer.stores_tokens for layer in self.layers)

    @property
    def mha_values_per_token(self) -> int:
        head_dim = self.key_dim if self.original_values_per_layer else self.head_dim  # converting widened each head
        return self.n_layers * self.n_heads * (head_dim + self.value_dim)

    def slots_between(self, start: int, stop: int) -> int:
        """The cache slots that the tokens from `start` up to `stop` take, with any landmarks among them."""
        block = self.landmark_block
        return stop - start + (stop // block - start // block if block else 0)

    def _kinds(self) -> list[LayerKind]:
        pattern: Any = self.layer_pattern or ["local" if self.sliding_window else "global"]
        return [pattern[index % len(pattern)] for index in range(self.n_layers)]

    def _rope_of(self, kind: LayerKind) -> RopeConfig:
        if kind == "nope":
            return RopeConfig(0, self.rope_base, None)
        if kind == "local" and self.local_rope_base:
            return RopeConfig(self.rope_dim, self.local_rope_base, None)
        return self.rope

    def _fill(self, **defaults: object) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def _check_fields(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None:
                require(field.default is None, f"{field.name} is missing; give it a value.")
            elif field.name == "attention":
                require_attention(value)
            elif field.name in _CHOICES:
                require_choice(field.name, value, get_args(_CHOICES[field.name]))
            elif field.type in (int, int | None):
                require_integer(field.name, value, low=0 if field.name in _MAY_BE_ZERO else 1)
            elif field.type is bool:
                require_choice(field.name, value, (True, False))
        require_integer("n_layers", self.n_layers, high=MAX_LAYERS)
        require_integer("d_model", self.d_model, low=2)
        require_integer("tokenizer_size", self.tokenizer_size, high=self.vocab_size)
        require_number("rope_base", self.rope_base, low=1, ends="()")
        for name, low in (("local_rope_base", 1), ("attention_scale", 0)):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), low=low, ends="()")
        require_number("norm_eps", self.norm_eps, ends="()")
        for token in self.eos_token_ids:
            require_integer("eos_token_ids", token, low=0)
        require_number("dropout", self.dropout, high=1)

    def _fill_heads(self) -> None:
        require(
            self.head_dim or self.d_model % self.n_heads == 0,
            f"d_model {self.d_model} is not a multiple of n_heads {self.n_heads}; change one, or set head_dim.",
        )
        self._fill(head_dim=self.d_model // self.n_heads)
        self._fill(value_dim=self.head_dim)

        # By default GQA has a quarter as many KV heads as query heads, rounded up to a divisor.
        quarter = max(2, self.n_heads // 4)
        small_divisors = (count for count in range(1, math.isqrt(self.n_heads) + 1) if self.n_heads % count == 0)
        divisors = [each for small in small_divisors for each in (small, self.n_heads // small)]
        divisor = min((each for each in divisors if each >= quarter), default=self.n_heads)
        kv_heads = {"gqa": self.n_kv_heads or divisor, "mqa": 1}.get(self.attention, self.n_heads)
        if self.has_own_attention:
            kv_heads = self.n_kv_heads or self.n_heads
        self._fill(n_kv_heads=kv_heads)
        require(
            self.n_kv_heads == kv_heads,
            f"n_kv_heads is {self.n_kv_heads}, but {self.attention} has {kv_heads}; leave it out, or use gqa.",
        )
        require(
            self.n_heads % kv_heads == 0,
            f"n_kv_heads {kv_heads} does not divide n_heads {self.n_heads}; choose a divisor.",
        )

        if self.attention == "mla":
            self._fill(kv_latent_dim=min(quarter, self.n_heads) * self.head_dim)
            return
        for name in ("kv_latent_dim", "q_latent_dim", "latent_norm", "mla_decode"):
            require(
                getattr(self, name) == getattr(Shape, name),
                f"{name} is an option of MLA, and attention is {self.attention}; leave it out, or use mla.",
            )

    def _fill_position(self) -> None:
        self._fill(position="decoupled" if self.attention == "mla" else "rope")
        require(
            (self.attention, self.position) != ("mla", "rope"),
            "MLA can't use plain RoPE: a rotation between the query and the key's up-projection differs for "
            "every cached token, so that projection can't be absorbed into the query, and each step would "
            "rebuild all keys from the latents. Use position 'decoupled' or 'learned'.",
        )
        require(
            not self.qk_norm or (self.attention != "mla" and self.position != "decoupled"),
            "qk_norm needs each head's whole key, which MLA and decoupled RoPE don't store; leave it out.",
        )
        require(
            not self.landmark_block or (self.position != "learned" and self.sliding_window is None),
            "Landmarks renumber old blocks, which needs rotary positions and no sliding window; change those.",
        )
        require_integer("landmark_block", self.landmark_block, 0, self.max_seq_len)
        narrow = max(2, self.head_dim // 4 * 2)
        width = {"learned": 0, "rope": self.head_dim, "decoupled": narrow}[self.position]
        self._fill(rope_dim=width)
        if self.position == "decoupled":
            require(
                0 < self.rope_dim < self.head_dim,
                f"rope_dim {self.rope_dim} must be a part of head_dim {self.head_dim}; change one of them.",
            )
        elif self.position == "rope":
            require_integer("rope_dim", self.rope_dim, high=self.head_dim)
        else:
            require(self.rope_dim == 0, "rope_dim is an option of RoPE, and positions are learned; leave it out.")
        require(
            self.rope_dim % 2 == 0,
            f"RoPE rotates pairs of channels, and its width is {self.rope_dim}; make head_dim and rope_dim even.",
        )

    def _fill_layers(self) -> None:
        pattern = read_pattern(self.layer_pattern, self.n_layers)
        object.__setattr__(self, "layer_pattern", pattern)
        if "local" in pattern:
            self._fill(sliding_window=max(2, self.max_seq_len // 4))
        require(
            not self.landmark_block or (set(pattern) <= {"global"} and not self.share_kv),
            "Landmarks need global layers with keys of their own; leave out layer_pattern and share_kv.",
        )
        require_integer("share_kv", self.share_kv, low=0, high=self.n_layers - 1)
        require(
            not self.share_kv or owners_of(self._kinds(), self.share_kv),
            f"Of the last {self.share_kv} layers, all are DeltaNet layers, which read no keys; raise share_kv.",
        )
        require(not (self.share_kv and self.has_own_attention), "share_kv needs one of our attentions; leave it out.")
        require(
            not self.attention_gate or (self.attention != "mla" and not self.share_kv),
            "attention_gate is not implemented for MLA or with share_kv; leave one out.",
        )

    def _fill_experts(self) -> None:
        if not self.n_experts:
            is_unset = self.experts_per_token is None and self.routing is None
            require(is_unset, "experts_per_token is an option of a mixture of experts; give n_experts too.")
            return
        require_integer("n_experts", self.n_experts, high=MAX_EXPERTS)
        self._fill(experts_per_token=min(2, self.n_experts))
        # A single weight would always be renormalised to 1, and then the router would get no gradient.
        self._fill(routing=Routing(renormalise=self.experts_per_token != 1))
        assert self.routing is not None
        groups = self.routing.groups
        require(self.n_experts % groups == 0, f"{self.n_experts} experts can't form {groups} equal groups; change one.")
        within_reach = self.n_experts // groups * self.routing.groups_per_token
        require_integer("experts_per_token", self.experts_per_token, high=within_reach)


def require_attention(attention: object) -> None:
    """It must be one of ours, or the address of the user's own class."""
    ours = get_args(Attention)
    way_out = f"choose one of {', '.join(ours)}, or name your own as file.py:Class"
    require(attention in ours or ":" in str(attention), f"attention is {attention!r}; {way_out}.")


_NESTED = {"rope_scaling": RopeScaling, "deltanet": DeltaNetShape, "routing": Routing}
_MAY_BE_ZERO = ("rope_dim", "landmark_block", "share_kv", "n_experts")
_CHOICES = {
    "position": Position,
    "style": Style,
    "norm": Norm,
    "activation": Activation,
    "attention_bias": AttentionBias,
    "mla_decode": MLADecode,
}
