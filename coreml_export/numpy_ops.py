"""NumPy versions of the Core ML operations that our packages use. Their arguments have Core ML's names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigpt.coreml_export.inputs import Array


def _index(
    begin: Array, end: Array, stride: Any = None, begin_mask: Any = None, end_mask: Any = None, squeeze_mask: Any = None
) -> tuple[Any, ...]:
    def flag(mask: Any, axis: int) -> bool:
        return mask is not None and bool(mask[axis])

    index: list[Any] = []
    for axis, (start, stop) in enumerate(zip(begin, end, strict=True)):
        step = None if stride is None else stride[axis]
        span = slice(None if flag(begin_mask, axis) else start, None if flag(end_mask, axis) else stop, step)
        index.append(int(start) if flag(squeeze_mask, axis) else span)
    return tuple(index)


def slice_update(x: Array, update: Array, **where: Any) -> Array:
    x = x.copy()
    index = _index(**where)
    if x[index].shape != update.shape:
        raise NotImplementedError("a write past the end of the state")
    x[index] = update
    return x


def conv(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    dilations: Array,
    groups: int,
    bias: Array | None = None,
) -> Array:
    if weight.shape[2:] != (1, 1) or groups != 1 or (strides != 1).any() or (pad_type == "custom" and pad.any()):
        raise NotImplementedError("a convolution that is not 1×1")
    out = weight[:, :, 0, 0] @ x.reshape(*x.shape[:2], -1)
    if bias is not None:
        out = out + bias[:, None]
    return out.reshape(len(x), -1, *x.shape[2:])


def matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    return (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)


def softmax(x: Array, axis: int) -> Array:
    mass = np.exp(x - x.max(axis, keepdims=True))
    return mass / mass.sum(axis, keepdims=True)


def gelu(x: Array, mode: str) -> Array:
    if mode == "EXACT":
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    if mode == "TANH_APPROXIMATION":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    raise NotImplementedError(f"GELU in mode {mode}")


def pad(x: Array, pad: Array, mode: str, constant_val: float) -> Array:
    if mode != "constant":
        raise NotImplementedError(f"padding in mode {mode}")
    last_axes = pad.reshape(-1, 2).tolist()  # (before, after) for each
    first_axes = [(0, 0)] * (x.ndim - len(last_axes))
    return np.pad(x, first_axes + last_axes, constant_values=constant_val)


def concat(values: Sequence[Array], axis: int, interleave: bool) -> Array:
    if interleave:
        raise NotImplementedError("an interleaved concat")
    return np.concatenate([np.atleast_1d(value) for value in values], axis)


def gather(x: Array, indices: Array, axis: int, batch_dims: int, validate_indices: bool) -> Array:
    if batch_dims:
        raise NotImplementedError("a batched gather")
    return x.take(indices, axis)


def split(x: Array, axis: int, num_splits: int | None = None, split_sizes: Array | None = None) -> list[Array]:
    if split_sizes is None:
        return np.split(x, num_splits or 1, axis)
    return np.split(x, np.cumsum(split_sizes)[:-1], axis)


# Each function names all its arguments, so that an unexpected one raises TypeError and is never ignored.
OPS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: np.abs(x),
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x,  # every output is rounded to its declared type anyway
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "concat": concat,
    "conv": conv,
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "gather": gather,
    "gelu": gelu,
    "greater_equal": lambda x, y: x >= y,
    "identity": lambda x: x,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "matmul": matmul,
    "maximum": lambda x, y: np.maximum(x, y),
    "mul": lambda x, y: x * y,
    "pad": pad,
    "pow": lambda x, y: x**y,
    "real_div": lambda x, y: x / y,
    "reduce_max": lambda x, axes, keep_dims: x.max(tuple(axes), keepdims=bool(keep_dims)),
    "reduce_mean": lambda x, axes, keep_dims: x.mean(tuple(axes), keepdims=bool(keep_dims)),
    "reshape": lambda x, shape: x.reshape(shape),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "slice_by_index": lambda x, **where: x[_index(**where)],
    "slice_update": slice_update,
    "softmax": softmax,
    "split": split,
    "squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "sub": lambda x, y: x - y,
    "tanh": lambda x: np.tanh(x),
    "transpose": lambda x, perm: x.transpose(perm),
}
