"""KeyDiff (Park et al., 2025): keep the tokens whose keys point furthest from the average direction.

Keys that are unlike the others tend to get the most attention. The method needs no query, and no attention weights.
The paper also evicts after each block of a long prompt. We read the whole prompt first, as for every scorer.

The paper is "KeyDiff: Key Similarity-Based KV Cache Eviction".
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.kernels.reference import upcast


@dataclass(frozen=True)
class KeyDiff(Scored):
    scores_row_by_row = True
    between_evictions = "skip"

    def score(self, step: Step) -> Tensor:
        directions = F.normalize(upcast(step.store.read().whole_keys()), dim=3)  # (B, G, S, D)
        is_visible = (step.positions >= step.first_visible).unsqueeze(3)  # not empty, and inside any sliding window
        anchor = F.normalize((directions * is_visible).sum(dim=2, keepdim=True), dim=3)  # (B, G, 1, D)
        return -(directions * anchor).sum(dim=3)

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        scores = []
        for keys, is_stored in zip(history.stored_keys, history.stored(), strict=True):
            tokens = [token for token in range(history.first_visible, history.length) if is_stored[token]]
            anchor = sum((keys[token] / keys[token].norm() for token in tokens), torch.zeros_like(keys[0]))
            scores.append(-torch.cosine_similarity(keys, anchor[None]))
        return torch.stack(scores)
