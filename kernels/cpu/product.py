"""x @ Wᵀ for one row of x, or a few. This is most of a decoding step. Its twin is `reference.linear`.

Each weight is read once and used once, so the speed is that of memory, and fewer bits per weight mean more speed.
A core that waits until it needs a weight leaves the memory idle, so each asks for the weights some way ahead.
Further rows of x find the weights in the CPU's nearest cache, and cost only arithmetic.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from minigpt.kernels.cpu.numbers import OPTIONS, prefetch, widen

Array = Any  # a NumPy array
CACHE_LINE = 64  # bytes that the memory sends at a time
AHEAD = 8192  # bytes


@njit(parallel=True, **OPTIONS)
def product(weight: Array, scale: Array, bias: Array, x: Array, out: Array) -> None:
    """out += x @ weightᵀ × scale + bias, for (rows, inputs) x.

    `weight` is (outputs, inputs) in float32, 16 bits or int8. `scale` and `bias` have a number for each output.
    """
    for pair in prange((len(weight) + 1) // 2):
        row: Any = 2 * np.int64(pair)  # prange counts without a sign, and mixing the two kinds would give floats
        prefetch_ahead(weight, row, 2)
        for token in range(len(x)):
            first, second = two_dots(weight, row, x[token])
            out[token, row] += first * scale[row] + bias[row]
            if row + 1 < len(weight):
                out[token, row + 1] += second * scale[row + 1] + bias[row + 1]


@njit(inline="always", **OPTIONS)
def two_dots(matrix: Array, row: int, x: Array) -> tuple[Any, Any]:
    """The products of `x` with a row and the next, summed in float32. Two rows share each load of x."""
    next_row = min(row + 1, len(matrix) - 1)
    first = second = np.float32(0)
    for column in range(matrix.shape[1]):
        first += widen(matrix[row, column]) * x[column]
        second += widen(matrix[next_row, column]) * x[column]
    return first, second


@njit(inline="always", **OPTIONS)
def prefetch_ahead(matrix: Array, row: int, rows: int) -> None:
    """While these rows are in use, have the memory send as many bytes from further on."""
    row_bytes = matrix.shape[1] * matrix.itemsize
    for offset in range(row * row_bytes, (row + rows) * row_bytes, CACHE_LINE):
        prefetch(matrix, offset + AHEAD)
