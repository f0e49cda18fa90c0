"""The architectures that the zoo and `minigpt compare` train, with nearly equal numbers of parameters."""

from dataclasses import asdict, replace
from typing import Any

import torch

from minigpt.config import Config, Shape
from minigpt.errors import require, require_choice
from minigpt.model import Model
from minigpt.own_attention import resolved

VARIANTS: dict[str, dict[str, Any]] = {
    "gpt": {"attention": "mha", "style": "gpt", "position": "learned"},
    "mha": {"attention": "mha"},
    "gqa": {"attention": "gqa"},
    "mqa": {"attention": "mqa"},
    "mla": {"attention": "mla"},
    "landmark": {"attention": "mha", "landmark_block": 16},
    "local": {"attention": "gqa"},
    "shared": {"attention": "gqa"},
    "hybrid": {"attention": "gqa"},
}
WIDTH_STEP = 8  # the MLP's width is a multiple of this


def variant_shape(name: str, base: Shape) -> Shape:
    """The variant's shape. Its MLP is resized to match the parameter count of `base`, so no variant wins by size."""
    if ":" in name:
        shape = replace(base, attention=resolved(name))
    else:
        require_choice("variant", name, VARIANTS)
        shape = replace(base, **VARIANTS[name], **_layers_of(name, base.n_layers))
    # The parameter count grows linearly with the MLP's width, so two counts give the slope.
    narrowest = _parameters(replace(shape, d_ff=WIDTH_STEP))
    per_step = _parameters(replace(shape, d_ff=2 * WIDTH_STEP)) - narrowest
    extra_steps = round((_parameters(base) - narrowest) / per_step)
    return replace(shape, d_ff=WIDTH_STEP * max(1, 1 + extra_steps))


def _layers_of(name: str, n_layers: int) -> dict[str, Any]:
    """Three variants are GQA with other layers. Of every four, one stays global; with fewer, the last one does."""
    others = min(4, n_layers) - 1
    layers: dict[str, dict[str, Any]] = {
        "local": {"layer_pattern": ("local",) * others + ("global",)},
        "shared": {"share_kv": n_layers // 2},
        "hybrid": {"layer_pattern": ("deltanet",) * others + ("global",)},
    }
    require(
        name not in layers or n_layers > 1, f"The variant {name} mixes two kinds of layer; give --n-layers 2 or more."
    )
    return layers.get(name, {})


def _parameters(shape: Shape) -> int:
    with torch.device("meta"):
        return Model(Config(**asdict(shape), vocab_size=1)).n_parameters
