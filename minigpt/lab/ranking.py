"""From a task's trials to its rows: each method's score, and how it compares with the others on the same samples."""

from collections.abc import Sequence
from statistics import mean

from minigpt.lab import intervals
from minigpt.lab.entrants import Entrant
from minigpt.lab.intervals import Estimate
from minigpt.lab.tasks import TEXT_TASKS, Sample
from minigpt.lab.trials import Trial, perplexity_of
from minigpt.report.sweep import Row

Values = list[list[float]]  # for each sample, its tokens' losses or divergences, or else its answer's one score


def rows_of(
    task: str, entrants: list[Entrant], baseline: str, samples: list[Sample], trials: list[list[Trial]]
) -> list[Row]:
    """`trials` has a list for each sample, with a trial for each entrant."""
    trials_of = list(zip(*trials, strict=True))
    values = [_values(task, samples, each) for each in trials_of]
    rows = []
    for index, (entrant, own) in enumerate(zip(entrants, trials_of, strict=True)):
        base = entrants.index(_baseline_for(entrant, entrants, baseline))
        difference = Estimate(0.0, 0.0, 0.0) if base == index else _difference(task, values[index], values[base])
        ties = []
        for other, of_other in zip(entrants, values, strict=True):
            is_rival = other is not entrant and (entrant.budget in (None, other.budget) or other.budget is None)
            if is_rival and _difference(task, values[index], of_other).holds_zero:
                ties.append((other.name, other.budget))
        score = _score(task, values[index])
        cache_bytes = round(mean(trial.cache_bytes for trial in own))
        tokens_read = mean(trial.tokens_read for trial in own)
        metric = samples[0].metric if samples[0].references else None
        rows.append(
            Row(
                entrant.name,
                entrant.budget,
                task,
                *score,
                cache_bytes,
                tokens_read,
                len(own),
                *difference,
                ties,
                metric,
            )
        )
    return rows


def _baseline_for(entrant: Entrant, entrants: list[Entrant], baseline: str) -> Entrant:
    """The baseline at this entrant's budget, or else at the largest one that it has."""
    candidates = [each for each in entrants if each.name == baseline]
    return max(candidates, key=lambda each: (each.budget == entrant.budget, each.budget or 0))


def _values(task: str, samples: list[Sample], trials: Sequence[Trial]) -> Values:
    if task in TEXT_TASKS:
        return [trial.losses if task == "perplexity" else trial.divergences for trial in trials]
    return [[sample.score(trial.answer)] for sample, trial in zip(samples, trials, strict=True)]


def _score(task: str, values: Values) -> Estimate:
    if task not in TEXT_TASKS:
        return intervals.of_shares([score for (score,) in values])
    in_nats = intervals.of_passages(values)
    return Estimate(*map(perplexity_of, in_nats)) if task == "perplexity" else in_nats


def _difference(task: str, values: Values, others: Values) -> Estimate:
    if task not in TEXT_TASKS:
        return intervals.paired_shares([score for (score,) in values], [score for (score,) in others])
    in_nats = intervals.paired_passages(values, others)
    if task != "perplexity":
        return in_nats
    # A difference of losses is a ratio of perplexities. We give it as a change in the other method's perplexity.
    of_other = _score(task, others).score
    return Estimate(*(of_other * (perplexity_of(nats) - 1) for nats in in_nats))
