"""Translate a Hugging Face config.json into our Config. A setting that we don't implement is an error, not ignored."""

import math
from collections.abc import Mapping
from typing import Any

from minigpt.checkpoint.families import FAMILIES, NESTED, ONLY, VALUES
from minigpt.checkpoint.hf_layers import require_supported
from minigpt.config import MAX_LAYERS, Config, RopeScaling
from minigpt.errors import InputError, require_integer

ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"},
}
# Where a text model is nested in a larger one, these stand outside its own config.
OF_THE_WHOLE_MODEL = ("eos_token_id", "tie_word_embeddings", "quantization_config")


def with_defaults(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the text model, with the family's default for each one that is left out."""
    kind = theirs.get("model_type")
    known = [*FAMILIES, *NESTED]
    require_supported(kind in known, "model_type", kind, f"one of these types: {', '.join(known)}")
    if kind in NESTED:
        of_whole = {key: theirs[key] for key in OF_THE_WHOLE_MODEL if theirs.get(key) is not None}
        theirs = {**theirs["text_config"], **of_whole, "model_type": NESTED[kind]}
    return {**FAMILIES[theirs["model_type"]].defaults, **theirs}


def read_hf_config(content: Mapping[str, Any]) -> Config:
    try:
        return _translate(with_defaults(content))
    except KeyError as error:
        raise InputError(f"config.json has no {error}; restore it from the model's source.") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(f"config.json holds a value of the wrong type ({error}); restore it.") from None


def _translate(theirs: dict[str, Any]) -> Config:
    kind = theirs["model_type"]
    family = FAMILIES[kind]
    for key, only in ONLY.items():
        is_implemented = theirs.get(key) in (only, None) or key in family.defaults
        require_supported(is_implemented, key, theirs.get(key), f"no {key}" if only is None else f"{key} {only}")

    ours = dict(family.always)
    for key, name in family.names.items():
        value = theirs[key]
        if name in VALUES:
            require_supported(value in VALUES[name], key, value, "another value")
            value = VALUES[name][value]
        ours[name] = value
    require_integer("the number of layers", ours["n_layers"], high=MAX_LAYERS)
    if "activation" in ours:
        is_gated = kind != "gpt2"
        activation = theirs["hidden_act" if is_gated else "activation_function"]
        is_usual = (ours["activation"] == "swiglu") == is_gated
        require_supported(is_usual, "the activation", activation, "its family's usual activation")

    if "n_kv_heads" in ours:
        kv_heads = ours["n_kv_heads"] or ours["n_heads"]
        if kv_heads == ours["n_heads"]:
            ours["attention"] = "mha"
        else:
            ours["attention"] = "mqa" if kv_heads == 1 else "gqa"
    if "kv_latent_dim" in ours:
        ours["head_dim"] = theirs["qk_nope_head_dim"] + theirs["qk_rope_head_dim"]
    for rule in family.rules:
        ours |= rule(theirs)
    if kind != "gpt2":
        ours |= _ropes(theirs, ours)
    return Config(**ours, eos_token_ids=eos_ids(theirs))


def eos_ids(content: Mapping[str, Any]) -> tuple[int, ...]:
    ids = content.get("eos_token_id")
    if ids is None:
        return ()
    return tuple(ids) if isinstance(ids, list) else (ids,)


def _ropes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma's local layers have a RoPE of their own. Newer configs give `rope_parameters` for each kind of layer."""
    if "rope_local_base_freq" not in FAMILIES[theirs["model_type"]].defaults:
        return _rope(theirs, ours)
    by_kind = theirs.get("rope_parameters") or {}
    of_global = (by_kind.get("full_attention") or {}) | (theirs.get("rope_scaling") or {})
    of_local = {"rope_theta": theirs["rope_local_base_freq"]} | (by_kind.get("sliding_attention") or {})
    kind = of_local.get("rope_type", "default")
    require_supported(kind == "default", "The local layers' rope_type", kind, "default")
    of_global_alone = {**theirs, "rope_scaling": None, "rope_parameters": of_global}
    return _rope(of_global_alone, ours) | {"local_rope_base": of_local["rope_theta"]}


def _rope(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings. Older configs have rope_theta and rope_scaling; newer ones put both in rope_parameters."""
    rope = dict(theirs.get("rope_scaling") or theirs.get("rope_parameters") or {})
    base = rope.pop("rope_theta", theirs.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    original = rope.pop("original_max_position_embeddings", theirs["max_position_embeddings"])
    partial = {}
    if "partial_rotary_factor" in FAMILIES[theirs["model_type"]].defaults:
        partial["rope_dim"] = int(ours["head_dim"] * rope.pop("partial_rotary_factor", theirs["partial_rotary_factor"]))
    require_supported(kind in ROPE_KEYS, "rope_type", kind, ", ".join(ROPE_KEYS))
    for key in rope.keys() - ROPE_KEYS[kind]:
        is_neutral = (key, rope[key]) in (("partial_rotary_factor", 1), ("truncate", True))
        is_neutral |= key.startswith("mrope_")  # these place the parts of an image, and text is rotated as usual
        require_supported(is_neutral, f"RoPE's {key}", rope[key], f"{kind} without it")

    context = theirs["max_position_embeddings"]
    scaling = None
    if kind == "linear":
        scaling = RopeScaling(kind=kind, factor=rope["factor"])
    elif kind == "llama3":
        turns = {"slow_turns": rope["low_freq_factor"], "fast_turns": rope["high_freq_factor"]}
        scaling = RopeScaling(kind=kind, factor=rope["factor"], original_context=original, **turns)
    elif kind == "yarn":
        factor = rope["factor"] or theirs["max_position_embeddings"] / original
        mscale = rope.get("mscale")
        mscale_all_dim = rope.get("mscale_all_dim")

        def sharpening(strength: float) -> float:
            """YaRN scales attention up as the context is stretched, to keep the softmax as sharp as before."""
            return 1 + 0.1 * strength * math.log(max(factor, 1))

        gain = sharpening(mscale) / sharpening(mscale_all_dim) if mscale and mscale_all_dim else sharpening(1)
        scaling = RopeScaling(
            kind=kind,
            factor=factor,
            original_context=original,
            slow_turns=rope.get("beta_slow") or 1,
            fast_turns=rope.get("beta_fast") or 32,
            gain=rope.get("attention_factor") or gain,
            logit_gain=sharpening(mscale_all_dim) ** 2 if mscale_all_dim and "kv_latent_dim" in ours else 1,
        )
        # Qwen's instructions add YaRN to a config, and leave max_position_embeddings at the unstretched context.
        context = max(context, int(factor * original))
    return {"rope_base": base, "rope_scaling": scaling, "max_seq_len": context, **partial}
