"""Lesson 5: rotary position embeddings."""

import torch
from torch import Tensor

from minigpt import Config
from minigpt.course.solutions.attention import join_heads, split_heads
from minigpt.course.solutions.gqa import attend_grouped
from minigpt.course.solutions.kv_cache import append, generate
from minigpt.course.weights import Layer, LayerCache, Weights


def rotate_pair(a: Tensor, b: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the points (a, b) anticlockwise by `angle` radians, element by element."""
    cos, sin = angle.cos(), angle.sin()
    return a * cos - b * sin, a * sin + b * cos


def rope_angles(positions: Tensor, width: int, base: float) -> Tensor:
    """The angle of each of the width / 2 pairs, at each of (T,) positions: (T, width / 2)."""
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return positions[:, None] * frequencies


def rope(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotate (..., T, D) queries or keys. Channel i is paired with channel i + D/2."""
    angles = rope_angles(positions, x.size(-1), base)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def llama_attention(x: Tensor, layer: Layer, config: Config, positions: Tensor, cache: LayerCache) -> Tensor:
    """Grouped-query attention with RoPE, for the (T, C) new tokens -> (T, C)."""
    query = rope(split_heads(x @ layer["q_proj"].T, config.n_heads), positions, config.rope_base)
    key = rope(split_heads(x @ layer["k_proj"].T, config.n_kv_heads), positions, config.rope_base)
    value = split_heads(x @ layer["v_proj"].T, config.n_kv_heads)
    out = attend_grouped(query, append(cache, "key", key), append(cache, "value", value))
    return join_heads(out) @ layer["o_proj"].T


def to_halves(x: Tensor) -> Tensor:
    """Reorder (..., D) channels, so that the pair (2i, 2i + 1) moves to (i, i + D/2)."""
    return torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)


def store_keys(cache: LayerCache, key: Tensor, positions: Tensor, base: float) -> Tensor:
    """Add (G, T, D) unrotated keys at (T,) positions to the cache. Returns all keys, rotated: (G, S, D)."""
    # The cached keys have been rotated already, so only the new ones are.
    return append(cache, "key", rope(key, positions, base))


def chat(model: Weights, question: str, count: int = 64) -> str:
    """The model's answer, which has at most `count` tokens."""
    answer = []
    for token in generate(model, model.tokenizer.encode_chat(question), count, llama_attention):
        if token in model.config.eos_token_ids:
            break
        answer.append(token)
    return model.tokenizer.decode(answer)
