"""Export a model to a folder that transformers can load without custom code."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tokenizers import normalizers
from torch import Tensor

from minigpt.checkpoint.families import FAMILIES, VALUES
from minigpt.checkpoint.generation_config import GENERATION
from minigpt.checkpoint.hf_config import read_hf_config
from minigpt.checkpoint.hf_tensors import HALVES, HEAD, PAIRS, reorder_rotary_rows, to_gpt2
from minigpt.checkpoint.native import CONFIG
from minigpt.checkpoint.tokenizer_files import write_tokenizer
from minigpt.checkpoint.weights import named_weights, require_standard_modules
from minigpt.config import Config, RopeScaling
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, require
from minigpt.model import Model
from minigpt.system.files import WEIGHTS, atomic_folder, write_json
from minigpt.system.machine import dtype_name
from minigpt.system.tensor_files import write_tensors

# Fields that don't change the logits of a model in eval mode.
NOT_COMPARED = ("style", "attention", "dropout", "mla_decode", "tokenizer_size", "max_seq_len")


def export_hf(model: Model, tokenizer: Tokenizer, out: str | Path) -> str:
    """Write the new folder `out`, and return the name of the transformers class that loads it."""
    require_standard_modules(model)
    config = model.config
    weights = named_weights(model)
    has_qwens_tokenizer = isinstance(tokenizer.backend.normalizer, normalizers.NFC)
    if _nearest_family(config) == "qwen2" and not has_qwens_tokenizer:
        config, weights = _as_llama(config, weights)
    theirs = hf_config(config) | {"dtype": dtype_name(model.dtype)}
    if theirs["model_type"] == "gpt2":
        weights = to_gpt2(weights, config)
    elif theirs["model_type"] == "deepseek_v3":  # vLLM's DeepSeek has one order of rotary rows, and never ties its head
        weights = dict(reorder_rotary_rows(weights.items(), config, f"{HALVES} -> {PAIRS}"))
        if config.tie_embeddings:
            weights[HEAD] = weights["model.embed_tokens.weight"].clone()
    with atomic_folder(Path(out).expanduser()) as folder:
        write_tensors(folder / WEIGHTS, weights)
        write_tokenizer(tokenizer, folder)
        write_json(folder / GENERATION, _generation_config(config, tokenizer))
        write_json(folder / CONFIG, theirs)
    return theirs["architectures"][0]


def _as_llama(config: Config, weights: dict[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """AutoTokenizer gives every Qwen2 model Qwen's rules. A Llama whose o_proj has a bias of zero is the same model."""
    require(
        not config.sliding_window,
        "This model can't be exported: only Qwen2 has both attention_bias qkv and a sliding_window, and transformers "
        "would split its text by Qwen's rules. Train without one of the two.",
    )
    outputs = {name: weight for name, weight in weights.items() if name.endswith("o_proj.weight")}
    zeros = {name.replace(".weight", ".bias"): weight.new_zeros(len(weight)) for name, weight in outputs.items()}
    return replace(config, attention_bias="all"), weights | zeros


