"""The checks of lesson 13: why decoding is bound by memory."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import expect, expect_close


@Exercise
def speed_limit(answer: Callable[..., Any]) -> None:
    bandwidth = random.uniform(1e9, 9e9)
    weights = random.randint(2_000_000, 4_000_000)
    bits = random.choice([4, 16])
    context = random.randint(300, 600)
    values = random.randint(100, 200)
    result = answer(bandwidth, weights, bits, context, values)
    expect(isinstance(result, int | float), "return a number.")
    weight_bytes = weights * bits / 8
    cache_bytes = 4 * context * values
    expected = bandwidth / (weight_bytes + cache_bytes)
    mistakes = {
        "you counted the weights in bits. Divide by 8 for bytes.": bandwidth / (8 * weight_bytes + cache_bytes),
        "you left out the cache, which is read at every step too.": bandwidth / weight_bytes,
        "each number in the cache takes four bytes.": bandwidth / (weight_bytes + cache_bytes / 4),
        "that is seconds per token. Turn the fraction over.": 1 / expected,
    }
    _expect_number(result, expected, "divide the bandwidth by the bytes of the weights and the cache.", mistakes)


@Exercise
def matvec(answer: Callable[..., Any]) -> None:
    weight, x = torch.randn(5, 7), torch.randn(7)
    mistakes = {
        "each row holds the rows before it too. Start the sum again for each.": (weight @ x).cumsum(0),
        "only the last column counts. Add to the sum with +=.": weight[:, -1] * x[-1],
        "you added to what `out` held before. Overwrite it.": weight @ x + 1,
    }
    expect_close(_run_loops(answer, weight, x), weight @ x, "sum weight[row, column] * x[column].", mistakes)
    _expect_plain_loops(answer, weight, x)


@Exercise
def quantise_rows(answer: Callable[..., Any]) -> None:
    # Each weight lies clearly nearer to one code than to the next, so that the order of rounding can't matter.
    weight = torch.randint(-120, 120, (6, 40)) + 0.8 * (torch.rand(6, 40) - 0.5)
    weight[:, 0] = torch.tensor([127, -127]).repeat(3)
    weight *= (torch.arange(1, 7) + torch.rand(6))[:, None] / 127
    result = answer(weight.numpy().copy())
    expect(isinstance(result, tuple) and len(result) == 2, "return the codes and the scales.")
    codes, scales = (torch.as_tensor(each) for each in result)
    expected = weight.abs().amax(dim=1) / 127
    mistakes = {
        "all rows share one scale. Take the maximum along axis 1.": expected.max(),
        "a row's largest weight may be negative. Take absolute values first.": weight.amax(dim=1) / 127,
    }
    expect_close(scales, expected, "a scale is the row's largest absolute value over 127.", mistakes, 1e-6)
    expect(codes.dtype == torch.int8, f"the codes should be int8, and yours are {codes.dtype}.")
    exact = weight / expected[:, None]
    mistakes = {"astype cuts the fraction off. Round first.": exact.trunc()}
    expect_close(codes, exact.round(), "a code is the weight over its row's scale, rounded.", mistakes)


@Exercise
def matvec8(answer: Callable[..., Any]) -> None:
    codes, scales, x = torch.randint(-127, 128, (7, 7), dtype=torch.int8), torch.rand(7) / 100, torch.randn(7)
    sums = codes.float() @ x
    mistakes = {
        "the scales are missing. Multiply each row's sum by its scale.": sums,
        "a scale belongs to a row, and you took the column's.": codes.float() @ (x * scales),
    }
    result = _run_loops(answer, codes, scales, x)
    expect_close(result, sums * scales, "sum code * x over a row, and multiply by its scale.", mistakes, 1e-3)
    _expect_plain_loops(answer, codes, scales, x)


@Exercise
def matvec_batch(answer: Callable[..., Any]) -> None:
    weight = torch.randn(5, 7)
    xs = torch.randn(3, 7)
    rows_read: list[int] = []

    class Watched(np.ndarray[Any, Any]):
        def __getitem__(self, index: Any) -> Any:
            rows_read.append(index[0] if isinstance(index, tuple) else index)
            return np.asarray(self)[index]

    out = np.ones((3, 5), np.float32)
    answer(weight.numpy().view(Watched), xs.numpy(), out)
    expected = xs @ weight.T
    mistakes = {
        "`out` is unchanged. Write into it with out[sequence, row] = ...": torch.ones(3, 5),
        "each sequence holds the ones before it too. Start the sum again for each.": expected.cumsum(0),
        "every sequence got the first one's result. Index `xs` by the sequence.": expected[:1].expand(3, 5),
    }
    expect_close(torch.from_numpy(out), expected, "sum weight[row, column] * xs[sequence, column].", mistakes)
    reads_again = "the result is right, but each sequence reads the whole matrix again. Put the rows' loop outermost."
    expect(rows_read == sorted(rows_read), reads_again)
    _expect_plain_loops(answer, weight, xs, out_shape=(3, 5))


@Exercise
def batch_limit(answer: Callable[..., Any]) -> None:
    batch = random.randint(3, 9)
    weights = random.uniform(4e8, 6e8)
    cache = random.uniform(2e7, 9e7)
    bandwidth = random.uniform(1e10, 3e10)
    reading = batch * bandwidth / (weights + batch * cache)
    result = answer(batch, weights, cache, bandwidth, 1.5 * reading)
    expect(isinstance(result, int | float), "return a number.")
    mistakes = {
        "that is one sequence's speed. A step gives a token to each of the B.": reading / batch,
        "you read the weights again for each sequence. The batch shares one reading.": bandwidth / (weights + cache),
        "you read one cache for the whole batch. Each sequence has its own.": batch * bandwidth / (weights + cache),
        "reading and computing overlap. A step takes the longer of the two, not their sum.": 0.6 * reading,
    }
    _expect_number(result, reading, "when memory is the limit, a step takes (W + B K) / bandwidth.", mistakes)
    result = answer(batch, weights, cache, bandwidth, reading / 2)
    _expect_number(result, reading / 2, "no batch gives more than R tokens a second: its arithmetic takes B / R.", {})


@Exercise
def largest_batch(answer: Callable[..., Any]) -> None:
    that_fit = random.randint(20, 40)
    weights = random.uniform(4e8, 6e8)
    cache = random.uniform(2e7, 9e7)
    bandwidth = random.uniform(1e10, 3e10)
    memory = weights + (that_fit + 0.7) * cache
    result = answer(memory, 0.01, weights, cache, bandwidth, 1e6)
    expect(isinstance(result, int), "return a whole number of sequences, as an int.")
    mistakes = {
        "the last of those sequences fits only in part. Round down.": that_fit + 1,
        "the weights need memory too. Take them off first.": memory // cache,
    }
    _expect_number(
        result, that_fit, "if speed is no obstacle, take as many caches as fit beside the weights.", mistakes
    )

    fast_enough = random.randint(5, 15)
    slowest = bandwidth / (weights + (fast_enough + 0.5) * cache)
    mistakes = {"they fit, but each is too slow. One sequence's speed is the throughput divided by B.": that_fit}
    result = answer(memory, slowest, weights, cache, bandwidth, 1e6)
    _expect_number(result, fast_enough, "find the largest B whose batch_limit / B is at least `slowest`.", mistakes)
    result = answer(memory, slowest, weights, cache, bandwidth, 3.5 * slowest)
    _expect_number(result, 3, "the limit on compute slows each sequence too. Use your batch_limit.", {})
    nothing = [
        answer(weights / 2, 0.01, weights, cache, bandwidth, 1e6),
        answer(memory, 1e5, weights, cache, bandwidth, 1e6),
    ]
    expect(nothing == [0, 0], "return 0 if not even one sequence fits, or is fast enough.")


@Exercise
def from_bfloat16(answer: Callable[..., Any]) -> None:
    numbers = torch.randn(8).bfloat16()
    bits = numbers.view(torch.uint16).numpy()
    mistakes = {
        "astype converts the integer's value. Put its bits at the top of a uint32, and view that as float32.": bits,
        "these are the bits of a bfloat16, which is not NumPy's float16.": bits.view(np.float16),
        "shifting a uint16 by 16 loses every bit. Make it a uint32 first.": np.zeros(4),
    }
    wrong = {hint: torch.from_numpy(each.astype(np.float32)) for hint, each in mistakes.items()}
    expect_close(torch.as_tensor(answer(bits.copy())), numbers, "shift the bits left by 16, in a uint32.", wrong)


def _expect_number(result: float, expected: float, otherwise: str, mistakes: Mapping[str, float]) -> None:
    for hint, wrong in mistakes.items():
        expect(not math.isclose(result, wrong), hint)
    expect(math.isclose(result, expected), otherwise)


def _run_loops(function: Callable[..., Any], *inputs: Tensor, out_shape: tuple[int, ...] = ()) -> Tensor:
    out = np.ones(out_shape or len(inputs[0]), np.float32)
    function(*(each.numpy() for each in inputs), out)
    expect((out != 1).any(), "`out` is unchanged. Write into it with out[row] = ...")
    return torch.from_numpy(out)


def _expect_plain_loops(function: Callable[..., Any], *inputs: Tensor, out_shape: tuple[int, ...] = ()) -> None:
    expect("prange" in function.__code__.co_names, "write the loops yourself, with prange over the rows.")
    try:
        _run_loops(numba.njit(function), *inputs, out_shape=out_shape)
    except numba.NumbaError:
        raise Hint("Numba can't compile this. Use only loops, indexing and arithmetic, and no PyTorch.") from None
