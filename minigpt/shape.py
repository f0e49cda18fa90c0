"""The settings of an architecture that a user chooses. config.py checks them, and fills in their defaults."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from minigpt.layer_config import Activation

Position = Literal["learned", "rope", "decoupled"]
Style = Literal["llama", "gpt"]
Norm = Literal["rmsnorm", "layernorm"]
AttentionBias = Literal["none", "qkv", "all"]
MLADecode = Literal["absorbed", "expanded"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The architecture. Each field is also a flag of train.py."""

    d_model: int = 128
    """The model's width: how many numbers describe a token between blocks."""
    n_heads: int = 4
    """The number of query heads."""
    n_layers: int = 4
    """The number of blocks."""
    max_seq_len: int = 256
    """The context length, in tokens."""
    attention: str = "mha"
    """Multi-head (mha), grouped-query (gqa), multi-query (mqa) or multi-head latent attention (mla), or an attention
    of your own as file.py:Class."""
    position: Position | None = None
    """How a token's position is encoded. Default: rope, or decoupled for MLA."""
    n_kv_heads: int | None = None
    """The number of key-value heads in GQA. Default: a quarter of n_heads, rounded up to a divisor, and at least 2."""
    head_dim: int | None = None
    """The width of each head's query, including its rotary part. Default: d_model / n_heads."""
    value_dim: int | None = None
    """The width of each head's value. Default: head_dim."""
    rope_dim: int | None = None
    """How many of a head's channels RoPE rotates. Under decoupled RoPE, that is the width of the key that all heads
    share. Default: all of them, or half under decoupled RoPE."""
    rope_base: float = 10_000.0
    """The base of RoPE's frequencies."""
    kv_latent_dim: int | None = None
    """The width of MLA's latent. Default: half of what GQA stores per token."""
    q_latent_dim: int | None = None
    """Compress MLA's queries through a latent of this width. Default: no compression."""
    latent_norm: bool = True
    """Normalise MLA's latents."""
    mla_decode: MLADecode = "absorbed"
    """Decode on MLA's latent directly (absorbed), or rebuild keys and values from it at every step (expanded)."""
    style: Style = "llama"
    """Sets the next three: RMSNorm, SwiGLU and no biases for llama; LayerNorm, GELU and biases for gpt."""
    norm: Norm | None = None
    """The normalisation layer. Default: set by style."""
    activation: Activation | None = None
    """The MLP's activation. Default: set by style."""
    bias: bool | None = None
    """Use biases in the MLP and LayerNorm. Default: set by style."""
    attention_bias: AttentionBias | None = None
    """Which of attention's projections have biases. Default: all if bias is on, and otherwise none."""
    d_ff: int | None = None
    """The MLP's inner width. Default: 4 × d_model, or 8/3 × d_model for SwiGLU."""
    norm_eps: float = 1e-5
    """The small number that keeps a norm from dividing by zero."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head too."""
    dropout: float = 0.0
    """Dropout on the embedding, and on the outputs of attention and the MLP."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's query and key."""
    attention_gate: bool = False
    """Gated attention: multiply attention's output by a sigmoid that each token computes for itself."""
    sliding_window: int | None = None
    """How many of the latest tokens a local layer's query sees, including its own. Without --layer-pattern, this
    makes every layer local. Default: a quarter of the context, if the pattern has local layers."""
    landmark_block: int = 0
    """Insert a landmark token after every so many tokens, which the landmark cache needs. 0 inserts none."""
    layer_pattern: tuple[str, ...] = ()
    """The kinds of layer, as a list that repeats: global (sees every token), local (sees a sliding window), nope
    (global, without RoPE) and deltanet (has a fixed state and no cache). Default: all global."""
    share_kv: int = 0
    """How many of the last layers store nothing, and read the keys and values of an earlier layer of their kind."""
    n_experts: int = 0
    """Replace each MLP by a mixture of this many experts. 0 keeps the ordinary MLP."""
    experts_per_token: int | None = None
    """How many of the experts each token passes through. Default: 2."""

    def as_json(self) -> dict[str, Any]:
        """The fields, for a file. An optional one is left out at its default, so any release reads a plain model."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name not in _OPTIONAL or value != getattr(type(self), name)
        }

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `as_json`. If a file names an attention of someone's own, that is not imported."""
        if ":" in str(settings.get("attention")):
            from minigpt.own_attention import OwnAttention

            settings = settings | {"attention": OwnAttention(settings["attention"])}
        return cls(**settings)

    @property
    def has_own_attention(self) -> bool:
        """True if the attention is not one of ours. own_attention.py says how it is named."""
        return isinstance(self.attention, type) or ":" in str(self.attention)


# These are fields of Shape, and then of Config.
_OPTIONAL = [
    "layer_pattern",
    "share_kv",
    "n_experts",
    "experts_per_token",
    "local_rope_base",
    "attention_scale",
    "attention_gate",
    "query_bias",
    "sandwich_norms",
    "scale_embeddings",
    "deltanet",
    "routing",
    "original_values_per_layer",
]
