"""Export a Llama-shaped model as a GGUF file, which llama.cpp runs.

In 8 or 4 bits, a matrix whose rows are not a multiple of 32 long stays in F16, and the command names it. Rows that only
pad the embedding are left out, so that they are never sampled.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from minigpt.attention.rope import frequencies
from minigpt.checkpoint.gguf_tokenizer import add_tokenizer
from minigpt.checkpoint.weights import named_weights, require_standard_modules
from minigpt.config import Config
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.model import Model
from minigpt.system.files import atomic_file

log = logging.getLogger(__name__)

TYPES = {32: "F32", 16: "F16", 8: "Q8_0", 4: "Q4_0"}
BLOCK = 32  # weights that share a scale in Q8_0 and Q4_0
VOCABULARY = ("token_embd.weight", "output.weight")  # the matrices that have a row for each token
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
    import gguf

    config = model.config
    vocab_size = min(config.vocab_size, tokenizer.vocab_size)  # llama.cpp would sample rows that only pad the embedding
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(model.name or "minigpt")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if weight_bits == 32 else f"MOSTLY_{TYPES[weight_bits]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, vocab_size)
    add_tokenizer(writer, tokenizer, config, vocab_size)

    weights = _their_weights(model, vocab_size)
    arrays = []
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType[TYPES[_bits_of(name, weight, weight_bits)]]
        array = gguf.quantize(weight.float().cpu().numpy(), kind)
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes, raw_dtype=kind)
        arrays.append(array)
    _write(writer, arrays, out)
    _name_unrounded(weights, weight_bits)


def require_new_file(out: Path) -> None:
    require(not out.exists(), f"{out} already exists; remove it, or choose another --out.")
    require(find_spec("gguf"), "Writing a GGUF file needs the gguf package; run: pip install gguf")


def _their_weights(model: Model, vocab_size: int) -> dict[str, Tensor]:
    import gguf

    config = model.config
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.n_layers)
    weights = {}
    for our_name, weight in named_weights(model).items():
        name = names.get_name(our_name, (".weight",))
        weights[name] = weight[:vocab_size] if name in VOCABULARY else _in_their_order(our_name, weight, config)
    if config.rope_scaling:  # llama.cpp divides each plain frequency by its factor
        plain = config.rope_base ** (-torch.arange(0, config.head_dim, 2) / config.head_dim)
        weights["rope_freqs.weight"] = plain / frequencies(config, plain.device)
    return weights


def _write(writer: Any, arrays: Sequence[np.ndarray[Any, Any]], out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as partial:
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer would use NumPy's tofile, whose error does not say that the disk is full.
        with partial.open("ab") as file:
            writer.write_padding(file, file.tell())
            for array in arrays:
                file.write(array.tobytes())
                writer.write_padding(file, array.nbytes)


def _bits_of(name: str, weight: Tensor, wanted: int) -> int:
    if weight.ndim == 1:
        return 32
    if wanted < 16 and weight.size(1) % BLOCK:
        return 16
    return max(wanted, 8) if name in VOCABULARY else wanted  # as with our own --weight-bits 4


def _name_unrounded(weights: Mapping[str, Tensor], wanted: int) -> None:
    names = [name for name, weight in weights.items() if _bits_of(name, weight, wanted) == 16]
    if names and wanted < 16:
        kinds = dict.fromkeys(name.split(".")[-2] for name in names)  # without the layers' numbers
        log.warning(
            "%s needs rows whose length is a multiple of %d, so these matrices are stored as F16: %s.",
            TYPES[wanted],
            BLOCK,
            ", ".join(kinds),
        )


def _in_their_order(name: str, weight: Tensor, config: Config) -> Tensor:
    """llama.cpp rotates the pairs of channels (2i, 2i + 1), and we rotate (i, i + D/2)."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return rearrange(weight, "(head member pair) c -> (head pair member) c", member=2, pair=config.head_dim // 2)


def _add_shape(writer: Any, config: Config, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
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


def _require_llama(config: Config) -> None:
    refusal = "This model can't be exported to GGUF, where we write only Llamas:"
    is_grouped = config.attention in ("mha", "gqa", "mqa")
    require(is_grouped, f"{refusal} its attention is {config.attention}. Train with mha, gqa or mqa.")
    for name, wanted in (LLAMA | {"value_dim": config.head_dim, "rope_dim": config.head_dim}).items():
        actual = getattr(config, name)
        require(actual == wanted, f"{refusal} its {name} is {actual}. Train with {name} {wanted}.")
    is_yarn = config.rope_scaling and config.rope_scaling.kind == "yarn"
    require(not is_yarn, f"{refusal} its RoPE uses YaRN. Use `minigpt export hf`, and then llama.cpp's own converter.")
