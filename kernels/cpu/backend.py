"""Calling the CPU kernels on tensors. A kernel checks no bounds, so shapes are settled here.

The kernels work on NumPy views of the tensors, and copy nothing. What they don't cover goes to the default kernels.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from minigpt.kernels import linear as default
from minigpt.kernels import quantised, sdpa
from minigpt.kernels.cpu.attention import attend_splits, merge_splits
from minigpt.kernels.cpu.product import Array, product
from minigpt.kernels.cpu.product4 import product4
from minigpt.kernels.cpu.setup import threads
from minigpt.kernels.inputs import KV, Visible, as_table
from minigpt.kernels.quantised import Quantised

FEW_ROWS = 24  # with more, arithmetic outweighs reading the weights, and a library's product is faster
BITS_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}  # what `widen` expects
NO_ROPE_KEYS = np.empty((0, 0), np.float32)


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().view(BITS_AS.get(tensor.dtype, tensor.dtype)).numpy()


class Matrix:
    """A layer's weights as arrays, with the kernel that suits them."""

    def __init__(self, weight: Tensor | Quantised, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.bias = _filled(self.outputs, 0) if bias is None else as_array(bias.float())
        self.kernel = product
        if isinstance(weight, Tensor):
            self.weight = as_array(weight)
            self.scale = _filled(self.outputs, 1)
        elif weight.bits == 8:
            self.weight = as_array(weight.codes)
            self.scale = as_array(weight.grids.float())
        else:
            self.kernel = product4
            self.weight = as_array(weight.codes)
            self.scale = as_array(weight.grids.bfloat16())

    def times(self, x: Array) -> Array:
        """(rows, inputs) -> (rows, outputs)."""
        out = np.empty((len(x), self.outputs), np.float32)
        self.kernel(self.weight, self.scale, self.bias, x, out, False)
        return out

    def add_to(self, residual: Array, x: Array) -> None:
        self.kernel(self.weight, self.scale, self.bias, x, residual, True)


@cache
def _filled(length: int, value: float) -> Array:
    return np.full(length, value, np.float32)


def covers(x: Tensor) -> bool:
    """True for a few float32 rows on the CPU that need no gradient."""
    return x.is_cpu and x.dtype == torch.float32 and x.numel() <= FEW_ROWS * x.size(-1) and not x.requires_grad


def linear(x: Tensor, weight: Tensor | Quantised, bias: Tensor | None = None) -> Tensor:
    if not covers(x) or x.size(-1) != weight.shape[1]:
        return default.linear(x, weight, bias) if isinstance(weight, Tensor) else quantised.linear(x, weight, bias)
    with threads():
        out = Matrix(weight, bias).times(as_array(x).reshape(-1, x.size(-1)))
    return torch.from_numpy(out).view(*x.shape[:-1], -1)


def attend_arrays(
    query: Array,
    sink_query: Array,
    tables: tuple[Array, Array, Array],
    capacity: int,
    slots: range,
    sinks: int,
    tokens: int,
    splits: int,
) -> Array:
    """(G, H/G × T, D) queries -> (T, H × Dv). attention.py describes the arguments."""
    kv_heads, queries, _ = query.shape
    width = tables[1].shape[1]
    mixed = np.empty((kv_heads, splits, queries, width), np.float32)
    largest = np.empty((kv_heads, splits, queries), np.float32)
    mass = np.empty_like(largest)
    attend_splits(query, sink_query, *tables, capacity, slots.start, slots.stop, sinks, tokens, mixed, largest, mass)
    out = np.empty((tokens, kv_heads * queries // tokens * width), np.float32)
    merge_splits(mixed, largest, mass, out)
    return out


def attend(query: Tensor, kv: KV, scale: float, visible: Visible) -> Tensor:
    batch, heads, tokens, width = query.shape
    kv_heads, slots = kv.key.shape[1:3]
    key_width = kv.key.size(3) + (0 if kv.rope_key is None else kv.rope_key.size(3))
    is_plain = visible.is_plain(slots) and visible.causal and width == key_width
    if batch > 1 or not is_plain or not covers(query[:, 0]):
        return sdpa.attend(query, kv, scale, visible)
    keys, capacity = as_table(kv.key)
    values, capacity_of_values = as_table(kv.values)
    if capacity != capacity_of_values or kv.values.shape[:3] != kv.key.shape[:3]:
        return sdpa.attend(query, kv, scale, visible)

    rope_keys = NO_ROPE_KEYS if kv.rope_key is None else as_array(kv.rope_key[0, 0])
    tables = (as_array(keys), as_array(values), rope_keys)
    scaled = as_array(query * scale).reshape(kv_heads, -1, width)
    with threads() as count:
        out = attend_arrays(scaled, scaled, tables, capacity, range(slots), 0, tokens, splits=count)
    return torch.from_numpy(out).view(1, tokens, heads, -1).transpose(1, 2)
