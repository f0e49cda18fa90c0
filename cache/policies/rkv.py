"""R-KV (Cai et al., 2025): while a long answer is written, keep the tokens that are important and not redundant.

A reasoning model repeats itself, and attention alone keeps every copy. So a token's score is λ × importance −
(1 − λ) × redundancy. Importance is the attention that it gets from the latest queries, as in SnapKV. Redundancy is its
key's mean cosine similarity to the other keys. The latest tokens themselves are always kept, and are not candidates.

We follow the paper's equations 1 to 7, with the threshold, the β of 1 and the pooling width of its authors' code.
Each KV head chooses for itself, and a prompt that is over the budget is compressed too.

The paper is "R-KV: Redundancy-aware KV Cache Compression for Reasoning Models".
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policies.snapkv import Voting
from minigpt.cache.step import Step
from minigpt.errors import require_integer, require_number
from minigpt.kernels.reference import QUERIES_AT_ONCE, upcast

SIMILAR = 0.5  # above this cosine, two keys count as copies


@dataclass(frozen=True)
class RKV(Voting):
    importance_weight: float = 0.1
    """The weight of a token's attention in its score, from 0 to 1. Redundancy has the rest. Default: 0.1."""

    most_voters = 8

    def score(self, step: Step) -> Tensor:
        voters = self.voters(step)
        if not self.is_due(step.call):
            return torch.zeros_like(step.positions)
        positions = step.positions
        is_candidate = (positions >= step.first_visible) & (positions < step.call.stop - self.observation_window)
        order = positions.where(is_candidate, step.call.stop).argsort(dim=2)  # the candidates first, oldest to latest
        is_candidate = is_candidate.gather(2, order)

        logits = upcast(step.logits(voters)).unflatten(1, (order.size(1), -1)).amax(dim=2)  # (B, sets, voters, S)
        importance = self._importance(logits.take_along_dim(order.unsqueeze(2), dim=3), is_candidate)
        redundancy = _redundancy(upcast(step.store.read(order).whole_keys()), is_candidate)
        scores = self.importance_weight * importance - (1 - self.importance_weight) * redundancy  # (B, G, S)
        return scores.take_along_dim(order.argsort(dim=2), dim=2)

    def _importance(self, logits: Tensor, is_candidate: Tensor) -> Tensor:
        weights = _softmax_over(logits, is_candidate.unsqueeze(2))
        pooled = F.max_pool1d(weights.flatten(0, 1), self.kernel_size, stride=1, padding=self.kernel_size // 2)
        return pooled.view_as(weights).mean(dim=2)

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        earlier = [] if history.decoding else history.state.get("voters", [])
        voters = torch.cat([*earlier, history.queries], dim=1)[:, -self.observation_window :]
        history.state["voters"] = [voters]
        candidates = range(history.first_visible, history.length - self.observation_window)
        reach = self.kernel_size // 2
        scores = torch.zeros(history.heads, history.length, dtype=torch.float64)
        for heads in torch.arange(history.heads).chunk(history.sets):
            is_stored = history.stored()[heads[0]]
            tokens = [token for token in candidates if is_stored[token]]
            logits = voters[heads] @ history.keys[heads][:, tokens].mT * history.scale
            weights = logits.amax(dim=0).softmax(dim=1)  # (voters, n)
            for index, token in enumerate(tokens):
                importance = weights[:, max(0, index - reach) : index + reach + 1].amax(dim=1).mean()
                scores[heads, token] = self.importance_weight * importance
            for head in heads:
                redundancy = _slow_redundancy(history.stored_keys[head, tokens])
                scores[head, tokens] -= (1 - self.importance_weight) * redundancy
        return scores

    def __post_init__(self) -> None:
        require_integer("budget", self.budget)
        require_number("importance_weight", self.importance_weight, high=1, ends="[]")
        if self.every is None and self.evict == "always":  # the paper has 128, with budgets from about 1,000
            object.__setattr__(self, "every", min(128, max(8, self.budget // 8)))
        super().__post_init__()


def _redundancy(keys: Tensor, is_candidate: Tensor) -> Tensor:
    """(B, G, S, D) keys in order of position -> (B, G, S). A key's latest copy is not held against it."""
    directions = F.normalize(keys, dim=3) * is_candidate.unsqueeze(3)
    slots = torch.arange(keys.size(2), device=keys.device)
    totals = []
    for rows in slots.split(QUERIES_AT_ONCE):  # all the similarities at once would take S × S
        similarity = (directions[:, :, rows] @ directions.mT).masked_fill(rows[:, None] == slots, 0)
        latest_copy = torch.where(similarity > SIMILAR, slots, -1).amax(dim=3, keepdim=True)
        totals.append(similarity.masked_fill(slots == latest_copy, 0).sum(dim=3))
    candidates = is_candidate.sum(dim=2, keepdim=True)
    return _softmax_over(torch.cat(totals, dim=2) / candidates, is_candidate)


def _softmax_over(x: Tensor, is_candidate: Tensor) -> Tensor:
    """A head that has no candidates gets zeros."""
    return x.masked_fill(~is_candidate, -torch.inf).softmax(dim=-1).nan_to_num()


def _slow_redundancy(keys: Tensor) -> Tensor:
    means = torch.zeros(len(keys), dtype=keys.dtype)
    for index, key in enumerate(keys):
        similarity = torch.cosine_similarity(keys, key[None])
        similarity[index] = 0
        copies = (similarity > SIMILAR).nonzero().flatten()
        similarity[copies[-1:]] = 0
        means[index] = similarity.mean()
    return means.softmax(dim=0)