def _generation_config(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    settings: dict[str, Any] = {**tokenizer.sampling, "eos_token_id": list(config.eos_token_ids) or None}
    if tokenizer.vocab_size < config.vocab_size:  # our sampler never picks the rows that only pad the embedding
        settings["suppress_tokens"] = list(range(tokenizer.vocab_size, config.vocab_size))
    return settings


def hf_config(config: Config) -> dict[str, Any]:
    """The config.json of the closest family. It is an error if reading it back would give a different model."""
    for name in ("layer_pattern", "share_kv", "n_experts"):
        require(
            not getattr(config, name),
            f"This model can't be exported: it has {name} {getattr(config, name)}, and we write only models whose "
            "layers are all alike and have no experts. Use minigpt.save, or train without that.",
        )
    require(not config.has_own_attention, "transformers has no class for your own attention; use minigpt.save.")
    is_converted = config.attention == "mla" and config.attention_scale
    require(not is_converted, "A model from `minigpt convert` can't be exported: transformers has no class for it.")
    kind = _nearest_family(config)
    family = FAMILIES[kind]
    refusal = f"This model can't be exported: its nearest class in transformers, {family.architecture},"
    require(kind != "deepseek_v3" or config.rope_dim, f"{refusal} needs position decoupled; train with that.")
    if kind == "gpt2":
        config = replace(config, bias=True, attention_bias="all")  # missing biases are exported as zeros

    theirs: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    for key, name in family.names.items():
        value = getattr(config, name)
        if name in VALUES:
            spellings = [spelling for spelling, ours in VALUES[name].items() if ours == value]
            value = spellings[0] if spellings else False  # a value that they can't express fails the check below
        theirs[key] = value
    eos_ids = list(config.eos_token_ids)
    theirs["eos_token_id"] = eos_ids[0] if len(eos_ids) == 1 else (eos_ids or None)
    theirs["bos_token_id"] = None
    theirs |= _family_settings(kind, config)

    try:
        read_back = asdict(read_hf_config(theirs))
    except InputError:
        raise InputError(f"{refusal} can't have activation {config.activation}; train with another --style.") from None
    for name, value in asdict(config).items():
        if name not in NOT_COMPARED and name != "rope_scaling":
            require(
                value == read_back[name], f"{refusal} can't have {name} {value}; train with {name} {read_back[name]}."
            )
    require(
        kind != "llama" or config.d_model % config.n_heads == 0,
        f"{refusal} needs d_model to be a multiple of n_heads; train with such a shape.",
    )
    return theirs


def _nearest_family(config: Config) -> str:
    if config.attention == "mla":
        return "deepseek_v3"
    if config.position == "learned":
        return "gpt2"
    if config.qk_norm:
        return "qwen3"
    if config.attention_bias == "qkv":
        return "qwen2"
    return "mistral" if config.sliding_window else "llama"


def _family_settings(kind: str, config: Config) -> dict[str, Any]:
    if kind == "gpt2":
        return {"attn_pdrop": 0.0, "embd_pdrop": config.dropout, "resid_pdrop": config.dropout}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": config.rope_base}
    scaling = config.rope_scaling
    if scaling:
        rope |= {"rope_type": scaling.kind, "factor": scaling.factor}
        if scaling.kind != "linear":
            rope["original_max_position_embeddings"] = scaling.original_context
        if scaling.kind == "llama3":
            rope |= {"low_freq_factor": scaling.slow_turns, "high_freq_factor": scaling.fast_turns}
        if scaling.kind == "yarn":
            rope |= {"beta_slow": scaling.slow_turns, "beta_fast": scaling.fast_turns, "attention_factor": scaling.gain}
        if scaling.logit_gain != 1:
            rope["mscale_all_dim"] = _mscale(scaling.logit_gain**0.5, scaling)
        if scaling.kind == "yarn" and kind == "deepseek_v3" and scaling.factor > 1:  # vLLM reads no attention_factor
            rope["mscale"] = _mscale(scaling.gain * scaling.logit_gain**0.5, scaling)
    # Write the RoPE settings under both the new and the old keys, because transformers 4 reads the old ones.
    theirs = {"rope_parameters": rope, "rope_theta": config.rope_base, "rope_scaling": rope if scaling else None}
    if kind.startswith("qwen"):
        theirs |= {"use_sliding_window": bool(config.sliding_window), "max_window_layers": 0}
    if kind == "deepseek_v3":
        theirs |= {"qk_nope_head_dim": config.key_dim, "num_key_value_heads": config.n_heads, "rope_interleave": True}
        theirs |= {"first_k_dense_replace": config.n_layers, "num_nextn_predict_layers": 0}
    return theirs


def _mscale(gain: float, scaling: RopeScaling) -> float:
    """DeepSeek states a gain as the m for which it is 1 + 0.1 · m · ln(factor)."""
    return (gain - 1) / (0.1 * math.log(scaling.factor))
