"""x @ Wᵀ for one row of x, or a few. This is most of a decoding step. Its twin is `reference.linear`.

Each weight is read once and used once, so the speed is that of memory, and fewer bits per weight mean more speed.
A core that follows one stream of addresses can't keep the memory busy, so each reads four distant rows at a time.
Further rows of x find those four in the CPU's nearest cache, and cost only arithmetic.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from minigpt.kernels.cpu.numbers import OPTIONS, widen

Array = Any  # a NumPy array


@njit(parallel=True, **OPTIONS)
def product(weight: Array, scale: Array, bias: Array, x: Array, out: Array, adds: bool) -> None:
    """out = x @ weightᵀ × scale + bias, for (rows, inputs) x. With `adds`, that is added to what `out` holds.

    `weight` is (outputs, inputs) in float32, 16 bits or int8. `scale` and `bias` have a number for each output.
    """
    outputs = len(weight)
    quarter = (outputs + 3) // 4
    for first in prange(quarter):
        rows = four_distant_rows(first, quarter, outputs)
        for token in range(len(x)):
            sums = four_dots(weight, rows, x[token])
            for index in range(4):
                row = first + index * quarter
                if row < outputs:
                    result = sums[index] * scale[row] + bias[row]
                    out[token, row] = out[token, row] + result if adds else result


@njit(inline="always", **OPTIONS)
def four_distant_rows(first: int, quarter: int, stop: int) -> tuple[int, int, int, int]:
    """One row from each quarter. Where the quarters run past `stop`, the last row is read again."""
    row = np.int64(first)
    last = stop - 1
    return int(row), min(row + quarter, last), min(row + 2 * quarter, last), min(row + 3 * quarter, last)


@njit(inline="always", **OPTIONS)
def four_dots(matrix: Array, rows: tuple[int, int, int, int], x: Array) -> tuple[Any, Any, Any, Any]:
    """The products of `x` with four rows of `matrix`, summed in float32."""
    a = b = c = d = np.float32(0)
    for column in range(matrix.shape[1]):
        a += widen(matrix[rows[0], column]) * x[column]
        b += widen(matrix[rows[1], column]) * x[column]
        c += widen(matrix[rows[2], column]) * x[column]
        d += widen(matrix[rows[3], column]) * x[column]
    return a, b, c, d
