"""Key norm (Devoto et al., 2024): keep the tokens whose keys are shortest.

In trained models, those tend to get the most attention. The method needs no query, and no attention weights.
Under MLA we measure what is stored, which is the latent together with the rotary key.

The paper is "A Simple and Effective L2 Norm-Based Strategy for KV Cache Compression". We go on evicting while decoding,
where kvpress evicts once.
"""

from dataclasses import dataclass

from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.kernels.reference import upcast


@dataclass(frozen=True)
class KeyNorm(Scored):
    scores_row_by_row = True
    between_evictions = "skip"

    def score(self, step: Step) -> Tensor:
        keys = step.store.read().whole_keys()  # (B, G, S, D)
        return -upcast(keys).norm(dim=3)

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        return -history.stored_keys.square().sum(dim=2).sqrt()
