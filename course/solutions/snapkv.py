"""Lesson 8: evicting by attention, and quantising."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.course.solutions.streaming import grouped_weights


def count_votes(voters: Tensor, keys: Tensor) -> Tensor:
    """(H, W, D) queries of the last W tokens, and (G, S, D) keys -> (H, S - W) votes for the candidates."""
    candidates = keys.size(1) - voters.size(1)
    return grouped_weights(voters, keys).sum(dim=1)[:, :candidates]


def pool_votes(votes: Tensor, kv_heads: int, width: int) -> Tensor:
    """(H, N) votes -> (G, N) scores: the maximum over `width` neighbours, and then the mean over each group."""
    pooled = F.max_pool1d(votes, width, stride=1, padding=width // 2)
    return pooled.unflatten(0, (kv_heads, -1)).mean(dim=1)


def choose_slots(scores: Tensor, voter_count: int, budget: int) -> Tensor:
    """(G, N) scores -> (G, budget) slots in rising order: the best candidates, and then the voters."""
    kv_heads, candidates = scores.shape
    ranking = scores.argsort(dim=1, descending=True, stable=True)
    winners = ranking[:, : budget - voter_count].sort(dim=1).values
    voters = torch.arange(candidates, candidates + voter_count)
    return torch.cat([winners, voters.expand(kv_heads, -1)], dim=1)


def quantise(x: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """(..., D) numbers -> (..., D) uint8 codes, and the (..., 1) low and (..., 1) step of each row's grid."""
    low = x.amin(dim=-1, keepdim=True)
    high = x.amax(dim=-1, keepdim=True)
    step = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
    codes = ((x - low) / step).round().to(torch.uint8)
    return codes, low, step


def round_in_groups(x: Tensor, bits: int, group_size: int) -> Tensor:
    """Quantise (..., D) numbers and read them back. Each run of `group_size` channels shares a grid."""
    groups = x.unflatten(-1, (-1, group_size))
    codes, low, step = quantise(groups, bits)
    return (low + codes * step).flatten(-2)
