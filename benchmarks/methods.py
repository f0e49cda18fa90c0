"""What each cache method gives in one pool of fixed bytes: tokens a second, requests held, and needles found.

Each method gets a new engine, whose pool is just large enough for the requests under the full cache. Requests share no
pages. Only one engine exists at a time, so the methods are timed minutes apart, and their ratios need a quiet machine.

Tokens a second  Every request is prefilled first. After one step to warm up, whole steps of the engine are timed, with
                 their scheduling, eviction and sampling. All requests decode in each, and an end token stops none.
Requests held    This is computed, and no more requests run than were asked for. The most pages in use after any
                 decoding step give the pages per request. The figure is how many such requests fit in the fullest pool,
                 where the last also needs room to prefill. It is lowered if bytes outside the pool would not fit.
Stored by each   The mean of `cache.nbytes` over the requests, at its peak while decoding.
Needles          Each prompt is a sample of the sweep's `needle` task, and the timed tokens begin with its answer. The
                 question is part of the prompt, so it comes before compression.
"""

import gc
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from time import perf_counter
from typing import Any

from minigpt.benchmarks.inference import require_whole_periods
from minigpt.benchmarks.timing import race
from minigpt.cache.pool import PAGE_SIZE, Pool
from minigpt.cache.store import pages_for
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import RunError, require
from minigpt.lab import intervals
from minigpt.lab.entrants import Entrant, entrants_of
from minigpt.lab.tasks import NEEDLE, TOKENS_PER_VALUE, Sample, SampleMaker
from minigpt.model import Model
from minigpt.serving.engine import Engine
from minigpt.serving.engine_pages import EngineRequest
from minigpt.system.machine import dtype_name, synchronize

WARM_UP_STEPS = 1  # the first step of a batch may compile a kernel, or capture a graph


@dataclass
class Served:
    """What one engine did with all the requests."""

    tokens_per_second: float
    requests_held: int
    cache_bytes: int  # of one request, as a mean at the step where they stored most
    answers: list[list[int]]


def needle_samples(tokenizer: Tokenizer, text: str, count: int, length: int) -> list[Sample]:
    """Prompts of `length` tokens that end with the question; or plain passages, if the tokenizer can't spell one."""
    if not tokenizer.can_spell(NEEDLE.format(key="", value=string.digits) + "?"):
        passages = SampleMaker(tokenizer, text, length, seed=0)
        return [passages.of_text(number) for number in range(count)]
    maker = SampleMaker(tokenizer, text, length + TOKENS_PER_VALUE, seed=0)  # its length includes the answer
    return [maker.with_needles("needle", number) for number in range(count)]


def bench_methods(
    model: Model, samples: Sequence[Sample], methods: Sequence[str], budget: int, tokens: int, repeats: int, fast: bool
) -> dict[str, Any]:
    """One row for the full cache, and one for each method. The pool is just large enough for the full cache."""
    config = model.config
    prompts = [sample.context + sample.following for sample in samples]
    length = max(map(len, prompts))
    final_length = length + WARM_UP_STEPS + tokens
    _check_model(model, final_length)
    pages = len(prompts) * pages_for(config.slots_between(0, final_length), PAGE_SIZE)
    entrants = [each for each in entrants_of(model, methods, [budget]) if each.name in ("full", *methods)]
    for entrant in entrants:
        require_whole_periods(entrant.new_cache(model), tokens)

    served = {}

    def rate(entrant: Entrant) -> float:
        served[entrant.name] = _serve(_new_engine(model, entrant, pages, len(prompts), fast), prompts, tokens)
        gc.collect()  # so that this pool is freed before the next is made
        return served[entrant.name].tokens_per_second

    rows = race({each.name: partial(rate, each) for each in entrants}, repeats, warm_up=False, label="Methods")
    for row, entrant in zip(rows, entrants, strict=True):
        result = served[entrant.name]
        row |= {"budget": entrant.budget, "requests_held": result.requests_held, "cache_bytes": result.cache_bytes}
        row |= _needles(model, samples, result.answers)
    return {
        "model": model.name,
        "dtype": dtype_name(model.dtype),
        "fast": fast,
        "requests": len(prompts),
        "length": length,
        "tokens": tokens,
        "budget": budget,
        "pool_bytes": _pool_bytes(model, pages),
        "rows": rows,
    }


