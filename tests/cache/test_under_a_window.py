"""On a model such as Mistral, whose every layer has a sliding window, no policy spends its budget on hidden tokens."""

from dataclasses import dataclass

import pytest
import torch

import minigpt
from helpers import assert_same, feed, tiny_model, tokens
from minigpt.lab.slow_cache import SlowCache

SCORED = ["snapkv", "h2o", "tova", "keynorm", "keydiff", "rkv", "expected", "kvzip", "random"]
WINDOW = 16
CHUNKS = [9, 9, 9, 9, 4, *[1] * 18, 5, 1]  # a prompt of 40, an answer longer than the window, and another turn


def logits_and_sizes(model, cache):
    cache.expect_prompt(40)
    passes = [(model(part, cache), cache.tokens_stored) for part in tokens(sum(CHUNKS)).split(CHUNKS, dim=1)]
    return torch.cat([logits for logits, _ in passes], dim=1), [size for _, size in passes]


@pytest.mark.parametrize("name", SCORED)
def test_a_budget_that_holds_all_visible_tokens_loses_nothing(name):
    model = tiny_model(sliding_window=WINDOW, n_layers=1)
    logits, sizes = logits_and_sizes(
        model, model.new_cache(name, budget=WINDOW - 1, every=1 if name == "rkv" else None)
    )
    assert_same(logits, model(tokens(sum(CHUNKS))))
    assert max(sizes[4:]) == WINDOW - 1  # what the full cache stores


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize("allocation", ["uniform", "pyramid", "adaptive"])
@pytest.mark.parametrize("evict", ["once", "turns"])
def test_a_smaller_budget_equals_the_slow_form_and_never_outgrows_the_window(name, allocation, evict):
    model = tiny_model(sliding_window=WINDOW)
    options = {"budget": 12, "allocation": allocation, "evict": evict}
    logits, sizes = logits_and_sizes(model, model.new_cache(name, **options))
    slow = SlowCache(model.new_cache(name, **options))
    slow.prompt_length = 40
    assert_same(logits, feed(model, tokens(sum(CHUNKS)), slow, CHUNKS))
    assert max(sizes[4:]) <= WINDOW - 1


@dataclass(frozen=True)
class EveryOther(minigpt.Policy):
    def keep(self, step):
        is_kept = (step.positions[0, 0] % 2 == 0) | (step.positions[0, 0] == step.call.stop - 1)
        return is_kept.nonzero().view(1, 1, -1)


def test_a_users_own_keep_holds_no_hidden_token_either():
    model = tiny_model(sliding_window=WINDOW, n_layers=1)
    model(tokens(41), cache := model.new_cache(EveryOther()))
    assert sorted(cache.stores[0].positions[0, 0].tolist()) == list(range(26, 41, 2))
