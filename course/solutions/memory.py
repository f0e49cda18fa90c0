"""Lesson 13: why decoding is bound by memory."""

import numpy as np
from numba import prange


def speed_limit(bandwidth: float, weights: int, bits: int, context: int, values_per_token: int) -> float:
    """The most tokens per second that decoding can reach."""
    bytes_per_step = weights * bits / 8 + 4 * context * values_per_token
    return bandwidth / bytes_per_step


def matvec(weight: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Write weight @ x into `out`. The shapes are (outputs, inputs), (inputs,) and (outputs,)."""
    for row in prange(len(weight)):
        total = np.float32(0)
        for column in range(len(x)):
            total += weight[row, column] * x[column]
        out[row] = total


def quantise_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(outputs, inputs) weights -> int8 codes of the same shape, and (outputs,) float32 scales."""
    scales = np.abs(weight).max(axis=1) / 127
    codes = np.round(weight / scales[:, None]).astype(np.int8)
    return codes, scales


def matvec8(codes: np.ndarray, scales: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """Write the product of the rounded weights with `x` into `out`."""
    for row in prange(len(codes)):
        total = np.float32(0)
        for column in range(len(x)):
            total += np.float32(codes[row, column]) * x[column]
        out[row] = total * scales[row]


def matvec_batch(weight: np.ndarray, xs: np.ndarray, out: np.ndarray) -> None:
    """Write xs @ weight.T into `out`. The shapes are (outputs, inputs), (B, inputs) and (B, outputs)."""
    for row in prange(len(weight)):
        for sequence in range(len(xs)):  # the row comes from the main memory only for the first
            total = np.float32(0)
            for column in range(xs.shape[1]):
                total += weight[row, column] * xs[sequence, column]
            out[sequence, row] = total


def batch_limit(batch: int, weight_bytes: float, sequence_bytes: float, bandwidth: float, compute: float) -> float:
    """The most tokens per second, over all sequences. The arguments are B, W, K, the bandwidth and R."""
    reading_seconds = (weight_bytes + batch * sequence_bytes) / bandwidth
    computing_seconds = batch / compute
    return batch / max(reading_seconds, computing_seconds)


def largest_batch(
    memory: float, slowest: float, weight_bytes: float, sequence_bytes: float, bandwidth: float, compute: float
) -> int:
    """The most sequences that fit in `memory` bytes, and whose limit is at least `slowest` tokens a second each."""
    that_fit = int((memory - weight_bytes) // sequence_bytes)
    for batch in range(that_fit, 0, -1):
        throughput = batch_limit(batch, weight_bytes, sequence_bytes, bandwidth, compute)
        if throughput / batch >= slowest:
            return batch
    return 0


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """uint16 bit patterns -> the float32 numbers that they stand for."""
    return (bits.astype(np.uint32) << 16).view(np.float32)
