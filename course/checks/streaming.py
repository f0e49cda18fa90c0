"""The checks of lesson 7: attention sinks and streaming."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minigpt.course.exercises import Exercise
from minigpt.course.hints import expect, expect_close, is_close
from minigpt.course.weights import Layer, LayerCache, Weights, load_weights, rotate


@Exercise
def keep_latest(answer: Callable[..., Any]) -> None:
    for length, budget in ((9, 4), (3, 5)):
        before = {"key": torch.randn(2, length, 6), "value": torch.randn(2, length, 6)}
        cache = {name: stored.clone() for name, stored in before.items()}
        answer(cache, budget)
        for name, stored in before.items():
            expect(name in cache, f'cache["{name}"] is gone. Shorten it, and leave it in the dict.')
            mistakes = {
                f'cache["{name}"] is unchanged. Assign the shorter tensor to it.': stored,
                "you kept the oldest tokens. The latest are at the end.": stored[:, :budget],
                "you cut the channels. The tokens are the middle dimension of (G, S, D).": stored[..., -budget:],
            }
            otherwise = f"of {length} tokens, a budget of {budget} should keep the last {min(length, budget)} in order."
            expect_close(cache[name], stored[:, -budget:], otherwise, mistakes)


@Exercise
def grouped_weights(answer: Callable[..., Any]) -> None:
    query, keys = torch.randn(6, 3, 8), torch.randn(2, 7, 8)
    scores = query @ keys[[0, 0, 0, 1, 1, 1]].mT / 8**0.5
    alternating = query @ keys[[0, 1, 0, 1, 0, 1]].mT / 8**0.5
    mask = torch.full((3, 7), -torch.inf).triu(5)
    mistakes = {
        "these are scores. A softmax over the keys turns them into weights.": scores + mask,
        "the queries see later tokens. Apply chunk_mask before the softmax.": scores.softmax(-1),
        "the scores are not divided by the square root of D.": (scores * 8**0.5 + mask).softmax(-1),
        "your query heads take turns among the KV heads. Neighbours should share one: use repeat_interleave.": (
            alternating + mask
        ).softmax(-1),
    }
    otherwise = "each row should be the softmax of one query's masked scores against the keys of its KV head."
    expect_close(answer(query, keys), (scores + mask).softmax(-1), otherwise, mistakes)


@Exercise
def survivors(answer: Callable[..., Any]) -> None:
    for length, sinks, budget in ((10, 2, 5), (6, 2, 5), (9, 0, 4), (5, 2, 5), (4, 2, 5), (1, 4, 8)):
        result = answer(length, sinks, budget)
        expect(isinstance(result, Tensor) and result.ndim == 1, "return the slots as a tensor of one dimension.")
        expect(result.dtype in (torch.int32, torch.int64), f"slots are integers, and yours are {result.dtype}.")
        slots = result.tolist()
        expected = [slot for slot in range(length) if slot < sinks or slot >= length - (budget - sinks)]
        if slots == expected:
            continue
        seen = f"survivors({length}, {sinks}, {budget}) should be {expected}, and yours is {slots}."
        expect(sorted(slots) != expected, f"{seen} Put the slots in rising order.")
        expect(length > budget, f"{seen} While the cache is within its budget, every slot stays, once.")
        expect(len(slots) != budget + sinks or not sinks, f"{seen} The sinks count towards the budget.")
        expect(slots != list(range(length - budget, length)), f"{seen} That is a plain window, with no sinks.")
        expect(False, seen)


@Exercise
def streaming_attention(answer: Callable[..., Any]) -> None:
    model = load_weights("gqa")
    layer = model.layers[0]
    sinks, budget = 2, 6
    x = torch.randn(12, model.config.d_model)
    cache: LayerCache = {}
    for start, stop in ((0, 4), *((token, token + 1) for token in range(4, 12))):
        out = answer(x[start:stop], layer, model.config, torch.arange(start, stop), cache, sinks=sinks, budget=budget)
        seen = [token for token in range(stop) if token < sinks or token >= start - (budget - sinks)]
        slots = list(range(len(seen)))
        expected = _attend(model, layer, x[seen], slots)[start - stop :]
        mistakes = {}
        if len(seen) > budget:
            too_few = seen[:sinks] + seen[sinks + 1 :]
            mistakes = {
                "you rotate by positions in the text. Number the cache's slots 0, 1, 2, ... and rotate by those.": (
                    _attend(model, layer, x[seen], seen)[-1:]
                ),
                "you evict before attending, so the query misses a token. Attend first.": (
                    _attend(model, layer, x[too_few], slots[:-1])[-1:]
                ),
            }
        otherwise = (
            f"with {start} tokens fed and {stop - start} new, the output is wrong. Each key should be rotated once, by "
            "its slot, and the queries by the last slots."
        )
        expect_close(out, expected, otherwise, mistakes, tolerance=1e-3)
        kept = [token for token in range(stop) if token < sinks or token >= stop - (budget - sinks)]
        _check_stored(cache, model, layer, x, kept)


@Exercise
def read_through_window(answer: Callable[..., Any]) -> None:
    model = load_weights("gqa")
    ids = torch.tensor(model.tokenizer.encode("To be, or not to be"))
    budget = 6
    with torch.no_grad():
        expected = model.package(ids[None], model.package.new_cache("window", budget=budget))[0]
        full = model.package(ids[None])[0]
    logits = answer(model, ids, budget)
    if isinstance(logits, Tensor) and logits.shape == expected.shape:
        expect(not is_close(logits, full, 1e-3), "these are the full cache's logits. The window must still evict.")
        for token in range(len(ids)):
            expect(
                is_close(logits[token], expected[token], 1e-3),
                f"with a budget of {budget}, the logits first go wrong at token {token}, counting from 0. "
                "What does that token receive, and what should it?",
            )
    expect_close(logits, expected, "the logits differ from those of the package's window.", tolerance=1e-3)


def _heads(model: Weights, x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.T).unflatten(1, (-1, model.config.head_dim)).transpose(0, 1)


def _attend(model: Weights, layer: Layer, x: Tensor, positions: list[int]) -> Tensor:
    """Causal attention over these tokens alone, with no cache: (S, C) -> (S, C)."""
    query = rotate(_heads(model, x, layer["q_proj"]), torch.tensor(positions), model.config)
    keys = rotate(_heads(model, x, layer["k_proj"]), torch.tensor(positions), model.config)
    values = _heads(model, x, layer["v_proj"])
    out = torch.nn.functional.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1) @ layer["o_proj"].T


def _check_stored(cache: LayerCache, model: Weights, layer: Layer, x: Tensor, kept: list[int]) -> None:
    for name, weight in (("key", "k_proj"), ("value", "v_proj")):
        expect(name in cache, f'nothing is stored under cache["{name}"].')
        count = cache[name].size(-2)
        expect(count == len(kept), f'cache["{name}"] holds {count} tokens, and should hold the {len(kept)} survivors.')
        expected = _heads(model, x[kept], layer[weight])
        rotated = rotate(expected, torch.arange(len(kept)), model.config)
        mistakes = {f"you store rotated {name}s. Slots change after an eviction, so store them unrotated.": rotated}
        otherwise = f'cache["{name}"] should hold tokens {kept}, unrotated and in that order.'
        expect_close(cache[name], expected, otherwise, mistakes, tolerance=1e-3)
