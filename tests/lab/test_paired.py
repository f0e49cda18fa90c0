"""The sweep's paired intervals cover the truth as often as they claim, and its table shows which ranks are real."""

import re

import numpy as np
import pytest
from scipy import stats

from minigpt.lab import intervals
from minigpt.lab.entrants import FULL, Entrant
from minigpt.lab.ranking import rows_of
from minigpt.lab.tasks import Sample
from minigpt.lab.trials import Trial
from minigpt.report.sweep import SweepResult


def coverage(values, others, truth):
    """Both are (runs, passages, 1)."""
    estimates = map(intervals.paired_passages, values.tolist(), others.tolist())
    return np.mean([low <= truth <= high for _, low, high in estimates])


@pytest.mark.parametrize("count", [3, 6, 20])
def test_the_interval_of_a_continuous_score_covers_93_to_97_percent(count):
    difficulty, noise, other_noise = np.random.default_rng(0).normal(size=(3, 2000, count, 1))
    assert 0.93 <= coverage(5 * difficulty + noise + 0.3, 5 * difficulty + other_noise, 0.3) <= 0.97


def test_the_interval_of_a_skewed_score_covers_93_to_97_percent():
    divergences = np.random.default_rng(0).lognormal(sigma=0.5, size=(4000, 6, 1))
    assert 0.93 <= coverage(divergences, 0 * divergences, np.exp(0.5**2 / 2)) <= 0.97


@pytest.mark.parametrize("count", [6, 20, 50])
def test_the_interval_of_a_binary_score_covers_93_percent_however_few_pairs_differ(count):
    """The coverage is exact: it sums the probabilities of all the outcomes whose interval holds the truth."""
    outcomes = [
        (wins, losses, count - wins - losses) for wins in range(count + 1) for losses in range(count + 1 - wins)
    ]
    estimates = [
        intervals.paired_shares([1] * wins + [0] * (losses + ties), [0] * wins + [1] * losses + [0] * ties)
        for wins, losses, ties in outcomes
    ]
    _, low, high = np.array(estimates).T
    for win in (0, 1, 3, 5, 10, 20, 50, 90):  # per cent
        for loss in (0, 1, 5, 10):
            chances = stats.multinomial.pmf(outcomes, count, np.array([win, loss, 100 - win - loss]) / 100)
            truth = (win - loss) / 100
            assert chances[(low <= truth) & (truth <= high)].sum() >= 0.93


def test_the_table_tells_apart_methods_whose_own_intervals_overlap():
    found = {"full": 40, "good": 24, "as good": 23, "worse": 16}  # each finds the first so many of 40 needles
    entrants = [FULL, *(Entrant(name, name, budget=8) for name in list(found)[1:])]
    trials = [[Trial(1, 1, "7" * (number < count)) for count in found.values()] for number in range(40)]
    rows = rows_of("needle", entrants, "good", [Sample([], [], ("7",))] * 40, trials)
    assert rows[3].high > rows[1].low
    assert [row.difference for row in rows] == pytest.approx([0.4, 0, -0.025, -0.2])
    lines = repr(SweepResult("model", 8, "after", 0, rows, "good")).splitlines()[3:7]
    cells = [re.split(r"\s{2,}", line) for line in lines]
    assert [(row[0], row[-3]) for row in cells] == [
        ("1. full", "none"),
        ("2. good", "3"),
        ("3. as good", "2"),
        ("4. worse", "none"),
    ]
