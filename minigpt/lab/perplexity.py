"""Perplexity of a text, read through the cache that is being studied."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from minigpt.cache.cache import Cache
from minigpt.errors import require, require_ids, require_integer
from minigpt.lab.trials import Trial, perplexity_of, score_text
from minigpt.model import Model
from minigpt.report.terminal import with_progress
from minigpt.serving.generation import prefill
from minigpt.serving.request import require_request

CHUNK = 128
PROMPT_SHARE = 0.75


@dataclass(frozen=True)
class PerplexityResult:
    perplexity: float
    loss: float  # nats per token
    losses: list[float]  # of each scored token; the first is at position `prompt_tokens`
    prompt_tokens: int
    cache_bytes: int  # at the end of the first window, like the next two
    tokens_stored: float
    tokens_read: float
    kl_from_full: float | None  # KL(full cache ‖ this one), in nats per token
    window_length: int  # the most tokens that went through one cache


def perplexity(
    model: Model,
    ids: Sequence[int],
    cache: Cache | None = None,
    *,
    prompt_tokens: int | None = None,
    kl: bool = False,
    progress: bool = False,
    window_length: int | None = None,
) -> PerplexityResult:
    """Score the tokens after the prompt. By default that is one token, or 3/4 of a window if the method needs a prompt.

    The text is read in windows, which by default are as long as the cache allows. Each starts on an empty cache, and
    its prompt is the end of the window before it, so every token after the first prompt is scored once.
    """
    cache = model.new_cache() if cache is None else cache
    require_request(model, [ids[:2] if isinstance(ids, Sequence) else ids], cache)
    require_integer("window_length", window_length, low=2)
    window = min(len(ids), window_length or cache.context or len(ids))
    _check_text(model, ids, window, cache, kl)
    if prompt_tokens is None:
        prompt_tokens = int(PROMPT_SHARE * window) if cache.needs_prompt else 1
    require_integer("prompt_tokens", prompt_tokens, high=window - 1)

    start_ids = model.tokenizer.start_ids if model.tokenizer else []
    starts = range(0, len(ids) - prompt_tokens, window - prompt_tokens)
    losses = []
    divergences = []
    for start in with_progress(starts, "Windows", progress and len(starts) > 1, 20):
        own_ids = list(ids[start : start + window])
        if [ids[0]] == start_ids:  # a model that was trained with a start token does badly without one
            own_ids[0] = ids[0]
        cache.rewind(cache.seen)
        trial = _score_window(model, own_ids, prompt_tokens, cache, kl, progress and len(starts) == 1)
        losses += trial.losses
        divergences += trial.divergences
        if start == 0:  # the last window may be a short one
            sizes = cache.nbytes, cache.tokens_stored, cache.tokens_read

    loss = fmean(losses)
    kl_from_full = fmean(divergences) if kl else None
    return PerplexityResult(perplexity_of(loss), loss, losses, prompt_tokens, *sizes, kl_from_full, window)


def scoring_chunk(cache: Cache) -> int:
    """A method whose results depend on the chunk size is measured as it generates: one token at a time."""
    can_take_chunks = cache.chunk_invariant and cache.store_choice.capacity is None
    return min(CHUNK, cache.chunk_size) if can_take_chunks else 1


def _score_window(model: Model, ids: list[int], prompt_tokens: int, cache: Cache, kl: bool, progress: bool) -> Trial:
    caches = [model.new_cache(), cache] if kl else [cache]
    for each in caches:
        each.expect_prompt(prompt_tokens)
    logits = torch.stack([prefill(model, ids[:prompt_tokens], each) for each in caches])
    return score_text(model, ids[prompt_tokens:], logits, caches, scoring_chunk(cache), progress)[-1]


def _check_text(model: Model, ids: Sequence[int], window: int, cache: Cache, kl: bool) -> None:
    require(cache.seen == 0, "Perplexity needs an empty cache; make a new one.")
    require(len(ids) >= 2, f"Perplexity needs at least 2 tokens, and got {len(ids)}; give a longer text.")
    is_in_context = window <= (cache.context or window)
    require(is_in_context, f"A window has {window} tokens, and the context is {cache.context}; lower --window-length.")
    require_request(model, [ids[:window]], cache)
    require_ids(ids, model.config.vocab_size)
    if kl:
        longest = model.config.max_seq_len
        require(
            window <= longest, f"KL needs the full cache, whose context is {longest}; give that as --window-length."
        )
        require_request(model, [ids[:window]], model.new_cache())
