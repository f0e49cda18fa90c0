"""Lesson 12: invent a scorer, and rank it."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import minigpt
from minigpt.cache.step import Step


def keep_best(scores: Tensor, budget: int, sinks: int, recent: int) -> Tensor:
    """(G, S) scores -> the (G, budget) slots that survive, in rising order."""
    positions = torch.arange(scores.size(1))
    is_protected = (positions < sinks) | (positions >= scores.size(1) - recent)
    return scores.masked_fill(is_protected, torch.inf).topk(budget).indices.sort().values


def mean_received(weights: Tensor, kv_heads: int) -> Tensor:
    """(H, S, S) causal attention weights -> (G, S) scores."""
    queries_that_see = torch.arange(weights.size(2), 0, -1)
    means = weights.sum(dim=1) / queries_that_see
    return means.unflatten(0, (kv_heads, -1)).mean(dim=1)


def my_score(step: Step) -> Tensor:
    """How much each stored token is worth keeping: (B, G, S)."""
    directions = F.normalize(step.store.read().key, dim=3)
    average = directions.mean(dim=2, keepdim=True)
    return -F.cosine_similarity(directions, average, dim=3)


def continuation_loss(model: minigpt.Model, cache: minigpt.Cache, passage: list[int], following: list[int]) -> float:
    """The mean loss on following[1:], after the empty `cache` has read the passage and compressed it."""
    minigpt.prefill(model, passage, cache)  # the cache evicts at the end of this
    inputs = torch.tensor([following[:-1]])
    targets = torch.tensor(following[1:])
    logits = model(inputs, cache)[0]  # (T, vocab_size)
    return float(F.cross_entropy(logits, targets))


def paired_interval(first: Tensor, second: Tensor, t: float) -> Tensor:
    """Two methods' results on the same n passages -> the (2,) ends of the interval for their mean difference."""
    differences = first - second
    standard_error = differences.std() / len(differences) ** 0.5
    reach = t * standard_error
    return torch.stack([differences.mean() - reach, differences.mean() + reach])


def paired_test(first: Tensor, second: Tensor) -> float:
    """The p-value: the share of all 2**n patterns of signs whose mean difference is at least as far from 0."""
    differences = first - second
    signs = torch.tensor(list(itertools.product([1, -1], repeat=len(differences))))  # (2**n, n)
    distances = (signs * differences).mean(dim=1).abs()
    observed = distances[0]  # the pattern that flips nothing; taken from here, it is rounded as the others are
    return float((distances >= observed).float().mean())


def evict(keys: Tensor, totals: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the (G, kept) slots of the (G, S, D) keys, and of their (G, S) running totals."""
    kept_keys = keys.take_along_dim(slots[:, :, None], dim=1)
    kept_totals = totals.take_along_dim(slots, dim=1)
    return kept_keys, kept_totals
