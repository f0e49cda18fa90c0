"""The checks of lesson 5. They rotate by multiplying complex numbers, which the lesson never does."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minigpt.config import RopeScaling
from minigpt.course.checks.gqa import CHUNKS, CONFIG, expect_attention
from minigpt.course.exercises import Exercise
from minigpt.course.hints import expect, expect_close
from minigpt.course.weights import Attention, LayerCache, Weights, load_weights, rotate
from minigpt.data.tokenizer import Tokenizer


@Exercise
def rotate_pair(answer: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    a, b, angle = torch.randn(3, 5)
    actual = answer(a.clone(), b.clone(), angle)
    is_pair = isinstance(actual, tuple | list | Tensor) and len(actual) == 2
    expect(is_pair and all(isinstance(each, Tensor) for each in actual), "return two tensors: the new a and the new b.")
    expect(actual[0].shape == actual[1].shape == a.shape, "each of the two results should have the shape of `a`.")
    expected = _turn(a, b, angle)
    mistakes = {
        "that turns clockwise. The minus sign belongs in the new a.": _turn(a, b, -angle),
        "the angle is in radians already, and you treated it as degrees.": _turn(a, b, angle.deg2rad()),
        "the new b was computed from the new a. Compute both from the old values.": (
            torch.stack([expected[0], expected[0] * angle.sin() + b * angle.cos()])
        ),
        "the new a needs a minus sign. Without it the point's length changes.": (
            torch.stack([a * angle.cos() + b * angle.sin(), expected[1]])
        ),
    }
    otherwise = "that is not the rotation. Try (1, 0) and (0, 1) with an angle of 0.52, as in the worked example."
    expect_close(torch.stack(list(actual)), expected, otherwise, mistakes)


@Exercise
def rope_angles(answer: Callable[[Tensor, int, float], Tensor]) -> None:
    positions = torch.tensor([3, 4, 9])
    for width, base in ((8, 100.0), (12, 5000.0)):
        expected = _angles(positions, width, base)
        mistakes = {
            "your frequencies rise from pair to pair. The exponent is negative.": _angles(positions, width, 1 / base),
            "your exponent is -i/D, and should be -2i/D.": _angles(positions, width, base**0.5),
            "you counted from 0. Use the `positions` given.": _angles(torch.arange(3), width, base),
            "your base is always 10,000. Use the `base` given.": _angles(positions, width, 10_000),
            "your rows are pairs. They should be positions: (T, D/2).": expected.T,
        }
        otherwise = "the entry in row t and column i should be positions[t] times base ** (-2i / width)."
        expect_close(answer(positions, width, base), expected, otherwise, mistakes)


@Exercise
def rope(answer: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    positions = torch.tensor([3, 4, 9])
    for shape in ((2, 3, 8), (3, 12), (2, 5, 3, 8)):
        x = torch.randn(shape)
        expected = complex_rope(x, positions, 100)
        given = x.clone()
        actual = answer(given, positions, 100.0)
        mistakes = {
            "you paired neighbouring channels. Channel i goes with channel i + D/2.": (
                _interleave(complex_rope(_halves(x), positions, 100))
            ),
            "the pairs are right, but you interleaved the results. Put the halves side by side.": _interleave(expected),
            "your pairs turn clockwise. Check the signs of the sines.": complex_rope(x, -positions, 100),
            "you counted from 0. Use the `positions` given.": complex_rope(x, torch.arange(3), 100),
            "your base is always 10,000. Use the `base` given.": complex_rope(x, positions, 10_000),
        }
        otherwise = "channels i and i + D/2 of token t should be rotated together, by the angle in row t and column i."
        expect_close(actual, expected, otherwise, mistakes)
        expect(actual.dtype == x.dtype, f"the numbers are right, but they are {actual.dtype}. Use `.to(x.dtype)`.")
        expect(torch.equal(given, x), "the result is right, but you changed `x` itself. Return a new tensor.")


@Exercise
def llama_attention(answer: Attention) -> None:
    # Only the package's `rotate` reads rope_scaling, so this setting shows whether an answer still calls it.
    config = replace(CONFIG, rope_scaling=RopeScaling(kind="linear", factor=2))
    wrong_marks = {
        "this still uses the package's `rotate`. Call your own `rope`.": partial(rotate, config=config),
        "your base is always 10,000. Models differ, so use `config.rope_base`.": partial(complex_rope, base=10_000),
    }
    expect_attention(answer, config, partial(complex_rope, base=config.rope_base), wrong_marks)


@Exercise
def to_halves(answer: Callable[[Tensor], Tensor]) -> None:
    for shape in ((8,), (2, 3, 12)):
        x = torch.randn(shape)
        mistakes = {
            "that is the opposite conversion, from halves to neighbours.": _interleave(x),
            "the odd channels come first, and the even ones should.": _halves(x).roll(shape[-1] // 2, dims=-1),
            "the channels are still in their old order.": x,
        }
        otherwise = "with D = 8, the last dimension should come out in the order 0, 2, 4, 6, 1, 3, 5, 7."
        expect_close(answer(x), _halves(x), otherwise, mistakes)


@Exercise
def store_keys(answer: Callable[[LayerCache, Tensor, Tensor, float], Tensor]) -> None:
    positions = torch.arange(sum(CHUNKS))
    keys = torch.randn(2, len(positions), 8)
    cache: LayerCache = {}
    for chunk in positions.split(list(CHUNKS)):
        seen = positions[: int(chunk[-1]) + 1]
        is_old = seen < chunk[0]
        mistakes = {
            "the new key is right, but the older keys have changed since the call before.": (
                complex_rope(keys[:, seen], torch.where(is_old, 2 * seen, seen), 100)
            ),
            "the older keys are right, but the new key is not rotated to its position.": (
                complex_rope(keys[:, seen], torch.where(is_old, seen, 0), 100)
            ),
            "only the new keys came back. Return the cached ones too.": complex_rope(keys[:, chunk], chunk, 100),
        }
        actual = answer(cache, keys[:, chunk], chunk, 100.0)
        otherwise = "every key that comes back should have been rotated exactly once, to its own position."
        expect_close(actual, complex_rope(keys[:, seen], seen, 100), otherwise, mistakes if chunk[0] else None)


@Exercise
def chat(answer: Callable[[Weights, str, int], str]) -> None:
    zoo = load_weights("gqa")
    question = random.choice(["Who is there?", "What news, my lord?", "Where is the king?"])
    tokens = _greedy(zoo, _ChatTokenizer(zoo.tokenizer).encode_chat(question), 12)
    end = next(token for index, token in enumerate(tokens) if index > 1 and token not in tokens[:index])
    length = tokens.index(end)
    unused = next(token for token in range(zoo.config.vocab_size) if token not in tokens)

    def ask(eos_token_ids: tuple[int, ...], count: int) -> str:
        tokenizer: Any = _ChatTokenizer(zoo.tokenizer)
        model = replace(zoo, config=replace(zoo.config, eos_token_ids=eos_token_ids), tokenizer=tokenizer)
        text = answer(model, question, count)
        expect(isinstance(text, str), f"return the answer as a string; yours is a {type(text).__name__}.")
        expect(tokenizer.has_marked_a_turn, "encode the question with `encode_chat`, which adds the marks of a turn.")
        return text

    decode = zoo.tokenizer.decode
    text = ask((unused,), 5)
    expect(question not in text, "return only the answer, without the question.")
    expect(text == decode(tokens[:5]), "if the model does not end its turn, return the text of all `count` tokens.")
    text = ask((unused, end), 12)
    expect(text != decode(tokens), "stop at the first token that is any of `model.config.eos_token_ids`.")
    expect(text != decode(tokens[: length + 1]), "the token that ends the turn is no part of the answer.")
    expect(text == decode(tokens[:length]), "leave out the token that ends the turn, and everything after it.")


class _ChatTokenizer:
    """The zoo's models have no chat template, so this gives one the turns of a play."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encode = tokenizer.encode
        self.decode = tokenizer.decode
        self.has_marked_a_turn = False

    def encode_chat(self, question: str) -> list[int]:
        self.has_marked_a_turn = True
        return self.encode(f"ROMEO:\n{question}\n\nJULIET:\n")


@torch.no_grad()
def _greedy(model: Weights, prompt: list[int], count: int) -> list[int]:
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model.package(torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(prompt) :]


def _turn(a: Tensor, b: Tensor, angle: Tensor) -> Tensor:
    """The new a and the new b, stacked."""
    turned = torch.complex(a, b) * torch.exp(1j * angle)
    return torch.stack([turned.real, turned.imag])


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    pairs = range(width // 2)
    return torch.tensor([[position / base ** (2 * pair / width) for pair in pairs] for position in positions.tolist()])


def complex_rope(x: Tensor, positions: Tensor, base: float) -> Tensor:
    half = x.size(-1) // 2
    turned = _turn(x[..., :half], x[..., half:], _angles(positions, x.size(-1), base))
    return torch.cat(list(turned), dim=-1)


def _halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).transpose(-2, -1).flatten(-2)


def _interleave(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).transpose(-2, -1).flatten(-2)
