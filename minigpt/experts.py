"""A mixture of experts (Shazeer et al., 2017) takes the place of a block's MLP.

The *experts* are E ordinary MLPs. A *router* sends each token to k of them, and their outputs are added up with its
weights. So a token uses only k / E of the parameters. Attention and the cache are unchanged.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.config import Config, LayerConfig
from minigpt.kernels.reference import upcast
from minigpt.layers import MLP


class Routes(NamedTuple):
    scores: Tensor  # (N, E), for N tokens
    chosen: Tensor  # (N, k): the numbers of each token's experts
    weights: Tensor  # (N, k)


class Experts(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = nn.ModuleList(MLP(config, layer) for _ in range(layer.n_experts))
        shared_d_ff = self.gate.routing.shared_d_ff
        self.shared_experts = MLP(config, replace(layer, d_ff=shared_d_ff)) if shared_d_ff else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)  # (N, C)
        _, chosen, weights = self.gate(tokens)
        out = torch.zeros_like(tokens)
        # In training even an expert with no tokens runs, because Muon and DDP expect a gradient for every weight.
        numbers = range(len(self.experts)) if torch.is_grad_enabled() else chosen.unique().tolist()
        for number in numbers:
            rows, rank = (chosen == number).nonzero(as_tuple=True)
            weighted = self.experts[number](tokens[rows]) * weights[rows, rank, None]
            out = out.index_add(0, rows, weighted.to(out.dtype))
        out = out.view_as(x)
        return out if self.shared_experts is None else out + self.shared_experts(x)


class Router(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        assert config.routing is not None and config.experts_per_token is not None
        self.routing = config.routing
        self.experts_per_token = config.experts_per_token
        self.weight = nn.Parameter(torch.empty(config.n_experts, config.d_model))
        if self.routing.scores == "sigmoid":  # DeepSeek-V3 evens out the load with this bias, which has no gradient
            self.e_score_correction_bias = nn.Parameter(torch.zeros(config.n_experts), requires_grad=False)

    def forward(self, tokens: Tensor) -> Routes:
        tokens = upcast(tokens)
        with torch.autocast(tokens.device.type, enabled=False):  # rounding could change which experts win
            logits = F.linear(tokens, self.weight.to(tokens.dtype))
        if self.routing.scores == "softmax":
            scores = logits.softmax(dim=1)
            preference = scores
        else:
            scores = logits.sigmoid()
            preference = scores + self.e_score_correction_bias  # it changes the choice, and not the weights
        if self.routing.groups > 1:
            preference = self._only_in_best_groups(preference)

        chosen = preference.topk(self.experts_per_token, dim=1).indices
        weights = scores.gather(1, chosen)
        if self.routing.renormalise:
            weights = F.normalize(weights, p=1, dim=1)
        return Routes(scores, chosen, weights * self.routing.scale)

    def _only_in_best_groups(self, preference: Tensor) -> Tensor:
        """DeepSeek keeps each group of experts on one machine, and limits how many machines a token visits."""
        grouped = preference.unflatten(1, (self.routing.groups, -1))  # (N, groups, E / groups)
        counted = 2 if self.routing.scores == "sigmoid" else 1  # V3 judges a group by its best two, and V2 by its best
        worth = grouped.topk(min(counted, grouped.size(2)), dim=2).values.sum(dim=2)
        best = worth.topk(self.routing.groups_per_token, dim=1).indices
        is_left_out = torch.ones_like(worth, dtype=torch.bool).scatter(1, best, False)
        return grouped.masked_fill(is_left_out.unsqueeze(2), -torch.inf).flatten(1)


def balancing_loss(routes: Routes) -> Tensor:
    """Left alone, a router favours a few experts, and the rest never learn (Fedus et al., 2022).

    This loss is 1 when all experts get equal shares of the tokens. A share is a count and has no gradient, so it is
    multiplied by the expert's mean probability, which has one.
    """
    n_experts = routes.scores.size(1)
    share = routes.chosen.flatten().bincount(minlength=n_experts) / routes.chosen.numel()
    probability = F.normalize(routes.scores, p=1, dim=1).mean(dim=0)
    return n_experts * (share * probability).sum()
