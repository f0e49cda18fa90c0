"""From scores to survivors: how a budget is shared among layers and heads.

uniform   Every head keeps `budget` tokens.
pyramid   Early layers attend broadly, so they keep more (PyramidKV; Cai et al., 2024).
adaptive  The heads of a layer compete for its slots (Ada-KV; Feng et al., 2024).
global    The heads of all layers compete. Only KVzip can do this, as it scores them all before it evicts.

In each case, `budget` is the mean for a head. As in those papers' code, the protected tokens are set aside first, and
the pyramid and the adaptive floor apply to the rest of the budget.

If that rest is M, the pyramid falls linearly from 2M − M/20 to M/20, or more gently if the first layer would get more
than the text has. An adaptive head keeps its best M/5. Every head keeps at least one scored token. Where the last
layer's budget would be small, kvpress goes back to equal budgets, and we don't.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

PYRAMID_STEEPNESS = 20  # the last layer gets the mean divided by this
GUARANTEED_SHARE = 0.2  # of the mean, which an adaptive head keeps however low its scores are


def pyramid_share(mean: int, candidates: int, layer: int, layers: int) -> int:
    """How many of the `candidates` a layer keeps. The shares fall linearly with depth, and none is 0."""
    if layers == 1:
        return mean
    last = max(mean / PYRAMID_STEEPNESS, 1, 2 * mean - candidates)  # the first layer can't keep more than there are
    first = 2 * mean - last
    return round(first + (last - first) * layer / (layers - 1))


def best_of_each_head(scores: Tensor, positions: Tensor, count: int) -> Tensor:
    """A mask of the `count` highest scores in the last dimension. A tie goes to the earlier token, in any slot."""
    if scores.size(-1) == count + 1:  # as after a decoded token. There is one loser, and no need to sort.
        is_lowest = scores == scores.amin(dim=-1, keepdim=True)
        loser = positions.where(is_lowest, -2).argmax(dim=-1, keepdim=True)
        return (positions >= 0).scatter_(-1, loser, False)
    by_position = positions.argsort(dim=-1, stable=True)
    by_score = scores.gather(-1, by_position).argsort(dim=-1, descending=True, stable=True)
    winners = by_position.gather(-1, by_score[..., :count])
    return torch.zeros_like(positions, dtype=torch.bool).scatter_(-1, winners, True) & (positions >= 0)


def best_of_all_heads(
    scores: Sequence[Tensor], positions: Sequence[Tensor], budget: int, guaranteed: int
) -> list[Tensor]:
    """The heads of these layers compete. Takes (B, sets, S) scores for each layer, and gives a mask for each."""
    lifted = []
    for of_layer, at in zip(scores, positions, strict=True):
        is_guaranteed = best_of_each_head(of_layer, at, guaranteed) & (of_layer > -torch.inf)
        lifted.append(of_layer.masked_fill(is_guaranteed, torch.inf))
    all_scores = torch.cat([each.flatten(1) for each in lifted], dim=1)
    all_positions = torch.cat([each.flatten(1) for each in positions], dim=1)
    heads = sum(each.size(1) for each in scores)
    is_kept = best_of_each_head(all_scores, all_positions, heads * budget)
    of_layers = is_kept.split([each[0].numel() for each in scores], dim=1)
    return [mask.reshape(each.shape) for mask, each in zip(of_layers, scores, strict=True)]


def slots_of(is_kept: Tensor) -> Tensor:
    """A (B, sets, S) mask -> (B, sets, most kept) slots. A head that keeps fewer is padded with -1."""
    fewest, most = map(int, is_kept.sum(dim=2).aminmax())
    if fewest == most:
        mask = is_kept.cpu().numpy()  # NumPy applies a mask several times faster
        kept = np.broadcast_to(np.arange(mask.shape[2]), mask.shape)[mask]
        return torch.as_tensor(kept, device=is_kept.device).view(*is_kept.shape[:2], most)
    is_used, slots = is_kept.byte().sort(dim=2, descending=True, stable=True)
    return slots.masked_fill(is_used == 0, -1)[:, :, :most]


def slow_choice(scores: Sequence[dict[int, float]], budget: int, guaranteed: int) -> list[set[int]]:
    """The slow form of both. Each competing head has {position: score}, and gets back the positions that it keeps."""
    kept = []
    contenders = []
    for head, of_head in enumerate(scores):
        ranking = sorted(of_head, key=lambda position: (-of_head[position], position))
        kept.append(set(ranking[:guaranteed]))
        contenders += [(-of_head[position], position, head) for position in ranking[guaranteed:]]
    places_left = len(scores) * budget - sum(map(len, kept))
    for _, position, head in sorted(contenders)[:places_left]:
        kept[head].add(position)
    return kept
