from functools import partial

import pytest
import torch

from minigpt.course.solutions import streaming
from minigpt.course.solutions.attention import attention_scores
from minigpt.course.solutions.kv_cache import cached_forward
from minigpt.course.solutions.rope import llama_attention
from minigpt.course.weights import load_weights
from wrong_answers import assert_checks_teach


def keep_oldest(cache, budget):
    cache.update({name: stored[:, :budget] for name, stored in cache.items()})


def cut_only_keys(cache, budget):
    cache["key"] = cache["key"][:, -budget:]


def unmasked_weights(query, keys):
    return attention_scores(query, keys.repeat_interleave(3, dim=0)).softmax(-1)


def always_evict(length, sinks, budget):
    return torch.cat([torch.arange(sinks), torch.arange(length - budget + sinks, length)])


def store_rotated(x, layer, config, positions, cache, sinks, budget):
    return llama_attention(x, layer, config, positions, cache)


def never_evict(x, layer, config, positions, cache, sinks, budget):
    return streaming.streaming_attention(x, layer, config, positions, cache, sinks, 1000)


def evict_first(x, layer, config, positions, cache, sinks, budget):
    for name, stored in cache.items():
        cache[name] = stored[:, streaming.survivors(stored.size(1), sinks, budget - 1)]
    return streaming.streaming_attention(x, layer, config, positions, cache, sinks, budget)


def stuck_positions(model, ids, budget):
    caches = [{} for _ in model.layers]
    logits = []
    for token in ids.split(1):
        logits.append(cached_forward(model, token, caches, llama_attention))
        for cache in caches:
            streaming.keep_latest(cache, budget)
    return torch.cat(logits)


def test_the_checks_name_typical_mistakes():
    wrong_answers = {
        "keep_latest": [(keep_oldest, "oldest"), (cut_only_keys, 'cache["value"] is unchanged')],
        "grouped_weights": [
            (unmasked_weights, "later tokens"),
            (lambda query, keys: streaming.grouped_weights(query, keys.repeat(3, 1, 1)), "take turns"),
        ],
        "survivors": [
            (lambda length, sinks, budget: streaming.survivors(length, sinks, budget + sinks), "count towards"),
            (lambda length, sinks, budget: streaming.survivors(length, 0, budget), "plain window"),
            (always_evict, "within its budget"),
        ],
        "streaming_attention": [
            (store_rotated, "store rotated keys"),
            (never_evict, "holds 7 tokens"),
            (evict_first, "evict before attending"),
        ],
        "read_through_window": [
            (stuck_positions, "wrong at token 7"),
            (lambda model, ids, budget: streaming.read_through_window(model, ids, 1000), "must still evict"),
        ],
    }
    assert_checks_teach("streaming", wrong_answers)


@pytest.mark.parametrize("length", [30, pytest.param(300, marks=pytest.mark.slow)])  # the model's context is 256
def test_the_students_streaming_matches_the_packages(length):
    model = load_weights("gqa", torch.float64)
    ids = torch.randint(model.config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    attention = partial(streaming.streaming_attention, sinks=3, budget=12)
    caches = [{} for _ in model.layers]
    logits = torch.cat([cached_forward(model, part, caches, attention) for part in (ids[:13], *ids[13:].split(1))])
    cache = model.package.new_cache("streaming", sinks=3, budget=12)
    with torch.no_grad():
        torch.testing.assert_close(logits, model.package(ids[None], cache)[0])
    assert sum(stored.nbytes for each in caches for stored in each.values()) == cache.nbytes
