"""SnapKV (Li et al., 2024): the prompt's last queries vote, once, on which of its tokens the answer will need.

A token's votes are the attention that it gets from those queries. The paper's code chooses for each query head,
and so copies the keys and values for each. We average the votes of a KV head's query heads, as kvpress does, so
that GQA keeps its saving. Where all heads share a field, as in MLA, they share one choice.

The paper is "SnapKV: LLM Knows What You are Looking for Before Generation". Our defaults are its own: 32 voters, and
max pooling over 7 tokens.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policies import Evict
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.config import AUTO
from minigpt.errors import require, require_choice, require_integer


@dataclass(frozen=True)
class Voting(Scored):
    """What SnapKV shares with R-KV: the latest queries vote, and their own tokens are always kept."""

    observation_window: int = AUTO
    """How many of the latest queries vote. Default: 32 for snapkv and 8 for rkv, or half the budget if that is less."""
    kernel_size: int = 7
    """How many neighbouring tokens share their votes. Default: 7."""

    most_voters: ClassVar[int] = 32

    def voters(self, step: Step) -> Tensor:
        """A prompt's voters may be spread over several chunks, so each chunk hands its last queries on to the next."""
        earlier_voters = step.state.pop("voters", [])
        voters = torch.cat([*earlier_voters, step.query], dim=2)[:, :, -self.observation_window :]
        if self.budget < step.call.prompt_length and step.call.stop < step.call.prompt_length:
            step.state["voters"] = [voters.clone()]
        return voters

    def first_needed(self, step: Step) -> int:
        """Voters that wait for the end of the prompt must still find what they saw."""
        first_voter = step.call.prompt_length - self.observation_window
        voters_waiting = max(0, step.call.stop - first_voter) if "voters" in step.state else 0
        return max(0, super().first_needed(step) - voters_waiting)

    @property
    def recent_tokens(self) -> int:
        return max(self.observation_window, self.recent or 0)

    def __post_init__(self) -> None:
        require_integer("budget", self.budget)
        require_integer("observation_window", self.observation_window)
        require_integer("kernel_size", self.kernel_size, high=1023)
        if self.observation_window is None:
            object.__setattr__(self, "observation_window", max(1, min(self.most_voters, self.budget // 2)))
        require(self.kernel_size % 2, f"kernel_size {self.kernel_size} has no centre; give an odd one.")
        require(
            self.budget > self.observation_window,
            f"budget {self.budget} must be above the observation window of {self.observation_window}; raise it.",
        )
        super().__post_init__()


@dataclass(frozen=True)
class SnapKV(Voting):
    pooling: Literal["max", "average"] = "max"
    """How neighbours share their votes. Default: max."""
    evict: Evict = field(default="once", kw_only=True)

    def score(self, step: Step) -> Tensor:
        voters = self.voters(step)
        if not self.is_due(step.call):
            return torch.zeros_like(step.positions)
        votes = step.weights(voters).sum(dim=2)  # (B, H, S)
        return self._pooled(votes, step)

    def _pooled(self, votes: Tensor, step: Step) -> Tensor:
        """Pooling lets a token's neighbours share its votes, so that whole phrases survive."""
        positions = step.positions.repeat_interleave(votes.size(1) // step.positions.size(1), dim=1).clamp(min=0)
        in_order = votes.new_zeros(*votes.shape[:2], step.call.stop).scatter_add_(2, positions, votes)
        in_order[:, :, -self.observation_window :] = 0  # the voters' own tokens are always kept, and share nothing
        pool = F.max_pool1d if self.pooling == "max" else F.avg_pool1d
        return pool(in_order, self.kernel_size, stride=1, padding=self.kernel_size // 2).gather(2, positions)

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        weights = list(history.softmax(history.queries, sees).unbind(dim=1))  # each query's, (H, S)
        if not history.decoding:
            earlier = history.state.get("weights", [])
            weights = [F.pad(each, (0, len(weights))) for each in earlier] + weights
        history.state["weights"] = weights[-self.observation_window :]
        votes = torch.stack(history.state["weights"]).sum(dim=0)

        candidates = history.length - self.observation_window
        reach = self.kernel_size // 2
        pooled = torch.zeros_like(votes)
        for token in range(candidates):
            near = votes[:, max(0, token - reach) : min(candidates, token + reach + 1)]
            pooled[:, token] = near.amax(dim=1) if self.pooling == "max" else near.sum(dim=1) / self.kernel_size
        return pooled

    @property
    def chunk_invariant(self) -> bool:  # type: ignore[override]
        return self.evict == "once"

    def __post_init__(self) -> None:
        require_choice("pooling", self.pooling, ("max", "average"))
        super().__post_init__()
