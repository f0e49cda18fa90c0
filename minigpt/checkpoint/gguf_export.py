"""Export a Llama-shaped model as a GGUF file, which llama.cpp runs."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from minigpt.attention.rope import frequencies
from minigpt.checkpoint.weights import named_weights, require_standard_modules
from minigpt.config import Config
from minigpt.data.tokenizer import END_OF_TEXT, Tokenizer
from minigpt.errors import InputError, require
from minigpt.model import Model
from minigpt.system.files import atomic_file

TYPES = {32: "F32", 16: "F16", 8: "Q8_0", 4: "Q4_0"}
BLOCK = 32  # weights that share a scale in Q8_0 and Q4_0
LLAMA = {
    "position": "rope",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "bias": False,
    "attention_bias": "none",
    "qk_norm": False,
    "sliding_window": None,
    "landmark_block": 0,
    "layer_pattern": (),
    "share_kv": 0,
    "n_experts": 0,
    "attention_scale": None,
    "attention_gate": False,
    "sandwich_norms": False,
    "scale_embeddings": False,
}


def export_gguf(model: Model, tokenizer: Tokenizer, out: Path, weight_bits: int = 32) -> None:
    require_new_file(out)
    require_standard_modules(model)
    _require_llama(model.config)
    splitter = _pre_tokenizer(tokenizer)
    import gguf

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as partial:
        writer = gguf.GGUFWriter(partial, "llama")
        writer.add_name(model.name or "minigpt")
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if weight_bits == 32 else f"MOSTLY_{TYPES[weight_bits]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model.config)
        _add_tokenizer(writer, tokenizer, splitter, model.config)

        names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.n_layers)
        for name, weight in named_weights(model).items():
            kind = gguf.GGMLQuantizationType[TYPES[_bits_of(name, weight, weight_bits)]]
            numbers = _in_their_order(name, weight, model.config).float().cpu().numpy()
            writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(numbers, kind), raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def require_new_file(out: Path) -> None:
    require(not out.exists(), f"{out} already exists; remove it, or choose another --out.")
    require(find_spec("gguf"), "Writing a GGUF file needs the gguf package; run: pip install gguf")


def _bits_of(name: str, weight: Tensor, wanted: int) -> int:
    if weight.ndim == 1:
        return 32
    if wanted < 16 and weight.size(1) % BLOCK:
        return 16
    is_vocabulary = name.endswith(("embed_tokens.weight", "lm_head.weight"))
    return max(wanted, 8) if is_vocabulary else wanted  # as with our own --weight-bits 4


def _in_their_order(name: str, weight: Tensor, config: Config) -> Tensor:
    """llama.cpp rotates the pairs of channels (2i, 2i + 1), and we rotate (i, i + D/2)."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return rearrange(weight, "(head member pair) c -> (head pair member) c", member=2, pair=config.head_dim // 2)


def _add_shape(writer: Any, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.rope_scaling:  # llama.cpp divides each plain frequency by its factor
        plain = config.rope_base ** (-torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies(config, plain.device)).float().numpy())


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, splitter: str, config: Config) -> None:
    from gguf import TokenType

    backend = tokenizer.backend
    added = backend.get_added_tokens_decoder()
    tokens = []
    types = []
    for token_id in range(config.vocab_size):
        token = backend.id_to_token(token_id)
        tokens.append(f"[PAD{token_id}]" if token is None else token)
        if token_id in added:
            types.append(TokenType.CONTROL if added[token_id].special else TokenType.USER_DEFINED)
        else:
            types.append(TokenType.UNUSED if token is None else TokenType.NORMAL)
    merges = [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges or ["\x01 \x01"])  # llama.cpp needs one, and byte-level text never holds \x01
    end = next(iter(config.eos_token_ids), backend.token_to_id(END_OF_TEXT) or 0)
    writer.add_eos_token_id(end)
    writer.add_bos_token_id(next(iter(tokenizer.start_ids), end))
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _pre_tokenizer(tokenizer: Tokenizer) -> str:
    """llama.cpp has its own code for each way of splitting a text into words, and needs to be told which."""
    content = json.loads(tokenizer.backend.to_str())
    splitter = content["pre_tokenizer"] or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    require(
        content["model"]["type"] == "BPE" and last.get("type") == "ByteLevel" and not last["add_prefix_space"],
        "This model can't be exported to GGUF: its tokenizer is not byte-level BPE. Train with --tokenizer bpe.",
    )
    steps = [each.get("pattern", {}).get("Regex", each["type"]) for each in before]
    if not steps:
        return "gpt-2"
    if steps == ["Digits"]:
        return "smollm"
    if len(steps) == 1 and r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|" in steps[0]:
        return "llama-bpe"
    raise InputError(
        "This model can't be exported to GGUF: its tokenizer splits words otherwise than GPT-2's, SmolLM's or Llama "
        "3's. Use `minigpt export hf`, and then llama.cpp's own converter."
    )


def _require_llama(config: Config) -> None:
    refusal = "This model can't be exported to GGUF, where we write only Llamas:"
    require(config.attention != "mla", f"{refusal} its attention is mla. Train with mha, gqa or mqa.")
    for name, wanted in (LLAMA | {"value_dim": config.head_dim, "rope_dim": config.head_dim}).items():
        actual = getattr(config, name)
        require(actual == wanted, f"{refusal} its {name} is {actual}. Train with {name} {wanted}.")
    is_yarn = config.rope_scaling and config.rope_scaling.kind == "yarn"
    require(not is_yarn, f"{refusal} its RoPE uses YaRN. Use `minigpt export hf`, and then llama.cpp's own converter.")
