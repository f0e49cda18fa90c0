"""The same product for weights in 4 bits, as kernels/quantised.py packs them. Its twin is `linear` there.

Each run of 32 weights has its own grid, so a weight must be rebuilt before it is used. With a quarter of the bytes
and more arithmetic for each, this kernel is bound by the cores and no longer by the memory.
"""

import numpy as np
from numba import njit, prange

from minigpt.kernels.cpu.numbers import OPTIONS, widen
from minigpt.kernels.cpu.product import Array, four_dots
from minigpt.kernels.quantised import GROUP

ROWS_PER_TASK = 32


@njit(parallel=True, **OPTIONS)
def product4(codes: Array, grids: Array, bias: Array, x: Array, out: Array, adds: bool) -> None:
    """`codes` is (outputs, inputs / 2), and `grids` is (outputs, inputs / GROUP, 2). The rest is as in `product`."""
    outputs = len(codes)
    for task in prange((outputs + ROWS_PER_TASK - 1) // ROWS_PER_TASK):
        rebuilt = np.zeros((4, x.shape[1]), np.float32)  # small enough to stay in the nearest cache
        start = np.int64(task) * ROWS_PER_TASK
        for first in range(start, min(start + ROWS_PER_TASK, outputs), 4):
            count = min(4, outputs - first)
            for index in range(count):
                rebuild(codes[first + index], grids[first + index], rebuilt[index])
            for token in range(len(x)):
                sums = four_dots(rebuilt, (0, 1, 2, 3), x[token])
                for index in range(count):
                    result = sums[index] + bias[first + index]
                    out[token, first + index] = out[token, first + index] + result if adds else result


@njit(inline="always", **OPTIONS)
def rebuild(codes: Array, grids: Array, row: Array) -> None:
    """Byte j holds the codes of weights j and j + inputs / 2, so that neighbouring bytes give neighbouring weights."""
    groups = len(codes) // GROUP  # in each half of the row
    for half in range(2):
        shift = np.uint8(4 * half)
        for group in range(groups):
            low = widen(grids[half * groups + group, 0])
            step = widen(grids[half * groups + group, 1])
            source = codes[group * GROUP :]
            target = row[(half * groups + group) * GROUP :]
            for index in range(GROUP):
                target[index] = low + step * np.float32(np.uint8(source[index] >> shift) & np.uint8(15))
