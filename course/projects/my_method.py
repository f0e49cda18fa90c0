"""Project 3: a cache method of your own, and a report on it. See project_3_method.md.

    minigpt course grade my_method.py
    python my_method.py

Shapes: B sequences, T new tokens, S slots, H query heads, G KV heads, D head width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

import minigpt
from minigpt.cache.history import History
from minigpt.cache.step import Step
from minigpt.course.checks.project_method import BUDGETS, PROMPT, RIVALS, report_passages  # noqa: F401

PROJECT = "method"

# For each rival and budget, what your report shows of your method: "better", "worse" or "unclear".
CLAIMS: dict[tuple[str, int], str] = {}  # such as {("h2o", 16): "unclear"}

# In your own words: the idea, what the table shows, and what it can't show.
DISCUSSION = ""


@dataclass(frozen=True)
class Method(minigpt.Scored):
    """Say here what your method keeps, and why. Its settings are fields, each with a type and a default."""

    def score(self, step: Step) -> Tensor:
        """How much each slot is worth keeping: (B, G, S)."""
        raise NotImplementedError

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        """The same scores, by position and for each query head: (H, S). `sees` is this call's (H, T, S) mask."""
        raise NotImplementedError


class Comparison(NamedTuple):
    """One row of the report: your method and one rival, at one budget."""

    rival: str
    budget: int
    our_bytes: int  # of one passage's cache, after its last token
    their_bytes: int
    our_divergence: float  # the mean over the passages
    their_divergence: float
    difference: float  # ours minus theirs, so below 0 is better
    low: float  # the ends of the difference's paired 95% interval
    high: float


def divergences(model: minigpt.Model, passages: Tensor, cache: minigpt.Cache) -> list[float]:
    """Feed (B, tokens) passages through an empty cache. Returns each one's mean KL(full cache ‖ this cache)."""
    raise NotImplementedError


def paired_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The mean of ours minus theirs, and the low and high ends of its 95% interval. Both scored the same passages."""
    raise NotImplementedError


def sweep(model: minigpt.Model, passages: Tensor, budgets: Sequence[int]) -> list[Comparison]:
    """Compare your method with each of RIVALS, at each budget."""
    raise NotImplementedError


def main() -> None:
    """Print the report: the sweep of the zoo's gqa model over `report_passages(model)`, and then DISCUSSION."""
    raise NotImplementedError


if __name__ == "__main__":
    main()
