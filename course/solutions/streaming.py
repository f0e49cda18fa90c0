"""Lesson 7: attention sinks and streaming."""

import torch
from torch import Tensor

from minigpt import Config
from minigpt.course.solutions.attention import attention_scores, join_heads, mlp, rms_norm, split_heads
from minigpt.course.solutions.gqa import attend_grouped
from minigpt.course.solutions.kv_cache import append, chunk_mask
from minigpt.course.solutions.rope import llama_attention, rope
from minigpt.course.weights import Attention, Layer, LayerCache, Weights


def keep_latest(cache: LayerCache, budget: int) -> None:
    """Cut each (G, S, D) tensor of the cache down to its latest `budget` tokens."""
    for name in cache:
        cache[name] = cache[name][:, -budget:]


def grouped_weights(query: Tensor, keys: Tensor) -> Tensor:
    """(H, T, D) queries of the last T tokens, and (G, S, D) keys -> (H, T, S) weights."""
    keys = keys.repeat_interleave(len(query) // len(keys), dim=0)  # (H, S, D)
    scores = attention_scores(query, keys)
    scores = scores.masked_fill(~chunk_mask(query.size(1), keys.size(1)), -torch.inf)
    return scores.softmax(dim=-1)


def survivors(length: int, sinks: int, budget: int) -> Tensor:
    """The slots to keep out of `length`, in rising order: the sinks, and then the latest."""
    if length <= budget:
        return torch.arange(length)
    recent = budget - sinks
    return torch.cat([torch.arange(sinks), torch.arange(length - recent, length)])


def streaming_attention(
    x: Tensor, layer: Layer, config: Config, positions: Tensor, cache: LayerCache, sinks: int = 4, budget: int = 64
) -> Tensor:
    """StreamingLLM for the (T, C) new tokens -> (T, C). Slots take the place of `positions`, which is not used."""
    query = split_heads(x @ layer["q_proj"].T, config.n_heads)
    keys = append(cache, "key", split_heads(x @ layer["k_proj"].T, config.n_kv_heads))  # stored unrotated
    values = append(cache, "value", split_heads(x @ layer["v_proj"].T, config.n_kv_heads))

    slots = torch.arange(keys.size(1))
    rotated_query = rope(query, slots[-len(x) :], config.rope_base)
    rotated_keys = rope(keys, slots, config.rope_base)
    out = attend_grouped(rotated_query, rotated_keys, values)

    kept = survivors(len(slots), sinks, budget)
    cache["key"] = keys[:, kept]
    cache["value"] = values[:, kept]
    return join_heads(out) @ layer["o_proj"].T


def forward_at(
    model: Weights, ids: Tensor, positions: Tensor, caches: list[LayerCache], attention: Attention
) -> Tensor:
    """`cached_forward`, told the (T,) positions of the (T,) ids: after an eviction, the cache's length won't do."""
    config = model.config
    x = model.embedding[ids]
    for layer, cache in zip(model.layers, caches, strict=True):
        x = x + attention(rms_norm(x, layer["input_layernorm"], config.norm_eps), layer, config, positions, cache)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"], config.norm_eps), layer)
    return rms_norm(x, model.norm, config.norm_eps) @ model.head.T


def read_through_window(model: Weights, ids: Tensor, budget: int) -> Tensor:
    """Feed (T,) ids one at a time, keeping the latest `budget` tokens -> (T, vocab_size) logits."""
    caches: list[LayerCache] = [{} for _ in model.layers]
    logits = []
    for position, token in enumerate(ids.split(1)):
        logits.append(forward_at(model, token, torch.tensor([position]), caches, llama_attention))
        for cache in caches:
            keep_latest(cache, budget)
    return torch.cat(logits)
