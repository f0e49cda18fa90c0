"""Project 1: a whole Llama in plain PyTorch, with a KV cache, GQA and MLA. See project_1_llama.md.

    minigpt course grade my_llama.py
    python my_llama.py "Why is the sky blue?"

Shapes: B sequences, T new tokens, S tokens so far, C model width, H query heads, G KV heads, D head width.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt import Config
from minigpt.course.weights import Layer, Weights, load_weights

PROJECT = "llama"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENT_NORM_EPS = 1e-6  # as in DeepSeek's models, whatever the other norms use


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """(..., C) -> (..., C)."""
    mean_square = x.square().mean(dim=-1, keepdim=True)
    return x * torch.rsqrt(mean_square + eps) * weight


def mlp(x: Tensor, layer: Layer) -> Tensor:
    """SwiGLU: (B, T, C) -> (B, T, C)."""
    gate = x @ layer["gate_proj"].T
    up = x @ layer["up_proj"].T
    return (F.silu(gate) * up) @ layer["down_proj"].T


def rope(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotate (..., T, D) queries or keys to their (T,) positions."""
    width = x.size(-1)
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = positions[:, None] * frequencies  # (T, D / 2)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal attention of the last T of S tokens: (B, H, T, D), (B, G, S, D) and (B, G, S, Dv) -> (B, H, T, Dv)."""
    batch, heads, new, width = query.shape
    kv_heads, total = keys.shape[1:3]

    # The queries of a group are stacked as rows, so that their KV head is read once and never copied.
    rows = query.reshape(batch, kv_heads, -1, width)  # (B, G, H / G × T, D)
    scores = (rows @ keys.mT * scale).view(batch, heads, new, total)

    query_positions = torch.arange(total - new, total)
    is_future = torch.arange(total)[None, :] > query_positions[:, None]  # (T, S)
    weights = scores.masked_fill(is_future, -torch.inf).softmax(dim=-1)

    out = weights.view(batch, kv_heads, -1, total) @ values
    return out.view(batch, heads, new, -1)


class KVCache:
    """What one layer remembers. `length` is the number of tokens so far, and there is room for `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.buffers: list[Tensor] = []  # made by the first `append`, which shows their shapes

    def append(self, *new: Tensor) -> list[Tensor]:
        """Store some (..., T, width) tensors, such as keys and values. Returns each one's (..., S, width) so far."""
        start = self.length
        stop = start + new[0].size(-2)
        if stop > self.capacity:
            raise ValueError(f"{stop} tokens don't fit a capacity of {self.capacity}; make a larger cache.")
        if not self.buffers:
            self.buffers = [each.new_empty(*each.shape[:-2], self.capacity, each.size(-1)) for each in new]
        for buffer, each in zip(self.buffers, new, strict=True):
            buffer[..., start:stop, :] = each
        self.length = stop
        return [buffer[..., :stop, :] for buffer in self.buffers]


def _new_positions(cache: KVCache, count: int) -> Tensor:
    return cache.length + torch.arange(count)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, H × D) -> (B, H, T, D)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    """(B, H, T, D) -> (B, T, H × D)."""
    return x.transpose(1, 2).flatten(2)


def grouped_attention(x: Tensor, layer: Layer, config: Config, cache: KVCache) -> Tensor:
    """MHA, GQA or MQA for the tokens that follow those in the cache: (B, T, C) -> (B, T, C)."""
    positions = _new_positions(cache, x.size(1))
    query = _split_heads(x @ layer["q_proj"].T, config.n_heads)  # (B, H, T, D)
    key = _split_heads(x @ layer["k_proj"].T, config.n_kv_heads)  # (B, G, T, D)
    value = _split_heads(x @ layer["v_proj"].T, config.n_kv_heads)

    query = rope(query, positions, config.rope_base)
    key = rope(key, positions, config.rope_base)  # a key is rotated once, and stored that way
    keys, values = cache.append(key, value)  # (B, G, S, D)

    out = attend(query, keys, values, config.head_dim**-0.5)
    return _join_heads(out) @ layer["o_proj"].T


