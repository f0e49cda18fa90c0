"""How each Hugging Face model family names our settings. The model itself does not know about families."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from minigpt.checkpoint import hf_layers


@dataclass(frozen=True)
class Family:
    architecture: str  # its class in transformers
    names: Mapping[str, str]  # key in their config.json -> field of our Config
    defaults: Mapping[str, Any]  # the value of each key that their config.json may omit
    always: Mapping[str, Any] = field(default_factory=dict)  # fields of our Config that are fixed in this family
    rules: tuple[hf_layers.Rule, ...] = ()  # for the fields that are computed from several of their keys
    modules: Mapping[str, str] = field(default_factory=dict)  # a part of their tensors' names -> ours
    norms_add_one: bool = False  # their RMSNorms multiply by 1 + weight


COMMON = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "intermediate_size": "d_ff",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "max_position_embeddings": "max_seq_len",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
    "hidden_act": "activation",
}
GROUPED = COMMON | {"num_key_value_heads": "n_kv_heads", "head_dim": "head_dim"}
BIASED = {"attention_bias": "attention_bias"}
WINDOWED = {"sliding_window": "sliding_window"}
LATENT = {
    **COMMON,
    **BIASED,
    "kv_lora_rank": "kv_latent_dim",
    "q_lora_rank": "q_latent_dim",
    "qk_rope_head_dim": "rope_dim",
    "v_head_dim": "value_dim",
}
GPT2 = {
    "vocab_size": "vocab_size",
    "n_embd": "d_model",
    "n_inner": "d_ff",
    "n_layer": "n_layers",
    "n_head": "n_heads",
    "n_positions": "max_seq_len",
    "layer_norm_epsilon": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
    "activation_function": "activation",
}

LLAMA = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "head_dim": None,
    "num_key_value_heads": None,
    "attention_bias": False,
    "mlp_bias": False,
    "max_position_embeddings": 2048,
}
QWEN = LLAMA | {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
DEEPSEEK = LLAMA | {"q_lora_rank": 1536, "rope_interleave": True, "num_nextn_predict_layers": 0}
DEEPSEEK_V2 = DEEPSEEK | {
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
    "routed_scaling_factor": 1.0,
    "topk_method": "greedy",
}
DEEPSEEK_V3 = DEEPSEEK | {
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
}
MIXTRAL = LLAMA | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
QWEN3_MOE = QWEN | {
    "num_local_experts": None,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
QWEN3_5 = LLAMA | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
SMOLLM3 = LLAMA | {
    "tie_word_embeddings": True,
    "rope_theta": 2_000_000.0,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
    "sliding_window": None,
}
GEMMA3 = LLAMA | {  # the larger models' files leave out even their numbers of heads
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", GROUPED | BIASED | {"mlp_bias": "bias"}, LLAMA),
    "mistral": Family(
        "MistralForCausalLM", GROUPED | WINDOWED, LLAMA | {"sliding_window": 4096}, rules=(hf_layers.mistral_layers,)
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        GROUPED | WINDOWED,
        MIXTRAL,
        rules=(hf_layers.mixtral_experts,),
        modules={"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", GROUPED | WINDOWED, QWEN, {"attention_bias": "qkv"}, rules=(hf_layers.qwen_layers,)
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        GROUPED | WINDOWED | BIASED,
        QWEN | {"head_dim": 128},
        {"qk_norm": True},
        rules=(hf_layers.qwen_layers,),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        GROUPED | BIASED,
        QWEN3_MOE,
        {"qk_norm": True},
        rules=(hf_layers.qwen_moe_layers, hf_layers.qwen_experts),
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        GROUPED | BIASED,
        QWEN3_5,
        {"qk_norm": True, "attention_gate": True},
        rules=(hf_layers.deltanet_layers,),
        modules={"linear_attn": "self_attn", "out_proj": "o_proj", "conv1d.weight": "conv_weight"},
        norms_add_one=True,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM", GROUPED | BIASED | {"mlp_bias": "bias"}, SMOLLM3, rules=(hf_layers.nope_layers,)
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {key: name for key, name in (GROUPED | BIASED).items() if key != "hidden_act"},
        GEMMA3,
        {"qk_norm": True, "sandwich_norms": True, "scale_embeddings": True},
        rules=(hf_layers.gemma_layers, hf_layers.gemma_activation),
        modules={
            "post_attention_layernorm": "attention_output_norm",
            "pre_feedforward_layernorm": "post_attention_layernorm",
            "post_feedforward_layernorm": "mlp_output_norm",
        },
        norms_add_one=True,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", LATENT, DEEPSEEK_V3, {"attention": "mla"}, rules=(hf_layers.deepseek_v3_experts,)
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        LATENT | {"mlp_bias": "bias"},
        DEEPSEEK_V2,
        {"attention": "mla"},
        rules=(hf_layers.deepseek_v2_experts,),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        GPT2,
        {"n_inner": None, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "activation_function": "gelu_new"},
        {"style": "gpt", "position": "learned"},
    ),
}

# Models that also see images, and the family of the text model inside them, which is all that we load.
NESTED = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
# How their files begin the text model's tensor names -> how we do.
NESTED_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
# The image encoders, and the extra layers that predict several tokens ahead.
OTHER_MODELS = tuple(
    prefix + name
    for prefix in ("", "model.")
    for name in ("vision_tower.", "multi_modal_projector.", "visual.", "mtp.")
)

# For fields whose values are spelt differently: our field -> their value -> our value.
VALUES: dict[str, dict[Any, Any]] = {
    "activation": {"silu": "swiglu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
    "attention_bias": {True: "all", False: "none"},
}

# Settings that change what a model computes, each with the only value that we implement, unless the family
# has a default for it.
ONLY = {
    "quantization_config": None,
    "num_local_experts": None,
    "num_experts": None,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_output_gate": True,
    "moe_layer_freq": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "per_layer_config": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}

# GPT-2's tensor names -> ours. Its c_attn, which holds q, k and v together, is split in hf_tensors.py.
GPT2_TENSORS = {
    "wte": "embed_tokens",
    "wpe": "embed_positions",
    "ln_f": "norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.c_fc": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}

# Older files store these masks and RoPE frequencies. We skip them, because we compute them from the config.
DERIVED_TENSORS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
