"""Generation has two phases. Prefill runs the whole prompt. Decoding then feeds each sampled token back in."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from minigpt.cache.cache import Cache
from minigpt.errors import require
from minigpt.generation.fast import compile_decoding, require_compilable
from minigpt.generation.requests import require_request, require_token_count, warn_about_prompt
from minigpt.generation.sampling import Sampler, seeds_for
from minigpt.generation.steps import GenerationStep, StepMeter, why_stop
from minigpt.model import Model


def prefill(model: Model, ids: Sequence[int], cache: Cache) -> Tensor:
    """Feed a list of token ids into the cache. Gives the logits for the token that follows them: (vocab_size,)."""
    require_request(model, [ids], cache)
    if cache.seen == 0:
        if cache.prompt_length < len(ids):  # a longer prompt may have been announced already
            cache.expect_prompt(len(ids))
        warn_about_prompt(cache)
    return _feed_in_chunks(model, torch.tensor([list(ids)], device=model.device), cache)[0]


def _feed_in_chunks(model: Model, ids: Tensor, cache: Cache) -> Tensor:
    """A long prompt goes in a chunk at a time, so that its activations stay small. Gives (B, vocab_size)."""
    seen_before = cache.seen
    try:
        while ids.size(1) > 0:
            size = cache.next_chunk_size()
            logits = model(ids[:, :size], cache, last_only=True)
            ids = ids[:, size:]
        return logits[:, -1]
    except BaseException:  # such as Ctrl-C between two chunks
        cache.distrust_unless_at(seen_before)
        raise


def generate(
    model: Model,
    ids: Sequence[int],
    max_new_tokens: int = 100,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    cache: Cache | None = None,
    fast: bool = False,
) -> Iterator[GenerationStep]:
    """Yield one step for each token that follows `ids`.

    A cache that was used before is continued. It has not been fed its last sampled token, so begin `ids` with that.
    If generation is interrupted in the middle of a step, the cache is refused from then on.
    With `fast`, decoding runs on faster kernels, which are compiled the first time; see fast.py.
    """
    sample = Sampler(temperature, top_k, top_p, min_p, seed, model.config.tokenizer_size)
    cache = model.new_cache() if cache is None else cache
    require_token_count(max_new_tokens)
    require_request(model, [ids], cache)  # here, because a generator would raise only once it is run
    if fast:
        require_compilable(model)
    return _guarded(_steps(model, ids, max_new_tokens, sample, cache, fast), cache)


def _steps(
    model: Model, ids: Sequence[int], max_new_tokens: int, sample: Sampler, cache: Cache, fast: bool
) -> Iterator[GenerationStep]:
    meter = StepMeter(model.config, cache, max_new_tokens)
    if cache.seen == 0:
        cache.expect_prompt(len(ids))
    logits = prefill(model, ids, cache)
    forward: Callable[[Tensor, Cache], Tensor] = model
    if fast and max_new_tokens > 1:
        with meter.paused():
            forward = compile_decoding(model, cache)

    while True:
        token = sample(logits)
        step = meter.describe(token, logits)
        yield step
        if step.stop:
            return
        meter.restart()
        logits = forward(torch.tensor([[token]], device=model.device), cache)[0, -1]


def _guarded(steps: Iterator[GenerationStep], cache: Cache) -> Iterator[GenerationStep]:
    """If Ctrl-C comes after a token was fed and before its step is handed over, its owner would feed it twice."""
    seen_at_last_step = cache.seen
    try:
        for step in steps:
            yield step
            seen_at_last_step = cache.seen
    except GeneratorExit:  # the caller stopped asking, which is safe
        raise
    except BaseException:
        cache.distrust_unless_at(seen_at_last_step)
        raise


def generate_batch(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 100,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    cache: Cache | None = None,
) -> list[list[int]]:
    """The new tokens of several prompts of any lengths, decoded together. All stop when one fills the cache.

    With a `seed`, a prompt gets the tokens that `generate` gives it. If it occurs again, it gets other samples.
    """
    cache = model.new_cache() if cache is None else cache
    require_token_count(max_new_tokens)
    require_request(model, prompts, cache)
    require(cache.seen == 0, "A batch needs an empty cache; make a new one.")

    seeds = seeds_for(prompts, seed)
    samplers = [Sampler(temperature, top_k, top_p, min_p, each, model.config.tokenizer_size) for each in seeds]

    length = max(map(len, prompts))
    padding = [length - len(prompt) for prompt in prompts]
    cache.expect_prompt(length, padding)
    warn_about_prompt(cache)
    padded = [[0] * columns + list(prompt) for columns, prompt in zip(padding, prompts, strict=True)]
    logits = _feed_in_chunks(model, torch.tensor(padded, device=model.device), cache)  # (B, vocab_size)

    answers: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))
    for count in range(1, max_new_tokens + 1):
        is_full = cache.is_full
        for row in sorted(running):
            token = samplers[row](logits[row])
            answers[row].append(token)
            if why_stop(token, model.config, count == max_new_tokens, is_full):
                running.remove(row)
        if not running:
            break
        last_tokens = torch.tensor([answer[-1:] for answer in answers], device=model.device)  # (B, 1)
        logits = model(last_tokens, cache)[:, -1]
    return answers
