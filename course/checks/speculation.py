"""The checks of lesson 14: speculative decoding."""

import math
import random
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.config import Config
from minigpt.course.exercises import Exercise
from minigpt.course.hints import expect, expect_close, is_close
from minigpt.course.solutions.kv_cache import cached_forward, generate, tokens_in
from minigpt.course.solutions.rope import llama_attention
from minigpt.course.weights import Layer, LayerCache, Weights, weights_of
from minigpt.data.tokenizer import Tokenizer
from minigpt.lab.conformance import sharp_model

Answer = Callable[..., Any]
VOCABULARY = 64
DRAWS = 1500
NOISE = 0.07  # over five standard deviations of a share of that many draws


@Exercise
def lookup(answer: Answer) -> None:
    pair, first, latest, others = torch.randperm(100)[:10].split([2, 3, 3, 2])
    a, b = pair.tolist()
    text = [a, b, *first.tolist(), a, b, *latest.tolist(), int(others[0]), b, int(others[1]), a, b]
    result = answer(list(text), 2, 3)
    expect(isinstance(result, list), "return a list of tokens.")
    expect(result != [], "the last tokens matched themselves, and nothing follows there. Start one place earlier.")
    expect(result != first.tolist(), "you took the first match. Take the latest.")
    expect(result[:2] != [a, b], "those begin with the match itself. Return what follows it.")
    expect(result != text[-3:], "only the last token matches there. All `n` must.")
    expect(result == latest.tolist(), "return the `count` tokens that follow the latest earlier match.")
    at_the_start = "a match may be at the very start, with fewer tokens after it."
    expect(answer(text[:7], 2, 9) == text[2:7], at_the_start)
    expect(answer(text[:4], 2, 3) == answer([a], 2, 3) == [], "with no earlier match, return an empty list.")


@Exercise
def accept_greedy(answer: Answer) -> None:
    *chosen, wrong = random.sample(range(VOCABULARY), 5)
    logits = torch.rand(4, VOCABULARY) + F.one_hot(torch.tensor(chosen), VOCABULARY)
    result = answer([chosen[0], wrong, chosen[2]], logits)
    expect(isinstance(result, list), "return a list of tokens.")
    expect(result != chosen[:1], "after the guesses that stand, add the target's own token.")
    expect(len(result) <= 2, "stop at the first rejection. What follows it continues the wrong text.")
    expect(result == chosen[:2], "keep the guesses that equal the argmax, and replace the first that does not.")
    expect(answer(chosen[:3], logits) == chosen, "when every guess stands, the last row gives one more token.")
    expect(answer([], logits[:1]) == chosen[:1], "with no guesses, return just the target's token.")


@Exercise
def truncate(answer: Answer) -> None:
    for length in (random.randint(3, 6), 9, 10):
        before = [{"key": torch.randn(2, 9, 12), "value": torch.randn(2, 9, 12)} for _ in range(3)]
        before.append({"latent": torch.randn(9, 12)})
        caches = [dict(cache) for cache in before]
        layers = list(caches)  # the caller may hold on to these very dicts
        try:
            answer(caches, length)
        except KeyError:
            expect(False, "a cache may hold other names than key and value, as MLA's does. Loop over its items.")
        if length < 9:
            is_cut = [tokens_in(cache) != 9 for cache in layers]
            expect(any(is_cut), "no cache has fewer tokens. Assign cache[name] a slice along the second-to-last axis.")
            expect(all(is_cut), "only some layers were cut. Every layer's cache holds the rejected guesses.")
        for cache, old in zip(layers, before, strict=True):
            for name, stored in old.items():
                mistakes = {
                    "you kept the last tokens. Keep the first.": stored[..., -length:, :],
                    "`length` is the number of tokens to keep, and not to drop.": stored[..., :-length, :],
                }
                expect_close(cache[name], stored[..., :length, :], "keep the first `length` tokens.", mistakes)


