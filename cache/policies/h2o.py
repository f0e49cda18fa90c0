"""H2O (Zhang et al., 2023): keep the heavy hitters, the tokens that have received the most attention so far.

An old token has had more queries to collect from, so the sum favours it. Half the budget therefore goes to the
latest tokens. The query heads that share a KV head average their attention.

We follow the paper, "H2O: Heavy-Hitter Oracle for Efficient Generative Inference of Large Language Models". kvpress's
ObservedAttentionPress divides by the number of queries, and protects nothing.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step


@dataclass(frozen=True)
class H2O(Scored):
    scores_by_attention = True
    scores_row_by_row = True
    between_evictions = "score"

    def score(self, step: Step) -> Tensor:
        total = step.slot_state("attention")  # (B, G, S)
        total += step.attention_received()
        return total

    @property
    def recent_tokens(self) -> int:
        return self.budget // 2 if self.recent is None else self.recent

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        total = history.softmax(history.queries, sees).sum(dim=1)
        if "total" in history.state:
            total += F.pad(history.state["total"], (0, history.length - history.first))
        history.state["total"] = total
        return total
