"""Split-KV decoding through a page table. In PyTorch: `reference.attend_paged`.

This is decode.py's kernel, except for where a tile's keys come from. Each sequence's table gives the page of each of
its slots, and the keys are loaded from there. They are never gathered into a tensor of their own.
"""

from torch import Tensor

import triton
import triton.language as tl
from minigpt.kernels.inputs import KV, Pages
from minigpt.kernels.triton.blocks import (
    LOG2_E,
    dot,
    head_of,
    load_tile,
    shared_key,
    softmax_start,
    softmax_step,
    strided,
)
from minigpt.kernels.triton.decode import Splits, store_part
from minigpt.kernels.triton.tiles import padded


@triton.jit
def load_rows(head: tl.tensor, stride: int, rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A tile whose rows may lie anywhere."""
    columns = tl.arange(0, padded(WIDTH))[None, :]
    return tl.load(head + rows[:, None] * stride + columns, exists[:, None] & (columns < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["table_stride"])
def paged_decode(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple,
    KR: tl.tensor, kr_strides: tl.tuple, Parts: tl.tensor, PartLSE: tl.tensor, scale: float, group: int, span: int,
    Tables: tl.tensor, table_stride: int, Lengths: tl.tensor, PAGE: tl.constexpr,
    D: tl.constexpr, R: tl.constexpr, DV: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(group, QUERIES)
    split = tl.program_id(1)
    sequence = tl.program_id(2)
    kv_head = tl.program_id(0) // tiles
    first = kv_head * group + tl.program_id(0) % tiles * QUERIES  # this program's first query head
    last = (kv_head + 1) * group
    K = head_of(K, k_strides, sequence * 0, kv_head)  # all sequences share the pool
    V = head_of(V, v_strides, sequence * 0, kv_head)
    Q = head_of(Q, q_strides, sequence, kv_head * 0)
    q = load_tile(Q, q_strides[1], first, last, QUERIES, D)
    q_rope = load_tile(Q + D, q_strides[1], first, last, QUERIES, R)
    length = tl.load(Lengths + sequence).to(tl.int32)

    largest, mass, mixed = softmax_start(QUERIES, DV)
    for start in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        slots = start + tl.arange(0, KEYS)
        exists = slots < length
        pages = tl.load(Tables + sequence * table_stride + slots // PAGE, exists, other=0)
        rows = pages * PAGE + slots % PAGE  # this is the paging
        logits = dot(q, tl.trans(load_rows(K, k_strides[2], rows, exists, D)))
        if R > 0:
            logits += dot(q_rope, tl.trans(load_rows(KR, kr_strides[2], rows, exists, R)))
        logits = tl.where(exists[None, :], logits * (scale * LOG2_E), float("-inf"))
        largest, mass, mixed = softmax_step(largest, mass, mixed, logits, load_rows(V, v_strides[2], rows, exists, DV))

    heads = tl.num_programs(0) // tiles * group
    store_part(Parts, PartLSE, first, last, heads, largest, mass, mixed, DV)


def decode(query: Tensor, pool: KV, scale: float, pages: Pages) -> Tensor:
    splits = Splits(query, pool.slots(0, pages.longest))  # it looks only at the shapes
    paged_decode[splits.grid](
        *strided(query), *strided(pool.key), *strided(pool.values), *strided(shared_key(pool)), splits.parts,
        splits.lse, scale, query.size(1) // pool.key.size(1), splits.span,
        pages.tables, pages.tables.stride(0), pages.lengths, pages.page_size,
        D=pool.key.size(3), R=query.size(3) - pool.key.size(3), DV=pool.values.size(3), **splits.tile.launch,
    )  # fmt: skip
    return splits.merged()[0]
