"""Random eviction, the baseline that a scoring method must beat. It keeps the sinks, as any sensible method does."""

from dataclasses import dataclass, field

from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policies import Evict
from minigpt.cache.policy import random_scores
from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.errors import require_seed


@dataclass(frozen=True)
class Random(Scored):
    sinks: int = field(default=4, kw_only=True)
    evict: Evict = field(default="once", kw_only=True)
    seed: int = 0

    between_evictions = "skip"

    def score(self, step: Step) -> Tensor:
        positions = step.positions
        length = step.call.stop
        by_position = random_scores(positions.size(1), length, (self.seed, step.layer, length), positions.device)
        return by_position.expand(len(positions), -1, -1).gather(2, positions.clamp(min=0))

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        by_position = random_scores(
            history.sets, history.length, (self.seed, history.layer, history.length), sees.device
        )
        return by_position.repeat_interleave(history.heads // history.sets, dim=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_seed(self.seed)