@Exercise
def speculate(answer: Answer) -> None:
    model = _tiny_model()
    prompt = random.choices(range(VOCABULARY), k=random.randint(4, 8))
    greedy = generate(model, prompt, 24, llama_attention)
    drafted_for: list[int] = []  # the length of the text at each call of the drafter
    passes: list[int] = []  # the first position of each

    def draft(text: list[int]) -> list[int]:
        """In turn: three guesses with the second wrong, none, three with the first wrong, and three right ones."""
        expect(text[: len(prompt)] == prompt, "give the drafter the whole text, with the prompt.")
        expect(text == (prompt + greedy)[: len(text)], "a wrong token got into the text. Add what accept_greedy gives.")
        standing = (1, None, 0, 3)[len(drafted_for) % 4]
        drafted_for.append(len(text))
        return [] if standing is None else _guesses(greedy[len(text) - len(prompt) :][:3], standing)

    def attention(x: Tensor, layer: Layer, config: Config, positions: Tensor, cache: LayerCache) -> Tensor:
        if layer is model.layers[0]:
            held = tokens_in(cache)
            if drafted_for and passes:
                expect(held > 0, "this pass began with empty caches. Keep one list of them for the whole loop.")
                _expect_all_but_the_last(held, drafted_for[-1], is_first_check=len(drafted_for) == 1)
            passes.append(held)
            expect(len(passes) < 30, "your loop does not end. Stop once the text has `count` new tokens.")
        return llama_attention(x, layer, config, positions, cache)

    given = list(prompt)
    result = answer(model, given, 14, attention, draft)  # the eighth check overshoots, to 16 tokens
    expect(given == prompt, "you changed the caller's prompt. Work on a copy.")
    expect(isinstance(result, list), "return a list of tokens.")
    expect(drafted_for, "you never called the drafter, so this is plain decoding.")
    expect(result[: len(prompt) + 14] != prompt + greedy[:14], "return only the new tokens, without the prompt.")
    expect(len(result) <= 14, "the last pass can give more tokens than are wanted. Return exactly `count`.")
    expect(result == greedy[:14], "the tokens differ from those of plain greedy decoding.")
    expect(len(passes) <= 9, "the tokens are right, but took too many passes. Check all the guesses in one.")


@Exercise
def expected_speedup(answer: Answer) -> None:
    rate = random.uniform(0.6, 0.9)
    guesses = random.randint(3, 6)
    cost = random.uniform(1.2, 1.8)
    tokens = (1 - rate ** (guesses + 1)) / (1 - rate)
    result = answer(rate, guesses, cost, 1.0)
    expect(isinstance(result, int | float), "return a number.")
    mistakes = {
        "that is the tokens per pass. Divide by what a pass costs.": tokens,
        "a guess counts only if all the earlier ones stood, so the i-th has probability a**i.": (
            (1 + guesses * rate) / cost
        ),
        "k guesses give up to k + 1 tokens. Your sum stops one term early.": (tokens - rate**guesses) / cost,
    }
    for hint, wrong in mistakes.items():
        expect(not math.isclose(result, wrong), hint)
    expect(math.isclose(result, tokens / cost), "when every pass has guesses, the speed-up is its tokens over c.")

    share = random.uniform(0.3, 0.7)
    result = answer(rate, guesses, cost, share)
    averaged = share * tokens / cost + 1 - share
    expect(not math.isclose(result, averaged), "you averaged two speed-ups. Average the tokens and the costs apart.")
    expected = (share * tokens + 1 - share) / (share * cost + 1 - share)
    expect(math.isclose(result, expected), "a pass with no guesses gives one token, and costs 1.")
    try:
        result = answer(1.0, guesses, cost, 1.0)
    except ZeroDivisionError:
        result = math.nan
    expect(math.isclose(result, (guesses + 1) / cost), "with a = 1, every guess stands. Add up the powers one by one.")


