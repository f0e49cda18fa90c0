"""The checks of lesson 10, FlashAttention."""

import math
import random
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import CountWork, Forbid, expect, expect_close

Answer = Callable[..., Any]
KERNEL_TILE = 16
WRONG_IN_ONE_SPAN = "the result is wrong even for one whole span. Check each head's keys, the √D, and the softmax."
ROOM = 2**15  # numbers between the starts of two of a kernel's tensors, which is far more than any of them has


@Exercise
def stable_softmax(answer: Answer) -> None:
    def run(scores: Tensor) -> Any:
        with Forbid("softmax", "write the softmax yourself, from `exp` and `sum`."):
            return answer(scores.clone())

    scores = torch.randn(2, 4, 4)
    shifted = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    mistakes = {
        "these are the exponentials. Divide each row by its sum.": shifted,
        "your columns sum to 1. The softmax runs along each row, which is dim=-1.": scores.softmax(dim=-2),
    }
    expect_close(run(scores), scores.softmax(dim=-1), "the weights differ from the softmax of each row.", mistakes)

    high = scores + 1000
    overflow = "small scores work, but scores near 1,000 don't. Subtract the largest score before you call `exp`."
    expect_close(run(high), high.softmax(dim=-1), overflow)
    apart = scores + torch.tensor([1000.0, 0, -1000, 0])[:, None]
    underflow = "it fails when one row is near 1,000 and another near −1,000. Each row needs its own largest score."
    expect_close(run(apart), apart.softmax(dim=-1), underflow)
    wide = torch.tensor([[-1000.0, 0, 1000]])
    spread = "it fails on the row (−1000, 0, 1000). Only subtracting the largest score keeps every exponent at most 0."
    expect_close(run(wide), wide.softmax(dim=-1), spread)


@Exercise
def merge(answer: Answer) -> None:
    scores = torch.randn(9)
    values = torch.randn(9, 4)
    first = scores[:2].softmax(dim=0) @ values[:2]
    second = scores[2:].softmax(dim=0) @ values[2:]
    x = scores[:2].logsumexp(dim=0)
    y = scores[2:].logsumexp(dim=0)
    expected = scores.softmax(dim=0) @ values
    mistakes = {
        "this is the plain average. The part with the larger sum should count for more.": (first + second) / 2,
        "the shares are swapped: each output is multiplied by the other part's share.": first + second - expected,
        "you weight by the logarithms. A part's sum is exp(lse).": (x * first + y * second) / (x + y),
    }
    otherwise = "the result differs from attention over both parts. The two shares should sum to 1."
    expect_close(answer(first.clone(), x, second.clone(), y), expected, otherwise, mistakes)

    for pair in ((1000.0, 1001.0), (-1000.0, -1001.0), (0.0, 1000.0), (1000.0, 0.0)):
        lses = torch.tensor(pair)
        expected = lses.softmax(dim=0) @ torch.stack([first, second])
        hint = (
            f"small numbers work, but log-sum-exps of {pair[0]:,.0f} and {pair[1]:,.0f} don't. "
            "Subtract the larger of the two, whichever it is, before you call `exp`."
        )
        expect_close(answer(first.clone(), lses[0], second.clone(), lses[1]), expected, hint)


@Exercise
def attend_in_tiles(answer: Answer) -> None:
    def run(query: Tensor, keys: Tensor, values: Tensor, tile: int) -> Any:
        with Forbid("scaled_dot_product", "write the loop over tiles yourself, without PyTorch's attention."):
            return answer(query.clone(), keys.clone(), values.clone(), tile)

    _check_tiled_attention(run, width=4, tile=8)
    query = torch.randn(64, 4)
    keys, values = torch.randn(2, 128, 4)
    with CountWork() as work:
        answer(query, keys, values, 8)
    expect(
        work.largest < 64 * 128,
        f"the result is right, but you made a tensor of {work.largest:,} numbers, and T × S is {64 * 128:,}. "
        "Compute the scores, and their mask too, for one tile at a time.",
    )


@Exercise
def flash_kernel(answer: Answer) -> None:
    _expect_the_interpreter()
    _check_tiled_attention(lambda *inputs: _launch(answer, *inputs), width=16, tile=KERNEL_TILE)


@Exercise
def decode_in_spans(answer: Answer) -> None:
    def run(query: Tensor, keys: Tensor, values: Tensor, span: int) -> Any:
        with Forbid("scaled_dot_product", "write the loop over spans yourself, without PyTorch's attention."):
            return answer(query.clone(), keys.clone(), values.clone(), span)

    _check_decoding(run, span=8)
    query = torch.randn(16, 4)
    keys, values = torch.randn(2, 2, 256, 4)
    with CountWork() as work:
        answer(query, keys, values, 32)
    expect(work.largest < 16 * 256 * 4, "the result is right, but you copied the keys for each query head. Group them.")
    expect(work.largest < 16 * 256, "the result is right, but you held all H × S scores. Take one span at a time.")


