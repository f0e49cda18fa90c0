"""Attention for one new token, or a few. Its twin is `reference.attend`.

As in the Triton decode kernel, the keys are split among the threads. Each split has a softmax of its own, and the
splits are merged afterwards. A key is loaded once for all the query heads that share it. Absorbed MLA is the case
of one KV head whose values are its keys, with a rotary key beside them.

A field comes as a table with one row for each slot. KV head g's slots begin at row g × capacity.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from minigpt.kernels.cpu.numbers import OPTIONS, exp
from minigpt.kernels.cpu.product import STREAMS, Array, eight_dots

HIDDEN = np.float32(-1e30)  # the logit of a key that a query may not see


@njit(parallel=True, **OPTIONS)
def attend(
    query: Array,  # (G, H/G × T, D + R), rotated and scaled
    sink_query: Array,  # the same as the first `sinks` slots see it, for StreamingLLM
    keys: Array,
    values: Array,
    rope_keys: Array,  # (slots, R), where R may be 0
    capacity: int,
    start: int,  # the slots from `start` up to `stop` are read, and the last T of them are the queries' own
    stop: int,
    sinks: int,
    tokens: int,
    splits: int,
) -> Array:
    """The (T, H × Dv) output."""
    kv_heads, queries, _ = query.shape
    largest = np.empty((kv_heads, splits, queries), np.float32)  # for each split: its largest logit,
    mass = np.empty((kv_heads, splits, queries), np.float32)  # Σ exp(logit − largest),
    mixed = np.empty((kv_heads, splits, queries, values.shape[1]), np.float32)  # and Σ exp(logit − largest) × value
    for task in prange(kv_heads * splits):
        head = np.int64(task) // splits
        split = np.int64(task) % splits
        first = start + (stop - start) * split // splits
        count = start + (stop - start) * (split + 1) // splits - first
        row = head * capacity + first

        logits = np.zeros((queries, count), np.float32)
        own_sinks = max(0, min(sinks - first, count))
        add_logits(sink_query[head], 0, keys[row : row + own_sinks], logits, 0)
        add_logits(query[head], 0, keys[row + own_sinks : row + count], logits, own_sinks)
        if rope_keys.shape[1]:
            add_logits(query[head], keys.shape[1], rope_keys[first : first + count], logits, 0)

        for index in range(queries):
            visible = stop - (tokens - 1 - index % tokens) - first  # a query does not see the tokens after its own
            largest[head, split, index], mass[head, split, index] = softmax_terms(logits[index], visible)
        mix(logits, values[row : row + count], mixed[head, split])
    return merge_splits(mixed, largest, mass, tokens)


@njit(**OPTIONS)
def add_logits(queries: Array, first_channel: int, keys: Array, logits: Array, first_column: int) -> None:
    """logits += queries @ keysᵀ. It reads eight streams of keys, as product.py does with weights."""
    stride = (len(keys) + STREAMS - 1) // STREAMS
    for first in range(stride):
        for index in range(len(queries)):
            sums = eight_dots(keys, first, stride, queries[index, first_channel:])
            for stream in range(STREAMS):
                if first + stream * stride < len(keys):
                    logits[index, first_column + first + stream * stride] += sums[stream]


@njit(**OPTIONS)
def softmax_terms(logits: Array, visible: int) -> tuple[Any, Any]:
    """Replace the first `visible` logits by exp(logit − largest), and the rest by 0. Gives the largest, and the sum."""
    visible = max(0, min(visible, len(logits)))
    largest = HIDDEN
    for slot in range(visible):
        largest = logits[slot] if logits[slot] > largest else largest
    mass = np.float32(0)
    for slot in range(visible):
        logits[slot] = exp(logits[slot] - largest)
        mass += logits[slot]
    for slot in range(visible, len(logits)):
        logits[slot] = 0
    return largest, mass


@njit(**OPTIONS)
def mix(weights: Array, values: Array, out: Array) -> None:
    """out = weights @ values, from four streams of values."""
    count = len(values)
    quarter = (count + 3) // 4
    zero = np.float32(0)
    out[:] = 0
    for first in range(quarter):
        a = first
        b = min(first + quarter, count - 1)
        c = min(first + 2 * quarter, count - 1)
        d = min(first + 3 * quarter, count - 1)
        for index in range(len(weights)):
            of_a = weights[index, a]
            of_b = weights[index, b] if first + quarter < count else zero  # a row that is read again counts once
            of_c = weights[index, c] if first + 2 * quarter < count else zero
            of_d = weights[index, d] if first + 3 * quarter < count else zero
            for channel in range(values.shape[1]):
                first_two = of_a * values[a, channel] + of_b * values[b, channel]
                out[index, channel] += first_two + of_c * values[c, channel] + of_d * values[d, channel]


@njit(**OPTIONS)
def merge_splits(mixed: Array, largest: Array, mass: Array, tokens: int) -> Array:
    """Bring the splits to one scale, add them up, and divide by the whole mass."""
    kv_heads, splits, queries, width = mixed.shape
    out = np.zeros((tokens, kv_heads * queries // tokens * width), np.float32)
    for head in range(kv_heads):
        for index in range(queries):
            overall = HIDDEN
            for split in range(splits):
                overall = max(overall, largest[head, split, index])
            total = np.float32(0)
            for split in range(splits):
                total += mass[head, split, index] * exp(largest[head, split, index] - overall)
            query_head = (head * queries + index) // tokens
            target = out[index % tokens, query_head * width :]
            for split in range(splits):
                share = exp(largest[head, split, index] - overall) / total
                for channel in range(width):
                    target[channel] += share * mixed[head, split, index, channel]
    return out
