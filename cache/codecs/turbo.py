"""TurboQuant (Zandieh et al., 2025): rotate each vector at random, and then one fixed codebook suits them all.

A random rotation spreads a few large channels over all the others. Afterwards, each channel of a unit vector is
nearly Gaussian with variance 1/D, whatever the vector was. So no grid needs storing: only the vector's norm, and
each channel's nearest level in the codebook that is best for a Gaussian. We leave out the paper's optional further
bit per channel, which makes products unbiased.

Every channel has the same number of bits, so that the codec shows what the rotation alone does. The paper's 2.5 and 3.5
bits come from rounding the outlier channels apart, with more bits. For such keys, use centred.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from minigpt.cache.codecs.codec import Codec
from minigpt.kernels.reference import upcast


@dataclass(frozen=True)
class TurboCodec(Codec):
    bits: int

    def encode(self, x: Tensor) -> Sequence[Tensor]:
        x = upcast(x)
        width = x.size(-1)
        norm = x.norm(dim=-1, keepdim=True)
        gaussian = x @ rotation(width).to(x) * (width**0.5 / norm.clamp(min=1e-12))  # each channel has variance 1
        levels = codebook(self.bits).to(x)
        midpoints = (levels[1:] + levels[:-1]) / 2
        return norm.half(), self.pack_bits(torch.bucketize(gaussian, midpoints), self.bits)

    def decode(self, parts: Sequence[Tensor], width: int) -> Tensor:
        norm, packed = parts
        codes = self.unpack_bits(packed, self.bits, width)
        gaussian = codebook(self.bits).to(packed.device)[codes.int()]
        return gaussian @ rotation(width).to(packed.device).T * (norm.float() / width**0.5)

    def slow_round(self, x: Tensor) -> Tensor:
        x = upcast(x)
        width = x.size(-1)
        norm = x.norm(dim=-1, keepdim=True)
        direction = x @ rotation(width).to(x) / norm
        levels = codebook(self.bits).to(x) / width**0.5
        nearest = (direction[..., None] - levels).abs().argmin(dim=-1)
        return levels[nearest] @ rotation(width).to(x).T * norm.half()

    def label(self) -> str:
        return f"TurboQuant in {self.bits} bits"


@cache
def rotation(width: int) -> Tensor:
    """A random orthogonal matrix. Saved caches depend on it, so it comes from a generator that NumPy has frozen."""
    orthogonal, triangular = np.linalg.qr(np.random.RandomState(0).standard_normal((width, width)))
    return torch.from_numpy(orthogonal * np.sign(triangular.diagonal())).float()


@cache
def codebook(bits: int) -> Tensor:
    """The 2**bits levels that round a standard Gaussian with the least squared error, by Lloyd's algorithm."""
    shares = (torch.arange(2**bits, dtype=torch.float64) + 0.5) / 2**bits
    levels = math.sqrt(3) * torch.special.ndtri(shares)  # the best spacing when levels are many, and so a good start
    infinity = torch.tensor([math.inf], dtype=torch.float64)
    for _ in range(200):  # move each level to the mean of the numbers that are nearest to it
        edges = torch.cat([-infinity, (levels[1:] + levels[:-1]) / 2, infinity])
        density = (-edges.square() / 2).exp() / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return levels.float()