@Exercise
def residual(answer: Answer) -> None:
    p = (torch.tensor([3.0, 2, 0, 0]) + torch.rand(4)).softmax(dim=0)
    q = (torch.tensor([0.0, 0, 2, 3]) + torch.rand(4)).softmax(dim=0)
    owed = p - p.minimum(q)
    mistakes = {
        "that adds up to less than 1. Divide by its sum.": owed,
        "that is where q exceeds p. We need what p is still owed.": (q - p.minimum(q)) / owed.sum(),
        "a token that was proposed too often is owed nothing. Clamp at 0, and don't take |p - q|.": (
            F.normalize((p - q).abs(), p=1, dim=0)
        ),
    }
    expect_close(answer(p.clone(), q.clone()), owed / owed.sum(), "clamp p - q at 0, and normalise.", mistakes)


@Exercise
def accept_sampled(answer: Answer) -> None:
    # If p and q are certain of a token, the outcome is certain too.
    *chosen, wrong = random.sample(range(VOCABULARY), 5)
    certain = F.one_hot(torch.tensor([*chosen, wrong]), VOCABULARY).float()
    result = answer([chosen[0], wrong, chosen[2]], certain[:4], certain[[0, 4, 2]])
    expect(isinstance(result, list), "return a list of tokens.")
    expect(wrong not in result, "you accepted a guess whose p is 0. Compare torch.rand(()) with p / q.")
    expect(len(result) <= 2, "stop at the first rejection. What follows it continues the wrong text.")
    expect(result == chosen[:2], "keep the guesses before the rejected one, and draw its replacement at the same row.")
    result = answer(chosen[:3], certain[:4], certain[:3])
    expect(result == chosen, "when every guess stands, draw one more token from the last row of p.")

    order = torch.randperm(3)
    p = torch.tensor([[0.5, 0.3, 0.2], [0.4, 0.3, 0.3]])[:, order]
    q = torch.tensor([[0.1, 0.3, 0.6]])[:, order]
    guesses = torch.multinomial(q[0], DRAWS, replacement=True).tolist()
    results = [answer([guess], p, q) for guess in guesses]
    shares = torch.tensor([int(each[0]) for each in results]).bincount(minlength=3) / DRAWS
    from_p = p[0].minimum(q[0]) + 0.4 * p[0]
    expect(not is_close(shares, from_p, NOISE), "after a rejection, draw from the residual, not p.")
    expect(is_close(shares, p[0], NOISE), "the tokens are not distributed as p. Accept with probability min(1, p / q).")
    extra_tokens = {int(each[1]) for each in results if len(each) == 2}
    expect(len(extra_tokens) == 3, "the token after the last guess must be drawn from p, and not be its argmax.")


@Exercise
def check_guesses(answer: Answer) -> None:
    model = _tiny_model()
    text = random.choices(range(VOCABULARY), k=4)
    greedy = generate(model, text, 5, llama_attention)
    for standing in (4, 2, 0):
        caches: list[LayerCache] = [{} for _ in model.layers]
        cached_forward(model, torch.tensor(text[:-1]), caches, llama_attention)
        tokens = answer(model, caches, list(text), _guesses(greedy[:4], standing), llama_attention)
        expect(tokens == greedy[: standing + 1], "the tokens were right as they were.")
        _expect_all_but_the_last(tokens_in(caches[0]), len(text) + len(tokens))


def _tiny_model() -> Weights:
    return weights_of(sharp_model("gqa", 48, n_layers=1), cast(Tokenizer, None))  # the checks need no tokenizer


def _guesses(right: list[int], standing: int) -> list[int]:
    return [(token + 1) % VOCABULARY if index == standing else token for index, token in enumerate(right)]


def _expect_all_but_the_last(held: int, text_length: int, is_first_check: bool = False) -> None:
    if is_first_check:
        expect(held < text_length, "the prompt's last token is fed twice. Leave it out of the prefill.")
    expect(held < text_length, "a rejected guess is still in the cache. The target's own token was never fed, was it?")
    expect(held == text_length - 1, "you forgot too much. The cache must keep every token of the text but the last.")