@Exercise
def decode_kernel(answer: Answer) -> None:
    def run(query: Tensor, keys: Tensor, values: Tensor, span: int) -> Tensor:
        parts, lses = _launch_decode(answer, query, keys, values, span)
        expect(parts.nan_to_num(1).any(), "the parts are unchanged. Write mixed / mass into them with tl.store.")
        expect(lses.nan_to_num(1).any(), "the log-sum-exps are unchanged. Write them with tl.store too.")
        if keys.size(1) == span:
            scores = _decoding_scores(query, keys)
            log_mass = scores.logsumexp(dim=1) - scores.amax(dim=1)
            mistakes = {"`mass` has had `largest` taken out. The log-sum-exp is largest + log(mass).": log_mass}
            expect_close(parts[0], _decoded(query, keys, values), WRONG_IN_ONE_SPAN)
            expect_close(lses[0], scores.logsumexp(dim=1), "the parts are right, but not their log-sum-exps.", mistakes)
        return (lses.softmax(dim=0)[:, :, None] * parts).sum(dim=0)

    _expect_the_interpreter()
    _check_decoding(run, span=2 * KERNEL_TILE)


@Exercise
def attend_padded(answer: Answer) -> None:
    query = torch.randn(4).abs() * torch.tensor([1, -1, 1, -1])  # with one sign, keys of −∞ would work by luck
    keys, values = torch.randn(2, 16, 4)
    expected = (keys @ query / 2).softmax(dim=0) @ values
    broken = "with 16 keys in tiles of 8, the function was right before your change, and now it is wrong."
    expect_close(answer(query, keys.clone(), values.clone(), 8), expected, broken)

    scores = keys[:9] @ query / 2
    expected = scores.softmax(dim=0) @ values[:9]
    diluted = F.pad(scores, (0, 7)).softmax(dim=0)[:9] @ values[:9]
    mistakes = {
        "16 keys in tiles of 8 work. With 9 keys the output points the right way, but is too small.": diluted,
        "with 9 keys in tiles of 8, the output is NaN. Did an infinity get into a product?": expected * torch.nan,
    }
    nine = (keys[:9].clone(), values[:9].clone())
    with CountWork() as work:
        actual = answer(query, *nine, 8)
    expect_close(actual, expected, "with 9 keys in tiles of 8, the output is not attention over those 9.", mistakes)
    expect(work.largest >= keys.numel(), "a kernel has only whole tiles. Keep the padding, and give it no weight.")


def _check_tiled_attention(run: Answer, width: int, tile: int) -> None:
    """Each case adds one difficulty to those that passed, so that a hint can say which one was too much."""
    query, keys, values = torch.randn(3, 2 * tile, width)

    one = (query[:tile], keys[:tile], values[:tile])
    mistakes = {
        "every query sees every key. Apply the causal mask.": _attention(*one, offset=tile),
        "the scores are not divided by √D.": _attention(one[0] * width**0.5, one[1], one[2]),
    }
    expect_close(run(*one, tile), _attention(*one), "the result is wrong even when all keys fit one tile.", mistakes)

    two = (query, keys, values)
    hint = "one tile works, but two don't. Check the second tile's mask, and that `shrink` rescales both totals."
    expect_close(run(*two, tile), _attention(*two), hint)

    chunk = (query[:3], keys, values)
    from_zero = {"your mask puts query i at position i. It is at S − T + i.": _attention(*chunk, offset=0)}
    expect_close(run(*chunk, tile), _attention(*chunk), "T = S works, but fewer queries than keys don't.", from_zero)

    ragged = (query[:3], keys[: tile + 5], values[: tile + 5])
    hint = (
        "whole tiles work, but a partly filled last tile doesn't. Read all S keys and values, with other=0.0 past them."
    )
    expect_close(run(*ragged, tile), _attention(*ragged), hint)

    steep = (torch.ones(3, width), keys.clone(), values)
    steep[1][0] = 500
    hint = "it fails when the first tile's scores are far above the second's. `largest` must cover every tile so far."
    expect_close(run(*steep, tile), _attention(*steep), hint)


def _attention(query: Tensor, keys: Tensor, values: Tensor, offset: int | None = None) -> Tensor:
    """Query i sees the keys up to `offset` + i. Default: the queries are the last tokens."""
    offset = len(keys) - len(query) if offset is None else offset
    visible = torch.ones(len(query), len(keys), dtype=torch.bool).tril(offset)
    return F.scaled_dot_product_attention(query, keys, values, attn_mask=visible)


