"""Lesson 14: speculative decoding."""

from collections.abc import Callable

import torch
from torch import Tensor

from minigpt.course.solutions.kv_cache import cached_forward
from minigpt.course.weights import Attention, LayerCache, Weights


def lookup(text: list[int], n: int, count: int) -> list[int]:
    """Guess up to `count` tokens, from where the last `n` tokens of `text` last occurred before."""
    for start in reversed(range(len(text) - n)):
        if text[start : start + n] == text[-n:]:
            return text[start + n : start + n + count]
    return []


def accept_greedy(guesses: list[int], logits: Tensor) -> list[int]:
    """k guesses and (k + 1, vocab_size) logits -> from 1 to k + 1 tokens."""
    chosen = logits.argmax(dim=1).tolist()
    for index, guess in enumerate(guesses):
        if guess != chosen[index]:
            return chosen[: index + 1]
    return chosen


def truncate(caches: list[LayerCache], length: int) -> None:
    """Leave at most the first `length` tokens in every (..., S, D) tensor of every layer's cache."""
    for cache in caches:
        for name, stored in cache.items():
            cache[name] = stored[..., :length, :]


def speculate(
    model: Weights, prompt: list[int], count: int, attention: Attention, draft: Callable[[list[int]], list[int]]
) -> list[int]:
    """The `count` tokens that `generate` gives, in fewer passes. `draft(text)` guesses what follows the text."""
    caches: list[LayerCache] = [{} for _ in model.layers]
    text = list(prompt)
    cached_forward(model, torch.tensor(text[:-1]), caches, attention)
    while len(text) < len(prompt) + count:
        guesses = draft(text)
        logits = cached_forward(model, torch.tensor(text[-1:] + guesses), caches, attention)  # (k + 1, vocab_size)
        text += accept_greedy(guesses, logits)
        truncate(caches, len(text) - 1)  # the last token has not been fed yet
    return text[len(prompt) : len(prompt) + count]


def expected_speedup(rate: float, guesses: int, cost: float, share: float) -> float:
    """How many times as fast as plain decoding. The arguments are a, k, c and f."""
    tokens_if_guessing = sum(rate**power for power in range(guesses + 1))
    tokens_per_pass = share * tokens_if_guessing + (1 - share)
    cost_per_pass = share * cost + (1 - share)
    return tokens_per_pass / cost_per_pass


def residual(p: Tensor, q: Tensor) -> Tensor:
    """The (vocab_size,) distribution to draw from after a rejection."""
    owed = (p - q).clamp(min=0)
    return owed / owed.sum()


def accept_sampled(guesses: list[int], p: Tensor, q: Tensor) -> list[int]:
    """k guesses, drawn from the (k, vocab_size) q -> from 1 to k + 1 tokens that follow the (k + 1, vocab_size) p."""
    for index, guess in enumerate(guesses):
        if torch.rand(()) >= p[index, guess] / q[index, guess]:
            replacement = torch.multinomial(residual(p[index], q[index]), 1)
            return [*guesses[:index], int(replacement)]
    return [*guesses, int(torch.multinomial(p[-1], 1))]


def check_guesses(
    model: Weights, caches: list[LayerCache], text: list[int], guesses: list[int], attention: Attention
) -> list[int]:
    """The new tokens. The caches hold text[:-1] before, and all but the last of text + new tokens after."""
    logits = cached_forward(model, torch.tensor(text[-1:] + guesses), caches, attention)
    tokens = accept_greedy(guesses, logits)
    truncate(caches, len(text) + len(tokens) - 1)
    return tokens
