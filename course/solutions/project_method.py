"""Project 3: a cache method of your own, and a report on it. See project_3_method.md.

    minigpt course grade my_method.py
    python my_method.py

Shapes: B sequences, T new tokens, S slots, H query heads, G KV heads, D head width.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import minigpt
from minigpt.cache.history import History
from minigpt.cache.step import Step
from minigpt.course.checks.project_method import BUDGETS, PROMPT, RIVALS, report_passages

PROJECT = "method"

# For each rival and budget, what your report shows of your method: "better", "worse" or "unclear".
CLAIMS: dict[tuple[str, int], str] = {
    ("random", 16): "better",
    ("streaming", 16): "better",
    ("h2o", 16): "unclear",
    ("tova", 16): "unclear",
    ("random", 32): "better",
    ("streaming", 32): "unclear",
    ("h2o", 32): "better",
    ("tova", 32): "unclear",
}

# In your own words: the idea, what the table shows, and what it can't show.
DISCUSSION = """
The method keeps the tokens that have lately moved attention's output the most. It costs one number for each slot,
which is 3% more bytes, and a distance for each pair of a query and a slot.

It beats random eviction at both budgets, StreamingLLM at 16, and H2O at 32. Its mean is lower in the other four rows
too, but their intervals hold 0, so 24 passages are too few to show a difference there.

This is one small model of characters, on short passages that it wrote itself. The table says nothing of larger
models, of recalling a distant fact, or of speed. Each interval is tested alone, so among eight of them a narrow win,
such as that over H2O at 32, could be luck.
"""


@dataclass(frozen=True)
class Method(minigpt.Scored):
    """Keep the tokens that have lately moved attention's output the most.

    Evicting a token of weight a and value v moves the output o by a (o - v) / (1 - a). So a token whose value is
    close to the output can go, however much attention it gets. We score by a |o - v|, which stays finite at a = 1.
    """

    decay: float = 0.9  # each new token multiplies the older queries' votes by this
    recent: int = 4

    def score(self, step: Step) -> Tensor:
        """How much each slot is worth keeping: (B, G, S)."""
        weights = step.weights().unflatten(1, (step.kv_heads, -1))  # (B, G, H / G, T, S)
        values = step.store.read().values.unsqueeze(2)  # (B, G, 1, S, D)
        outputs = weights @ values  # (B, G, H / G, T, D)
        distances = torch.cdist(outputs, values)  # (B, G, H / G, T, S)
        influence = (weights * distances).mean(dim=2)  # (B, G, T, S)

        new = influence.size(2)
        ages = torch.arange(new - 1, -1, -1).to(influence)
        total = step.slot_state("influence")
        total *= self.decay**new
        total += self.decay**ages @ influence
        return total

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        """The same scores, by position and for each query head: (H, S). `sees` is this call's (H, T, S) mask."""
        total = torch.zeros(history.heads, history.length, dtype=torch.float64)
        if "total" in history.state:
            total[:, : history.first] = history.state["total"]
        for weights in history.softmax(history.queries, sees).unbind(dim=1):  # one query's: (H, S)
            output = (weights[:, :, None] * history.values).sum(dim=1, keepdim=True)  # (H, 1, D)
            total = self.decay * total + weights * (output - history.values).norm(dim=2)
        history.state["total"] = total
        return total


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
    with torch.no_grad():
        full = model(passages)[:, PROMPT:].log_softmax(dim=2)  # (B, scored tokens, vocab_size)

    model(passages[:, :PROMPT], cache)  # its logits come before any eviction, so they are not scored
    steps = [model(token, cache) for token in passages[:, PROMPT:].split(1, dim=1)]
    compressed = torch.cat(steps, dim=1).log_softmax(dim=2)

    of_each_token = (full.exp() * (full - compressed)).sum(dim=2)
    return of_each_token.mean(dim=1).tolist()


def paired_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The mean of ours minus theirs, and the low and high ends of its 95% interval. Both scored the same passages."""
    differences = [our - their for our, their in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(differences)
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    freedom = len(differences) - 1
    t = 1.96 + 2.4 / freedom + 3 / freedom**2
    return mean, mean - t * standard_error, mean + t * standard_error


def sweep(model: minigpt.Model, passages: Tensor, budgets: Sequence[int]) -> list[Comparison]:
    """Compare your method with each of RIVALS, at each budget."""
    rows = []
    for budget in budgets:
        our_cache = model.new_cache(Method(budget=budget))
        ours = divergences(model, passages, our_cache)
        for rival, options in RIVALS.items():
            their_cache = model.new_cache(rival, budget=budget, **options)
            theirs = divergences(model, passages, their_cache)
            difference, low, high = paired_interval(ours, theirs)
            row = Comparison(
                rival=rival,
                budget=budget,
                our_bytes=our_cache.nbytes // len(passages),
                their_bytes=their_cache.nbytes // len(passages),
                our_divergence=statistics.fmean(ours),
                their_divergence=statistics.fmean(theirs),
                difference=difference,
                low=low,
                high=high,
            )
            rows.append(row)
    return rows


def main() -> None:
    """Print the report: the sweep of the zoo's gqa model over `report_passages(model)`, and then DISCUSSION."""
    model, _ = minigpt.load("gqa")
    passages = report_passages(model)
    print(f"KL divergence from the full cache, in nats per token, on {len(passages)} passages. Lower is better.\n")
    print("rival      budget  our bytes  their bytes  our KL  their KL  difference   paired 95% interval  ours is")
    for row in sweep(model, passages, BUDGETS):
        sizes = f"{row.budget:>6}  {row.our_bytes:>9,}  {row.their_bytes:>11,}"
        scores = f"{row.our_divergence:>6.4f}  {row.their_divergence:>8.4f}  {row.difference:>+10.4f}"
        interval = f"{row.low:>+9.4f} to {row.high:+.4f}"
        claim = CLAIMS.get((row.rival, row.budget), "")
        print(f"{row.rival:<9}  {sizes}  {scores}  {interval}  {claim}")
    print(DISCUSSION)


if __name__ == "__main__":
    main()
