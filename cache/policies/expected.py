"""Expected Attention (Devoto et al., 2025): score each key by the attention that future queries should give it.

Future queries are unknown, but before RoPE they resemble past ones. If they are Gaussian with mean μ and covariance
Σ, then the expected value of exp(q·k) is exp(μ·k + kᵀΣk / 2). RoPE will rotate them by positions that are unknown
too, so we apply the mean rotation of the next 512. A token's score is its expected weight times its value's norm.

The defaults are those of kvpress's evaluation: the heads compete as in Ada-KV, and a small epsilon is added to each
weight, so that a large value can save a token that no past query wanted. In a short text the epsilon outweighs most
weights, and the latest tokens would lose their lead. So unlike kvpress, we protect a few of those.

The sinks' queries are unlike the rest, so they are left out. Absorbed MLA decodes with other queries than it
prefills with, so there the statistics start again after the prompt, and the latent stands for the value.

Without the protected latest tokens, the method does worse than random eviction on SmolLM2. When it goes on evicting, it
does so after every token, with the statistics of all the queries so far.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policies import Allocation, Evict
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.errors import require_number
from minigpt.kernels.reference import upcast

FUTURE = 512  # positions


@dataclass(frozen=True)
class ExpectedAttention(Scored):
    sinks: int = field(default=4, kw_only=True)
    allocation: Allocation = field(default="adaptive", kw_only=True)
    evict: Evict = field(default="once", kw_only=True)
    epsilon: float = field(default=0.01, kw_only=True)
    """This is added to each expected weight, before that is multiplied by the value's norm. Default: 0.01."""

    def score(self, step: Step) -> Tensor:
        mean, covariance = self._query_statistics(step)  # (B, H, 1, D) and (B, H, D, D)
        if not self.is_due(step.call):
            return torch.zeros_like(step.positions)

        future = step.rope.at(step.call.stop + torch.arange(FUTURE, device=mean.device)[None])
        identity = torch.eye(mean.size(3), dtype=mean.dtype, device=mean.device)[None, None]
        rotation = future.averaged().queries(identity)  # a row q of queries becomes q @ rotation

        kv = step.read()
        heads = mean.size(1)
        keys = _for_each_head(upcast(kv.whole_keys()), heads) @ rotation.mT * step.scale  # (B, H, S, D)
        log_weights = (keys * mean).sum(dim=3) + (keys @ covariance * keys).sum(dim=3) / 2
        is_candidate = _for_each_head(step.positions >= max(self.sinks, step.first_visible), heads)
        weights = log_weights.masked_fill(~is_candidate, -torch.inf).softmax(dim=2).nan_to_num()
        return (weights + self.epsilon) * _for_each_head(upcast(kv.values).norm(dim=3), heads)

    def _query_statistics(self, step: Step) -> tuple[Tensor, Tensor]:
        """Of all the unrotated queries so far, from running sums."""
        queries = upcast(step.unrotated_query[:, :, max(0, self.sinks - step.call.start) :])
        is_expanded = step.expand is not None
        if step.state.get("is expanded") != is_expanded:
            step.state.update({"is expanded": is_expanded, "sums": (0, 0, 0)})
        count, total, products = step.state["sums"]
        count += queries.size(2)
        total = total + queries.sum(dim=2, keepdim=True)
        products = products + queries.mT @ queries
        step.state["sums"] = (count, total, products)
        mean = total / max(1, count)
        return mean, products / max(1, count) - mean.mT @ mean

    @property
    def recent_tokens(self) -> int:
        return min(16, self.budget // 4) if self.recent is None else self.recent

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        positions = range(history.first, history.length)
        unrotated = history.moved(history.queries, [-position for position in positions])
        form = (history.kv_heads, unrotated.size(2))  # absorbed MLA has other queries than the prompt had
        if history.state.get("form") != form:
            history.state.update(form=form, queries=[])
        history.state.setdefault("queries", []).append(unrotated[:, max(0, self.sinks - history.first) :])

        identity = torch.eye(unrotated.size(2), dtype=torch.float64)[:, None].expand(-1, FUTURE, -1)
        rotation = history.moved(identity, list(range(history.length, history.length + FUTURE))).mean(dim=1)
        scores = torch.zeros(history.heads, history.length, dtype=torch.float64)
        first = max(self.sinks, history.first_visible)
        for head, queries in enumerate(torch.cat(history.state["queries"], dim=1) @ rotation):
            candidates = history.stored()[head] & (torch.arange(history.length) >= first)
            logits = queries @ history.keys[head, candidates].T * history.scale  # of each past query, moved forward
            if logits.numel():
                weights = (logits.mean(dim=0) + logits.var(dim=0, correction=0) / 2).softmax(dim=0)
                scores[head, candidates] = (weights + self.epsilon) * history.values[head, candidates].norm(dim=1)
        return scores

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("epsilon", self.epsilon, low=0)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.size(1), dim=1)