def _check_decoding(run: Answer, span: int) -> None:
    """Six query heads share two KV heads. As above, each case adds one difficulty."""
    query = torch.randn(6, 16)
    keys, values = torch.randn(2, 2, 2 * span, 16)

    one = (query, keys[:, :span], values[:, :span])
    in_turn = _decoded(query, one[1].repeat(3, 1, 1), one[2].repeat(3, 1, 1))
    mistakes = {"your groups are of heads that lie G apart. Neighbouring query heads share a KV head.": in_turn}
    expect_close(run(*one, span), _decoded(*one), WRONG_IN_ONE_SPAN, mistakes)

    average = (_decoded(*one) + _decoded(query, keys[:, span:], values[:, span:])) / 2
    mistakes = {"this is the plain average of the spans. Weight them by a softmax of their log-sum-exps.": average}
    hint = "one span works, but two don't. Check which slots each span reads, and where its results go."
    expect_close(run(query, keys, values, span), _decoded(query, keys, values), hint, mistakes)

    length = span + random.randint(1, 7)
    ragged = (query, keys[:, :length], values[:, :length])
    padded = [F.pad(each, (0, 0, 0, 2 * span - length)) for each in ragged[1:]]
    mistakes = {
        "the last, shorter span is left out.": _decoded(*one),
        "slots past S get weight: a key of zeros scores 0. Give them a score of −∞.": _decoded(query, *padded),
    }
    hint = "whole spans work, but a partly filled last one doesn't. Its missing slots need values of 0 and no weight."
    expect_close(run(*ragged, span), _decoded(*ragged), hint, mistakes)

    steep = (torch.ones(2, 16), keys[:1].clone(), values[:1])
    steep[1][:, 0] = 500
    hint = "it fails when one score is far above the rest. Subtract the largest so far before every `exp`."
    expect_close(run(*steep, span), _decoded(*steep), hint)


def _decoding_scores(query: Tensor, keys: Tensor) -> Tensor:
    keys = keys.repeat_interleave(len(query) // len(keys), dim=0)
    return torch.einsum("hd,hsd->hs", query, keys) / query.size(1) ** 0.5


def _decoded(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query[:, None], keys, values, enable_gqa=True)[:, 0]


def _expect_the_interpreter() -> None:
    expect(find_spec("triton"), "this exercise can't be checked without Triton, which needs Linux. Colab will do.")
    import triton

    expect(
        not isinstance(triton.language.zeros, triton.JITFunction),
        "Triton was imported before TRITON_INTERPRET was set. Restart the notebook, and run it from the top.",
    )


def _launch(kernel: Answer, query: Tensor, keys: Tensor, values: Tensor, tile: int) -> Tensor:
    T, D = query.shape
    tensors = {"queries": query, "keys": keys, "values": values, "output": torch.zeros(T, D)}
    return _run_kernel(kernel, (math.ceil(T / tile),), tensors, (T, len(keys), D, tile))[-1]


def _launch_decode(kernel: Answer, query: Tensor, keys: Tensor, values: Tensor, span: int) -> list[Tensor]:
    """Gives the parts and their log-sum-exps."""
    H = len(query)
    G, S, D = keys.shape
    spans = math.ceil(S / span)
    tensors = {"queries": query, "keys": keys, "values": values}
    tensors |= {"parts": torch.zeros(spans, H, D), "log-sum-exps": torch.zeros(spans, H)}
    return _run_kernel(kernel, (G, spans), tensors, (S, H, H // G, D, span, KERNEL_TILE))[-2:]


def _run_kernel(
    kernel: Answer, grid: tuple[int, ...], tensors: dict[str, Tensor], sizes: tuple[int, ...]
) -> list[Tensor]:
    """Run on copies of the tensors, and give those back.

    A missing mask often leaves the result right, and shows on a GPU only as a rare crash. So we look at the address
    of every load and store, before the interpreter makes it.
    """
    import triton
    from triton.runtime.errors import InterpreterError
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    memory = torch.zeros(len(tensors), ROOM)
    copies = [
        row[: each.numel()].view(each.shape).copy_(each) for row, each in zip(memory, tensors.values(), strict=True)
    ]
    real_load = interpreter_builder.create_masked_load
    real_store = interpreter_builder.create_masked_store

    def check_addresses(pointers: Any, mask: Any, action: str) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        rows, offsets = np.divmod((addresses - memory.data_ptr()) // memory.itemsize, ROOM)
        expect(((rows >= 0) & (rows < len(tensors))).all(), f"your kernel {action} outside its tensors.")
        for row, (name, tensor) in enumerate(tensors.items()):
            if (offsets[rows == row] >= tensor.numel()).any():
                raise Hint(f"your kernel {action} past the end of the {name}. Check the offsets, and their mask.")

    def load(pointers: Any, mask: Any, other: Any, *options: Any) -> Any:
        check_addresses(pointers, mask, "reads")
        if other is None:  # a masked number is then undefined on a GPU, though the interpreter would give 0
            other = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), triton.language.float32)
        return real_load(pointers, mask, other, *options)

    def store(pointers: Any, value: Any, mask: Any, *options: Any) -> Any:
        check_addresses(pointers, mask, "writes")
        return real_store(pointers, value, mask, *options)

    guards = patch.multiple(interpreter_builder, create_masked_load=load, create_masked_store=store)
    try:
        with guards, warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about a NaN that the hint will explain
            triton.jit(kernel)[grid](*copies, *sizes)
    except InterpreterError as error:
        raise error.__cause__ or error from None  # a hint, or the student's own error with its line
    return copies
