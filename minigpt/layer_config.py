"""What may differ from layer to layer, as plain data. `Config.layer(i)` fills these in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

from minigpt.errors import require, require_choice, require_integer, require_number

Attention = Literal["mha", "gqa", "mqa", "mla"]
Activation = Literal["swiglu", "geglu", "gelu", "gelu_tanh"]
LayerKind = Literal["global", "local", "nope", "deltanet"]


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Stretches RoPE over `factor` times the original context. attention/rope_scaling.py explains how."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 1
    slow_turns: float = 1.0  # a pair with fewer full turns in the original context is slowed by `factor`
    fast_turns: float = 32.0  # a pair with more turns than this is left alone
    gain: float = 1.0  # multiplies cos and sin
    logit_gain: float = 1.0  # multiplies the softmax scale

    def __post_init__(self) -> None:
        require_choice("The RoPE type", self.kind, ("linear", "llama3", "yarn"))
        for name in ("factor", "original_context", "slow_turns", "gain", "logit_gain"):
            require_number(f"RoPE's {name}", getattr(self, name), ends="()")
        require_number("RoPE's fast_turns", self.fast_turns, low=self.slow_turns, ends="()")


@dataclass(frozen=True)
class RopeConfig:
    """How one layer rotates its queries and keys. A whole `Config` has the same three fields."""

    rope_dim: int  # how many of a head's channels are rotated, counted from its end; 0 for none
    rope_base: float
    rope_scaling: RopeScaling | None


@dataclass(frozen=True)
class LayerConfig:
    """Blocks and caches read these settings only from here."""

    index: int
    kind: LayerKind
    attention: str
    window: int | None  # how many of the latest tokens a query sees; None for all
    rope: RopeConfig
    reads_from: int | None  # the earlier layer whose keys and values it reads, if it has none of its own
    last_reader: int | None  # the last layer that reads the same keys and values, if they are shared
    activation: Activation
    d_ff: int  # with experts, the width of each
    n_experts: int

    @property
    def owner(self) -> int:
        """The layer that stores the keys and values which this one reads. Usually that is this layer itself."""
        return self.index if self.reads_from is None else self.reads_from

    @property
    def stores_tokens(self) -> bool:
        return self.kind != "deltanet" and self.reads_from is None

    @property
    def grows(self) -> bool:
        """True if its cache grows for as long as the text does."""
        return self.stores_tokens and self.window is None


def read_pattern(given: str | Sequence[str], n_layers: int) -> tuple[str, ...]:
    """The kinds may come one by one, or in strings such as "local,local,global"."""
    parts = [given] if isinstance(given, str) else given
    is_list = isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts)
    require(is_list, f"layer_pattern is {given!r}; give a list of kinds, such as ('local', 'global').")
    pattern = tuple(" ".join(parts).replace(",", " ").split())
    for kind in pattern:
        require_choice("A kind in layer_pattern", kind, get_args(LayerKind))
    require(
        len(pattern) <= n_layers,
        f"layer_pattern names {len(pattern)} layers, and n_layers is {n_layers}; shorten it, or add layers.",
    )
    return pattern


def owners_of(kinds: Sequence[LayerKind], share_kv: int) -> dict[int, int]:
    """For each attention layer among the last `share_kv`, the layer that it reads: the last earlier one of its kind."""
    first_reader = len(kinds) - share_kv
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:first_reader])}
    readers = [index for index in range(first_reader, len(kinds)) if kinds[index] != "deltanet"]
    for index in readers:
        require(
            kinds[index] in last_of_kind,
            f"With share_kv {share_kv}, layer {index} has no earlier {kinds[index]} layer to read; lower share_kv, or "
            "add layers.",
        )
    return {index: last_of_kind[kinds[index]] for index in readers}


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    """The sizes of a Gated DeltaNet layer, which attention/deltanet.py explains."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4

    @property
    def channels(self) -> int:
        """The width of one token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def __post_init__(self) -> None:
        for field in fields(self):
            require_integer(f"DeltaNet's {field.name}", getattr(self, field.name) or 0)
        require(
            self.value_heads % self.key_heads == 0,
            f"DeltaNet's {self.key_heads} key heads don't divide its {self.value_heads} value heads; choose a divisor.",
        )


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The details in which mixtures of experts differ. The defaults are Mixtral's; minigpt/experts.py explains them."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True  # make the chosen experts' weights add up to 1
    scale: float = 1.0  # and then multiply them by this
    groups: int = 1  # the experts form this many equal groups,
    groups_per_token: int = 1  # and a token's experts come from only this many of them
    expert_d_ff: int | None = None  # by default, an expert is as wide as an ordinary MLP
    shared_d_ff: int = 0  # the width of an MLP that every token passes through as well
    dense_layers: tuple[int, ...] = ()  # these have an ordinary MLP, and no experts

    def __post_init__(self) -> None:
        require_choice("The router's scores", self.scores, ("softmax", "sigmoid"))
        require_number("The router's scale", self.scale, ends="()")
        require_integer("The number of groups of experts", self.groups or 0)
        require_integer("The number of groups per token", self.groups_per_token or 0, high=self.groups)
        require_integer("The experts' width", self.expert_d_ff)
        require_integer("The shared expert's width", self.shared_d_ff, low=0)
        object.__setattr__(self, "dense_layers", tuple(self.dense_layers))
