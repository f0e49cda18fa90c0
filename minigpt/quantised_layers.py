"""Projections and embeddings whose weights are stored in 8 or 4 bits. kernels/quantised.py has the formats.

Norms, biases, learned positions and MLA's up-projection are not rounded.
"""

import torch
from torch import Tensor, nn

from minigpt.kernels import quantised
from minigpt.kernels.quantised import Quantised
from minigpt.layers import UsesKernels


class QuantisedModule(UsesKernels):
    def __init__(self, weight: Quantised, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.codes = nn.Parameter(weight.codes, requires_grad=False)
        self.grids = nn.Parameter(weight.grids, requires_grad=False)
        self.bias = bias

    @property
    def weight(self) -> Quantised:
        return Quantised(self.codes.data, self.grids.data)


class QuantisedLinear(QuantisedModule):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or self.kernels.name == "reference":
            return quantised.linear(x, self.weight, self.bias)
        # Rebuilding the weights for every token is slow, so a CPU runs our own product even without --fast.
        from minigpt.kernels.cpu import backend  # imported only now, because Numba takes a while to load

        return backend.linear(x, self.weight, self.bias)


class QuantisedEmbedding(QuantisedModule):
    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids.flatten()).matrix(torch.float32).unflatten(0, ids.shape)


class ScaledQuantisedEmbedding(QuantisedEmbedding):
    def forward(self, ids: Tensor) -> Tensor:
        rows = super().forward(ids)
        return rows * rows.size(-1) ** 0.5
