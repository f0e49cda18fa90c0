"""From grouped-query attention to MLA, with no training (TransMLA; Meng et al., 2025).

GQA is already MLA: its latent is all its keys and values, and its up-projection merely picks a head's share. Only
RoPE stands in the way of compressing that latent. There are three steps.

1. At each frequency, all KV heads are rotated by the same angle. So they can be mixed there without changing any
   q·k. Find the one mixture that carries most of the keys.
2. Keep RoPE on that mixture alone. It becomes the rotary key that all heads share, and what is left of each head's
   key is no longer rotated. This step loses something at any latent width, unless nothing is left.
3. Compress what is left of the keys, together with the values, onto their principal directions.

We depart from the paper in three ways. We don't fold neighbouring frequencies together. In step 2, we give what is
left of a key its average rotation, and not none. In step 3, we weigh each direction by its effect on the layer's
output, where the paper only scales keys and values to the same size.

All the work is on weights, in float64. A bias is one more column, which multiplies an input that is always 1.

The widest latent is exact for MQA, for learned positions, and where the heads' keys are proportional at each frequency.
Queries and keys become twice as wide.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from minigpt.attention.rope import Rotary
from minigpt.checkpoint.weights import empty_model, named_weights, require_standard_modules
from minigpt.config import Config, LayerConfig
from minigpt.errors import require, require_integer
from minigpt.lab.conversion.calibration import input_moments
from minigpt.layer_config import RopeConfig
from minigpt.model import Model

RIDGE = 1e-3  # so that a direction which the calibration text never used still counts for a little


@torch.no_grad()
def to_mla(model: Model, calibration: Iterable[Tensor], kv_latent_dim: int | None = None) -> Model:
    """A new model with a latent cache. `calibration` holds (B, T) batches of ids, of a text like those to come."""
    require_standard_modules(model)
    config = mla_config(model.config, kv_latent_dim)
    weights = named_weights(model)
    for index, moments in input_moments(model, calibration).items():
        prefix = f"model.layers.{index}.self_attn."
        query = _with_bias(weights, f"{prefix}q_proj").unflatten(0, (config.n_heads, -1))
        key = _with_bias(weights, f"{prefix}k_proj").unflatten(0, (model.config.n_kv_heads, -1))
        value = _with_bias(weights, f"{prefix}v_proj").unflatten(0, (model.config.n_kv_heads, -1))
        output = weights[f"{prefix}o_proj.weight"].cpu().double().unflatten(1, (config.n_heads, -1)).transpose(0, 1)
        moments.diagonal().add_(RIDGE * moments.diagonal().median())
        query, down, up = convert_layer(query, key, value, output, moments, config, config.layer(index))
        for name, matrix in (("q_proj", query), ("kv_a_proj_with_mqa", down)):
            weights[f"{prefix}{name}.weight"] = matrix[:, :-1]
            weights[f"{prefix}{name}.bias"] = matrix[:, -1]
        weights[f"{prefix}kv_b_proj.weight"] = up

    converted = empty_model(config, model.device, model.dtype, model.dtype)
    for name, weight in named_weights(converted).items():
        weight.copy_(weights[name])
    converted.tokenizer = model.tokenizer
    return converted


def convert_layer(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, moments: Tensor, config: Config, layer: LayerConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """From a layer's projections, by head: MLA's query, down- and up-projections. `config` is the converted model's.

    `query` is (H, D, C + 1), `key` is (G, D, C + 1), `value` is (G, Dv, C + 1) and `output` is (H, C, Dv).
    """
    group_size = len(query) // len(key)
    rope_key = key[0, :0]  # with learned positions there is no rotary part, so these two stay empty
    rope_query = query[:, :0]
    if config.rope_dim:
        shares = _leading_mixture(key, moments)  # (G, D, 1)
        rope_key = (shares * key).sum(dim=0)  # (D, C + 1)
        key = key - shares * rope_key
        # q·k = q·(what is left of k) + (share × q)·(rotary key), so each query becomes twice as wide.
        rope_query = shares.repeat_interleave(group_size, dim=0) * query
        query = _with_average_rotation(query, layer.rope)

    weighting = _effect_on_output(query * config.softmax_scale, value, output, moments)
    both = weighting @ torch.cat([key.flatten(0, 1), value.flatten(0, 1)])
    directions = torch.linalg.eigh(both @ moments @ both.T).eigenvectors  # the principal ones come last
    directions = directions[:, len(both) - (config.kv_latent_dim or 0) :]
    # The up-projection undoes the weighting. Making it orthonormal keeps both matrices at a size that trains well.
    up, rest = torch.linalg.qr(torch.linalg.solve(weighting, directions))
    down = rest @ directions.T @ both  # (latent, C + 1)

    key_up, value_up = (each.unflatten(0, (len(key), -1)) for each in up.tensor_split([len(key) * key.size(1)]))
    up = torch.cat([key_up, value_up], dim=1).repeat_interleave(group_size, dim=0)  # (H, D + Dv, latent)
    return torch.cat([query, rope_query], dim=1).flatten(0, 1), torch.cat([down, rope_key]), up.flatten(0, 1)


def _leading_mixture(key: Tensor, moments: Tensor) -> Tensor:
    """For each channel, the unit vector over the KV heads along which the keys are largest: (G, D, 1)."""
    between_heads = torch.einsum("gdc,hdc->dgh", key @ moments, key)  # (D, G, G)
    first, second = between_heads.chunk(2)  # channels i and i + D/2 turn into each other, so they must be mixed alike
    leading = torch.linalg.eigh(first + second).eigenvectors[:, :, -1]  # (D/2, G)
    return leading.T.repeat(1, 2).unsqueeze(2)


def _with_average_rotation(query: Tensor, rope: RopeConfig) -> Tensor:
    """Rotate by RoPE's mean over a spread of distances, most of them short, since heads mostly look nearby.

    A slow frequency hardly turns over such distances, and so stays. A fast one averages out to little.
    """
    # From 1 to 400 tokens, with a share of about 1 / √d beyond d. Of the few spreads that we tried, this did best.
    distances = (torch.linspace(0.05, 1, 1000) ** -2).long()
    average = Rotary.of(rope, distances[None], torch.float64).averaged()
    keys_gain = rope.rope_scaling.gain if rope.rope_scaling else 1  # YaRN lengthens a key as it rotates it
    return keys_gain * average.queries(query.mT[None])[0].mT


def _effect_on_output(query: Tensor, value: Tensor, output: Tensor, moments: Tensor) -> Tensor:
    """A matrix W such that an error e in a token's keys and values changes the layer's output by about |W e|."""
    kv_heads = len(value)
    of_value = output.mT @ output  # (H, Dv, Dv): an error in a value passes through the output projection
    value_moments = (value @ moments @ value.mT).repeat_interleave(len(query) // kv_heads, dim=0)
    output_size = (of_value * value_moments).sum(dim=(1, 2), keepdim=True)
    # An error in a key meets the queries. The error in the logit then moves a share of the head's output.
    of_key = query @ moments @ query.mT * output_size  # (H, D, D)

    blocks: list[Tensor] = []
    for squared in (of_key, of_value):
        sizes, axes = torch.linalg.eigh(squared.unflatten(0, (kv_heads, -1)).sum(dim=1))
        sizes = sizes + RIDGE * sizes.mean() + 1e-30
        blocks += (axes * sizes.sqrt()[:, None] @ axes.mT).unbind()  # each KV head's square root
    return torch.block_diag(*blocks)


def mla_config(config: Config, kv_latent_dim: int | None = None) -> Config:
    """The converted model's config. By default, its cache is half the size."""
    _check_convertible(config)
    rope_dim = config.rope_dim  # D, or 0 for learned positions
    full_rank = config.values_per_layer - rope_dim
    require_integer("kv_latent_dim", kv_latent_dim)
    require(
        (kv_latent_dim or 0) <= full_rank,
        f"kv_latent_dim is {kv_latent_dim}, but {full_rank} holds all of this model's keys and values; lower it.",
    )
    halving = config.values_per_layer // 2 - rope_dim  # MQA's rotary key alone takes half
    return replace(
        config,
        attention="mla",
        position="decoupled" if rope_dim else "learned",
        n_kv_heads=config.n_heads,
        head_dim=config.head_dim + rope_dim,
        kv_latent_dim=kv_latent_dim or (halving if halving > 0 else full_rank // 2),
        latent_norm=False,
        original_values_per_layer=config.values_per_layer,
        query_bias=config.attention_bias != "none",
        attention_scale=config.attention_scale or config.head_dim**-0.5,  # that of the original, narrower head
        deltanet=config.deltanet_shape if "deltanet" in config.layer_pattern else None,
    )


def _with_bias(weights: dict[str, Tensor], name: str) -> Tensor:
    matrix = weights[f"{name}.weight"]
    bias = weights.get(f"{name}.bias", matrix.new_zeros(len(matrix)))
    return torch.cat([matrix, bias[:, None]], dim=1).cpu().double()


def _check_convertible(config: Config) -> None:
    obstacles = {
        "it has MLA already": config.attention == "mla",
        "it has its own attention": config.has_own_attention,
        "it has no attention layers": not config.values_per_token,
        "its QK-norm needs each head's whole key, which a latent can't give": config.qk_norm,
        "its RoPE rotates only a part of each head": config.rope_dim not in (0, config.head_dim),
        "some of its layers share their keys and values": config.share_kv,
        "its attention is gated": config.attention_gate,
    }
    for reason, applies in obstacles.items():
        require(not applies, f"This model can't be converted to MLA: {reason}. Use a model such as Llama or GPT-2.")
