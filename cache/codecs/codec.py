"""A codec turns each token's key or value into fewer bytes, and back. quantised.py is the store that uses one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


class Codec:
    """Subclass this, write `encode` and `decode`, and pass an instance to `model.new_cache(kv_codec=...)`.

    A codec holds only settings. It encodes each vector on its own, so that any token can be evicted or read alone.

    It sees keys after RoPE, and treats keys and values alike. If it is a dataclass with a field named `bits`,
    `--kv-bits` sets that. A codec whose tokens share something needs a subclass of the store, as kivi.py shows.
    """

    def encode(self, x: Tensor) -> Sequence[Tensor]:
        """(..., D) vectors -> a tuple of (..., n) tensors of any dtypes. The cache stores and counts just these."""
        raise NotImplementedError

    def decode(self, parts: Sequence[Tensor], width: int) -> Tensor:
        """What `encode` gave -> (..., width) vectors again, in any floating-point dtype."""
        raise NotImplementedError

    def slow_round(self, x: Tensor) -> Tensor:
        """What the cache should give back for `x`. Override this with a second, plain form for `--check`."""
        return self.decode(self.encode(x), x.size(-1))

    def label(self) -> str:
        return type(self).__name__

    @staticmethod
    def pack_bits(codes: Tensor, bits: int) -> Tensor:
        """(..., D) whole numbers below 2**bits -> (..., bytes) of uint8. `bits` is 1, 2, 4 or 8."""
        per_byte = 8 // bits
        codes = F.pad(codes.to(torch.uint8), (0, -codes.size(-1) % per_byte))
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
        return (codes.unflatten(-1, (-1, per_byte)) << shifts).sum(dim=-1, dtype=torch.uint8)

    @staticmethod
    def unpack_bits(packed: Tensor, bits: int, width: int) -> Tensor:
        """The inverse of `pack_bits`: (..., width) of uint8."""
        if bits == 8:
            return packed
        codes = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(codes, dim=-1).flatten(-2)[..., :width]


def as_bytes(x: Tensor) -> Tensor:
    """(..., n) of any dtype -> (..., n × itemsize) of uint8."""
    return x.flatten().clone().view(torch.uint8).view(*x.shape[:-1], x.size(-1) * x.itemsize)


def from_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_bytes`. It copies, because a view must begin at a multiple of the new dtype's size."""
    if dtype == torch.uint8:
        return x
    return x.flatten().clone().view(dtype).view(*x.shape[:-1], x.size(-1) // dtype.itemsize)
