"""TOVA (Oren et al., 2024): keep the tokens that the latest query attends to most.

All the heads of a layer average their attention, so they keep the same tokens. As in kvpress, the latest token
always stays.

The paper, "Transformers are Multi-State RNNs", also evicts inside the prompt, which we read in full. We go on evicting
while decoding, where kvpress evicts once.
"""

from dataclasses import dataclass

from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step


@dataclass(frozen=True)
class TOVA(Scored):
    scores_by_attention = True
    scores_row_by_row = True
    between_evictions = "skip"

    def score(self, step: Step) -> Tensor:
        return step.latest_weights().mean(dim=1, keepdim=True)  # (B, 1, S)

    @property
    def recent_tokens(self) -> int:
        return 1 if self.recent is None else self.recent

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        last_query = history.softmax(history.queries, sees)[:, -1]
        return last_query.mean(dim=0).expand(history.heads, -1)