def _new_engine(model: Model, entrant: Entrant, pages: int, requests: int, fast: bool) -> Engine:
    cache = entrant.new_cache(model)
    of_codec = {name: value for name, value in entrant.options.items() if name.startswith("kv_")}
    sizes = {"tokens_per_step": max(cache.chunk_size, requests), "chunk_size": cache.chunk_size}
    return Engine(model, pages, PAGE_SIZE, fast=fast, cache=cache.policy, **sizes, **of_codec)


def _serve(engine: Engine, prompts: Sequence[list[int]], tokens: int) -> Served:
    """Prefill every request, and then time `tokens` whole steps of the engine, in each of which all of them decode."""
    requests = []
    for ids in prompts:
        engine.add(ids, 1 + WARM_UP_STEPS + tokens, temperature=0)
        request = engine.waiting[-1]
        request.watcher.end_tokens = ()  # an end token doesn't end a benchmark
        request.shares_pages = False  # or the full cache alone would share the pages of the chat template
        to_prefill = engine.pages.most_added(request, 1, engine.tokens_per_step)
        while not request.answer:
            engine.step()
        requests.append(engine.running.pop())  # it keeps its pages, and waits for the others
    engine.running.extend(requests)

    pools = Counter(engine.pages.pools.values())  # and how many layers each serves
    for pool in pools:  # a pool grows by copying itself, which must not happen in a timed step
        pool.release(pool.allocate((pool.limit or 0) - pool.pages_in_use))
    most_pages = dict.fromkeys(pools, 0)
    times = []

    def note_step(work: Sequence[tuple[EngineRequest, int]]) -> None:
        """The engine calls this before finished requests give their pages back."""
        if len(work) < len(requests):
            raise RunError("The requests outgrew the pool under one method; lower --budget.")
        for pool in pools:
            most_pages[pool] = max(most_pages[pool], pool.pages_in_use)
        synchronize(engine.model.device)
        times.append(perf_counter())

    engine.peak_cache_bytes = 0  # forget the prefills
    engine.observers.append(note_step)
    answers = list(engine.run().values())
    seconds = times[-1] - times[WARM_UP_STEPS - 1]
    pages_each = {pool: most / pools[pool] / len(requests) for pool, most in most_pages.items()}  # in one layer
    held = min(_requests_held(engine, pool, pages_each[pool], to_prefill) for pool in pools)
    bytes_each = engine.peak_cache_bytes // len(requests)
    by_bytes = _pool_bytes(engine.model, engine.pages.limit) // bytes_each  # these count what lies outside the pool too
    return Served(len(requests) * tokens / seconds, max(1, min(held, by_bytes)), bytes_each, answers)


def _pool_bytes(model: Model, pages: int) -> int:
    return pages * PAGE_SIZE * model.config.values_per_token * model.dtype.itemsize


def _requests_held(engine: Engine, pool: Pool, pages_each: float, to_prefill: int) -> int:
    """How many requests fit in this pool. The last to come needs room for its prompt before it can evict."""
    config = engine.model.config
    sets = engine.pages.sets
    pool_bytes = engine.pages.limit * PAGE_SIZE * config.values_per_layer * engine.model.dtype.itemsize
    pages = pool_bytes // (PAGE_SIZE * pool.bytes_per_slot)  # a codec's pages are smaller
    of_newcomer = max(pages_each, sets * pages_for(config.slots_between(0, to_prefill), PAGE_SIZE))
    return 1 + int((pages - of_newcomer) / pages_each)


def _needles(model: Model, samples: Sequence[Sample], answers: Sequence[list[int]]) -> dict[str, float | None]:
    """As in a sweep, an answer ends at an end token, or after the tokens that its task allows."""
    names = ("needles", "needles_low", "needles_high")
    if not samples[0].references:
        return dict.fromkeys(names)
    scores = []
    for sample, answer in zip(samples, answers, strict=True):
        ids = takewhile(lambda token: token not in model.config.eos_token_ids, answer[: sample.answer_tokens])
        scores.append(sample.score(model.tokenizer.decode_continuation(list(ids))))
    return dict(zip(names, intervals.of_shares(scores), strict=True))


def _check_model(model: Model, final_length: int) -> None:
    config = model.config
    require(config.values_per_token, "This model stores no keys and values, so it has no pool; choose another.")
    require(
        final_length <= config.max_seq_len,
        f"A request grows to {final_length:,} tokens and the context is {config.max_seq_len:,}; lower --length or "
        "--tokens.",
    )
