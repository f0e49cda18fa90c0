"""A backend is a table of kernels. It starts from another backend, and overrides only the kernels that it has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import get_args

import torch
from torch import Tensor

from minigpt.config import Backend
from minigpt.errors import require_choice
from minigpt.kernels import linear, quantised, reference, sdpa
from minigpt.kernels.inputs import KV, Pages, Ranges, Visible
from minigpt.kernels.quantised import Quantised
from minigpt.kernels.triton import setup as triton_setup


@dataclass(frozen=True)
class Kernels:
    """kernels/reference.py says what each of these computes."""

    name: Backend
    attend: Callable[[Tensor, KV, float, Visible], Tensor]
    attend_with_lse: Callable[[Tensor, KV, float, Visible], tuple[Tensor, Tensor]]
    attend_ranges: Callable[[Tensor, KV, float, Ranges], Tensor]
    attend_paged: Callable[[Tensor, KV, float, Pages], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    quantised_linear: Callable[[Tensor, Quantised, Tensor | None], Tensor]


REFERENCE = Kernels(
    name="reference",
    attend=reference.attend_in_chunks,
    attend_with_lse=reference.attend_with_lse,
    attend_ranges=reference.attend_ranges,
    attend_paged=reference.attend_paged,
    rms_norm=reference.rms_norm,
    rotate=reference.rotate,
    linear=reference.linear,
    quantised_linear=quantised.linear,
)


def _quantised_linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    """Rebuilding the weights for every token is slow, so a CPU runs our own product even without --fast."""
    if not x.is_cpu:
        return quantised.linear(x, weight, bias)
    from minigpt.kernels.cpu import backend  # imported only now, because Numba takes a while to load

    return backend.linear(x, weight, bias)


SDPA = replace(
    REFERENCE,
    name="sdpa",
    attend=sdpa.attend,
    attend_with_lse=sdpa.attend_with_lse,
    attend_ranges=sdpa.attend_ranges,
    attend_paged=sdpa.attend_paged,
    rms_norm=sdpa.rms_norm,
    rotate=sdpa.rotate,
    linear=linear.linear,
    quantised_linear=_quantised_linear,
)


@cache
def _triton() -> Kernels:
    from minigpt.kernels.triton import backend  # imported only now, because Triton is optional

    return replace(
        SDPA,
        name="triton",
        attend=backend.attend,
        attend_with_lse=backend.attend_with_lse,
        attend_ranges=backend.attend_ranges,
        attend_paged=backend.attend_paged,
        rms_norm=backend.rms_norm,
        rotate=backend.rotate,
    )


def kernels(backend: Backend) -> Kernels:
    if backend == "triton":
        return _triton()
    return SDPA if backend == "sdpa" else REFERENCE


def require_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    require_choice("backend", backend, get_args(Backend))
    if backend == "triton":
        triton_setup.prepare(device, dtype)


def note_pytorch_only(table: Kernels, what: str) -> None:
    """Tell someone who chose Triton, once, that part of the work doesn't run on it."""
    if table.name == "triton":
        triton_setup.say_once(f"No Triton kernel covers {what}, so PyTorch runs it.")
