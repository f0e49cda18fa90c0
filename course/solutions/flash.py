"""Lesson 10: FlashAttention. To run the kernels on a CPU, set TRITON_INTERPRET=1 before importing this file."""

from __future__ import annotations

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

if find_spec("triton"):
    import triton.language as tl


def stable_softmax(scores: Tensor) -> Tensor:
    """(..., S) scores -> (..., S) weights. Each row sums to 1."""
    largest = scores.amax(dim=-1, keepdim=True)
    weights = (scores - largest).exp()
    return weights / weights.sum(dim=-1, keepdim=True)


def merge(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> Tensor:
    """Two (D,) outputs, each with its log-sum-exp as a scalar tensor -> the (D,) output over both parts."""
    shares = stable_softmax(torch.stack([first_lse, second_lse]))
    return shares[0] * first + shares[1] * second


def in_tiles(scores: Tensor, values: Tensor, tile: int) -> Tensor:
    """softmax(scores) @ values for one query: (S,) scores and (S, D) values -> (D,)."""
    largest = torch.tensor(-torch.inf)
    mass = torch.tensor(0.0)
    mixed = torch.tensor(0.0)
    for some_scores, some_values in zip(scores.split(tile), values.split(tile), strict=True):
        new_largest = torch.maximum(largest, some_scores.max())
        shrink = (largest - new_largest).exp()
        weights = (some_scores - new_largest).exp()
        mass = shrink * mass + weights.sum()
        mixed = shrink * mixed + weights @ some_values
        largest = new_largest
    return mixed / mass


def attend_in_tiles(query: Tensor, keys: Tensor, values: Tensor, tile: int) -> Tensor:
    """Causal attention for one head: (T, D) queries, over (S, D) keys and values that end with their own -> (T, D)."""
    T, D = query.shape
    S = len(keys)
    query_positions = torch.arange(S - T, S)
    largest = query.new_full((T, 1), -torch.inf)
    mass = query.new_zeros(T, 1)
    mixed = query.new_zeros(T, D)
    for columns in torch.arange(S).split(tile):
        scores = query @ keys[columns].T / D**0.5  # (T, tile)
        scores = scores.masked_fill(columns[None, :] > query_positions[:, None], -torch.inf)
        new_largest = torch.maximum(largest, scores.amax(dim=1, keepdim=True))
        shrink = (largest - new_largest).exp()
        weights = (scores - new_largest).exp()
        mass = shrink * mass + weights.sum(dim=1, keepdim=True)
        mixed = shrink * mixed + weights @ values[columns]
        largest = new_largest
    return mixed / mass


def flash_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    out_ptr: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program: TILE of the (T, D) queries attend to the (S, D) keys and values, and fill their rows of out."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    channels = tl.arange(0, D)
    row_offsets = rows[:, None] * D + channels[None, :]  # (TILE, D)
    query = tl.load(query_ptr + row_offsets, mask=rows[:, None] < T, other=0.0)
    largest = tl.full((TILE, 1), -float("inf"), tl.float32)
    mass = tl.zeros((TILE, 1), tl.float32)
    mixed = tl.zeros((TILE, D), tl.float32)
    for start in range(0, S, TILE):
        columns = start + tl.arange(0, TILE)
        offsets = columns[:, None] * D + channels[None, :]  # (TILE, D)
        keys = tl.load(key_ptr + offsets, mask=columns[:, None] < S, other=0.0)
        scores = tl.dot(query, tl.trans(keys)) / D**0.5  # (TILE, TILE)
        values = tl.load(value_ptr + offsets, mask=columns[:, None] < S, other=0.0)
        scores = tl.where(columns[None, :] <= S - T + rows[:, None], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
        shrink = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest)
        mass = shrink * mass + tl.sum(weights, axis=1, keep_dims=True)
        mixed = shrink * mixed + tl.dot(weights, values)
        largest = new_largest
    tl.store(out_ptr + row_offsets, mixed / mass, mask=rows[:, None] < T)


def decode_in_spans(query: Tensor, keys: Tensor, values: Tensor, span: int) -> Tensor:
    """One token's (H, D) queries attend to (G, S, D) keys and values, `span` slots at a time -> (H, D)."""
    G, _, D = keys.shape
    groups = query.unflatten(0, (G, -1))  # (G, H/G, D)
    parts = []
    lses = []
    for some_keys, some_values in zip(keys.split(span, dim=1), values.split(span, dim=1), strict=True):
        scores = groups @ some_keys.mT / D**0.5  # (G, H/G, span)
        parts.append(scores.softmax(dim=-1) @ some_values)
        lses.append(scores.logsumexp(dim=-1, keepdim=True))
    shares = torch.stack(lses).softmax(dim=0)  # (spans, G, H/G, 1)
    return (shares * torch.stack(parts)).sum(dim=0).flatten(0, 1)


def decode_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    part_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    S: int,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program: GROUP of the (H, D) queries attend to SPAN slots of their head's (G, S, D) keys and values.

    It fills their rows of the (spans, H, D) parts, and of the (spans, H) log-sum-exps.
    """
    kv_head = tl.program_id(0)
    span = tl.program_id(1)
    rows = tl.arange(0, TILE)[:, None]
    is_head = rows < GROUP  # the other rows only fill the tile
    heads = kv_head * GROUP + rows  # (TILE, 1)
    channels = tl.arange(0, D)[None, :]
    query = tl.load(query_ptr + heads * D + channels, mask=is_head, other=0.0)
    largest = tl.full((TILE, 1), -float("inf"), tl.float32)
    mass = tl.zeros((TILE, 1), tl.float32)
    mixed = tl.zeros((TILE, D), tl.float32)
    for start in range(0, SPAN, TILE):
        slots = span * SPAN + start + tl.arange(0, TILE)
        offsets = (kv_head * S + slots[:, None]) * D + channels  # (TILE, D)
        keys = tl.load(key_ptr + offsets, mask=slots[:, None] < S, other=0.0)
        values = tl.load(value_ptr + offsets, mask=slots[:, None] < S, other=0.0)
        scores = tl.dot(query, tl.trans(keys)) / D**0.5  # (TILE, TILE)
        scores = tl.where(slots[None, :] < S, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
        shrink = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest)
        mass = shrink * mass + tl.sum(weights, axis=1, keep_dims=True)
        mixed = shrink * mixed + tl.dot(weights, values)
        largest = new_largest
    tl.store(part_ptr + (span * H + heads) * D + channels, mixed / mass, mask=is_head)
    tl.store(lse_ptr + span * H + heads, largest + tl.log(mass), mask=is_head)


def attend_padded(query: Tensor, keys: Tensor, values: Tensor, tile: int) -> Tensor:
    """One (D,) query attends to all of the (S, D) keys and values, in whole tiles -> (D,)."""
    S, D = keys.shape
    missing = -S % tile
    keys = F.pad(keys, (0, 0, 0, missing))
    values = F.pad(values, (0, 0, 0, missing))
    scores = keys @ query / D**0.5
    scores[S:] = -torch.inf  # a key of zeros scores 0, which a softmax gives weight to
    return in_tiles(scores, values, tile)
