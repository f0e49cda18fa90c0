"""The settings of a Hugging Face config.json that take more than a new name: the kinds of layer, and the experts.

Each rule reads their config, and gives fields of our Config. The table in families.py lists each family's rules.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minigpt.errors import require
from minigpt.layer_config import DeltaNetShape, Routing

Theirs = Mapping[str, Any]
Rule = Callable[[Theirs], dict[str, Any]]

KINDS = {"full_attention": "global", "sliding_attention": "local", "linear_attention": "deltanet"}


def mistral_layers(theirs: Theirs) -> dict[str, Any]:
    return _layers(theirs, ["local"] * theirs["num_hidden_layers"], theirs["sliding_window"])


def qwen_layers(theirs: Theirs) -> dict[str, Any]:
    layers = range(theirs["num_hidden_layers"])
    kinds = ["local" if index >= theirs["max_window_layers"] else "global" for index in layers]
    return _layers(theirs, kinds, theirs["sliding_window"] if theirs["use_sliding_window"] else None)


def qwen_moe_layers(theirs: Theirs) -> dict[str, Any]:
    return {"sliding_window": theirs["sliding_window"] if theirs["use_sliding_window"] else None}


def gemma_layers(theirs: Theirs) -> dict[str, Any]:
    kinds = _global_every(theirs["sliding_window_pattern"], "local", theirs)
    scale = theirs["query_pre_attn_scalar"] ** -0.5
    return _layers(theirs, kinds, theirs["sliding_window"]) | {"attention_scale": scale}


def gemma_activation(theirs: Theirs) -> dict[str, Any]:
    name = theirs["hidden_activation"]
    require_supported(name == "gelu_pytorch_tanh", "hidden_activation", name, "gelu_pytorch_tanh")
    return {"activation": "geglu"}


def nope_layers(theirs: Theirs) -> dict[str, Any]:
    """In `no_rope_layers`, 1 means that the layer does use RoPE."""
    has_window = theirs["use_sliding_window"] and theirs["sliding_window"]
    require_supported(not has_window, "use_sliding_window", True, "only full attention")
    for name in theirs.get("layer_types") or ():
        require_supported(name == "full_attention", "One of layer_types", name, "only full attention")
    count = theirs["num_hidden_layers"]
    uses_rope = theirs["no_rope_layers"] or [(index + 1) % theirs["no_rope_layer_interval"] for index in range(count)]
    require(len(uses_rope) >= count, f"no_rope_layers has fewer than {count} entries; restore config.json.")
    return {"layer_pattern": _repeating_part(["global" if each else "nope" for each in uses_rope[:count]])}


def deltanet_layers(theirs: Theirs) -> dict[str, Any]:
    kinds = _global_every(theirs["full_attention_interval"], "deltanet", theirs)
    shape = DeltaNetShape(
        key_heads=theirs["linear_num_key_heads"],
        value_heads=theirs["linear_num_value_heads"],
        key_dim=theirs["linear_key_head_dim"],
        value_dim=theirs["linear_value_head_dim"],
        conv_width=theirs["linear_conv_kernel_dim"],
    )
    return _layers(theirs, kinds, window=None) | {"deltanet": shape}


def mixtral_experts(theirs: Theirs) -> dict[str, Any]:
    return _experts(theirs, theirs["num_local_experts"])


def qwen_experts(theirs: Theirs) -> dict[str, Any]:
    layers = range(theirs["num_hidden_layers"])
    listed = theirs["mlp_only_layers"] or ()
    dense = tuple(index for index in layers if index in listed or (index + 1) % theirs["decoder_sparse_step"])
    return _experts(
        theirs,
        theirs["num_local_experts"] or theirs["num_experts"],  # transformers writes the first, and Qwen the second
        renormalise=bool(theirs["norm_topk_prob"]),
        expert_d_ff=theirs["moe_intermediate_size"],
        dense_layers=dense,
    )


def deepseek_v2_experts(theirs: Theirs) -> dict[str, Any]:
    method = theirs["topk_method"]
    require_supported(method in ("greedy", "group_limited_greedy"), "topk_method", method, "greedy")
    experts = _deepseek_experts(theirs, has_groups=method != "greedy", renormalise=False)
    require_supported(not (experts and theirs["mlp_bias"]), "mlp_bias", True, "no biases beside its experts")
    return experts


def deepseek_v3_experts(theirs: Theirs) -> dict[str, Any]:
    return _deepseek_experts(theirs, has_groups=True, renormalise=bool(theirs["norm_topk_prob"]), scores="sigmoid")


def _deepseek_experts(theirs: Theirs, has_groups: bool, **routing: Any) -> dict[str, Any]:
    if has_groups:
        routing |= {"groups": theirs["n_group"], "groups_per_token": theirs["topk_group"]}
    return _experts(
        theirs,
        theirs["n_routed_experts"],
        scale=theirs["routed_scaling_factor"],
        expert_d_ff=theirs["moe_intermediate_size"],
        shared_d_ff=theirs["moe_intermediate_size"] * (theirs["n_shared_experts"] or 0),
        dense_layers=tuple(range(theirs["num_hidden_layers"])[: theirs["first_k_dense_replace"]]),
        **routing,
    )


def _experts(theirs: Theirs, count: int | None, **routing: Any) -> dict[str, Any]:
    if not count or len(routing.get("dense_layers", ())) == theirs["num_hidden_layers"]:
        return {}
    return {"n_experts": count, "experts_per_token": theirs["num_experts_per_tok"], "routing": Routing(**routing)}


def _global_every(period: int, others: str, theirs: Theirs) -> list[str]:
    return [others if (index + 1) % period else "global" for index in range(theirs["num_hidden_layers"])]


def _layers(theirs: Theirs, usual_kinds: list[str], window: int | None) -> dict[str, Any]:
    """Newer configs list their layers in `layer_types`. Older ones leave them to the family's usual rule."""
    listed = theirs.get("layer_types") or ()
    for name in listed:
        is_known = name in KINDS and KINDS[name] in ("global", "local", *usual_kinds)
        require_supported(is_known, "One of layer_types", name, "its family's usual layers")
    kinds = [KINDS[name] for name in listed] or usual_kinds
    count = len(usual_kinds)
    require(len(kinds) == count, f"layer_types has {len(kinds)} entries for {count} layers; restore config.json.")
    kinds = ["global" if kind == "local" and window is None else kind for kind in kinds]
    pattern = () if set(kinds) == {"local"} else _repeating_part(kinds)
    return {"layer_pattern": pattern, "sliding_window": window if "local" in kinds else None}


def _repeating_part(kinds: Sequence[str]) -> tuple[str, ...]:
    """The shortest pattern that gives these layers. All-global layers need none."""
    periods = range(1, len(kinds) + 1)
    period = next(period for period in periods if kinds[period:] == kinds[: len(kinds) - period])
    return () if set(kinds) == {"global"} else tuple(kinds[:period])


def require_supported(condition: bool, name: str, value: object, supported: str) -> None:
    require(condition, f"{name} is {value!r}, which minigpt doesn't implement; use a model with {supported}.")