def latent_attention(x: Tensor, layer: Layer, config: Config, cache: KVCache, absorbed: bool) -> Tensor:
    """MLA, in its absorbed or its expanded form: (B, T, C) -> (B, T, C)."""
    positions = _new_positions(cache, x.size(1))
    queries = _split_heads(x @ layer["q_proj"].T, config.n_heads)  # (B, H, T, K + R)
    content_query = queries[..., : config.key_dim]
    rope_query = rope(queries[..., config.key_dim :], positions, config.rope_base)

    compressed = (x @ layer["kv_a_proj_with_mqa"].T).unsqueeze(1)  # (B, 1, T, Dc + R): one head, which all share
    latent = rms_norm(compressed[..., : config.kv_latent_dim], layer["kv_a_layernorm"], LATENT_NORM_EPS)
    rope_key = rope(compressed[..., config.kv_latent_dim :], positions, config.rope_base)
    latents, rope_keys = cache.append(latent, rope_key)  # (B, 1, S, Dc) and (B, 1, S, R)

    up = layer["kv_b_proj"].unflatten(0, (config.n_heads, -1))
    key_up = up[:, : config.key_dim]  # U: (H, K, Dc)
    value_up = up[:, config.key_dim :]  # V: (H, Dv, Dc)

    scale = config.head_dim**-0.5  # the two forms compute the same scores, so they share it
    if absorbed:
        query = torch.cat([content_query @ key_up, rope_query], dim=-1)  # (B, H, T, Dc + R)
        keys = torch.cat([latents, rope_keys], dim=-1)
        mixed_latent = attend(query, keys, latents, scale)  # (B, H, T, Dc)
        out = mixed_latent @ value_up.mT
    else:
        query = torch.cat([content_query, rope_query], dim=-1)
        content_keys = latents @ key_up.mT  # (B, H, S, K)
        keys = torch.cat([content_keys, rope_keys.expand(-1, config.n_heads, -1, -1)], dim=-1)
        out = attend(query, keys, latents @ value_up.mT, scale)
    return _join_heads(out) @ layer["o_proj"].T


def forward(model: Weights, ids: Tensor, caches: list[KVCache]) -> Tensor:
    """(B, T) new token ids -> (B, T, vocab_size) logits. There is one cache for each layer."""
    config = model.config
    x = model.embedding[ids]  # (B, T, C)
    for layer, cache in zip(model.layers, caches, strict=True):
        normed = rms_norm(x, layer["input_layernorm"], config.norm_eps)
        if config.attention == "mla":
            # Absorbing widens every product with a key, which pays only when few queries read many keys.
            x = x + latent_attention(normed, layer, config, cache, absorbed=ids.size(1) == 1)
        else:
            x = x + grouped_attention(normed, layer, config, cache)
        normed = rms_norm(x, layer["post_attention_layernorm"], config.norm_eps)
        x = x + mlp(normed, layer)
    x = rms_norm(x, model.norm, config.norm_eps)
    return x @ model.head.T


def sample(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Draw one token for each row: (B, vocab_size) logits -> (B,) ids."""
    if temperature == 0:
        return logits.argmax(dim=-1)
    probabilities = (logits / temperature).softmax(dim=-1)
    ranked, tokens = probabilities.sort(dim=-1, descending=True)
    share_before = ranked.cumsum(dim=-1) - ranked
    nucleus = ranked.masked_fill(share_before >= top_p, 0)
    ranks = torch.multinomial(nucleus, 1)  # its weights need not add up to 1
    return tokens.gather(1, ranks)[:, 0]


def generate(
    model: Weights, prompt: list[int], max_new_tokens: int, temperature: float, top_p: float, chunk_size: int
) -> list[int]:
    """The tokens that follow the prompt, without the one that ends the text."""
    caches = [KVCache(len(prompt) + max_new_tokens) for _ in model.layers]
    *earlier_chunks, ids = torch.tensor([prompt]).split(chunk_size, dim=1)
    for chunk in earlier_chunks:
        forward(model, chunk, caches)

    tokens: list[int] = []
    for _ in range(max_new_tokens):
        logits = forward(model, ids, caches)
        token = int(sample(logits[:, -1], temperature, top_p))
        if token in model.config.eos_token_ids:
            break
        tokens.append(token)
        ids = torch.tensor([[token]])
    return tokens


def reply(model: Weights, text: str, max_new_tokens: int, temperature: float, top_p: float) -> str:
    """A chat model's answer to the text, or any other model's continuation of it."""
    tokenizer = model.tokenizer
    prompt = tokenizer.encode_chat(text) if tokenizer.chat_template else tokenizer.encode(text)
    tokens = generate(model, prompt, max_new_tokens, temperature, top_p, chunk_size=64)
    return tokenizer.decode(tokens)


def main(arguments: list[str] | None = None) -> None:
    """Print the reply that the command line asks for. Hand `arguments` to argparse's `parse_args`."""
    parser = argparse.ArgumentParser(description="Ask a Llama.")
    parser.add_argument("text", help="a question, or a text to continue")
    parser.add_argument("--model", default=CHAT_MODEL, help="a name from the zoo or the Hub, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0)
    options = parser.parse_args(arguments)

    model = load_weights(options.model)
    print(reply(model, options.text, options.max_new_tokens, options.temperature, options.top_p))


if __name__ == "__main__":
    main()
