"""95% confidence intervals for a mean over samples, and for the difference of two methods on the same samples.

Answers get Wilson's interval, and the other tasks Student's t over passages, widened where they are skewed. With a
single passage the interval is over tokens, and is too narrow.

The paired interval is cautious for answers, especially under F1, and too narrow when a few passages dominate a KL. For
perplexity it is the interval of the two methods' ratio, so trust its sign more than its ends.
"""

import math
from collections.abc import Sequence
from statistics import fmean as mean
from typing import NamedTuple

Z = 1.96
T_FOR_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # by the degrees of freedom


class Estimate(NamedTuple):
    score: float
    low: float
    high: float

    @property
    def holds_zero(self) -> bool:
        return self.low <= 0 <= self.high


def of_shares(scores: Sequence[float]) -> Estimate:
    """Wilson's interval, for scores from 0 to 1. It stays wide when all samples agree."""
    count = len(scores)
    share = mean(scores)
    pull = Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach)))


def of_passages(values: Sequence[Sequence[float]]) -> Estimate:
    """For each passage's losses or divergences, which are never negative."""
    middle, low, high = _of_mean(_independent_units(values))
    return Estimate(middle, max(0.0, low), high)


def paired_shares(scores: Sequence[float], others: Sequence[float]) -> Estimate:
    """For the mean of `scores` minus `others`, which are from 0 to 1 and belong to the same samples.

    Two methods often agree on nearly every sample, and Student's t alone would take that for certainty. So we add one
    imagined win and one imagined loss, as Bonett and Price (2012) do.
    """
    differences = _differences(scores, others)
    middle, error, t = _student([*differences, 1.0, -1.0])
    return Estimate(mean(differences), max(-1.0, middle - t * error), min(1.0, middle + t * error))


def paired_passages(values: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> Estimate:
    """For the mean of `values` minus `others`. Subtracting passage by passage cancels how hard each one is."""
    return _of_mean(_differences(_independent_units(values), _independent_units(others)))


def _differences(values: Sequence[float], others: Sequence[float]) -> list[float]:
    return [value - other for value, other in zip(values, others, strict=True)]


def _independent_units(values: Sequence[Sequence[float]]) -> Sequence[float]:
    """The tokens of a passage are not independent, so we take whole passages, unless there is only one."""
    return [mean(each) for each in values] if len(values) > 1 else values[0]


def _of_mean(values: Sequence[float]) -> Estimate:
    """Student's t interval, widened on the side of a long tail by Willink's (2005) correction for skewness."""
    count = len(values)
    middle, error, t = _student(values)
    reaches = [-t, t]  # in standard errors
    third_moment = sum((value - middle) ** 3 for value in values)
    if count > 2 and abs(third_moment) > 1e-6 * error**3 > 0:
        skew = third_moment / (6 * count * (count - 1) * (count - 2) * error**3)  # the skewness, over 6 √count
        reaches += [(1 - math.cbrt(1 + 6 * skew * (end - skew))) / (2 * skew) for end in (-t, t)]
    return Estimate(middle, middle + min(reaches) * error, middle + max(reaches) * error)


def _student(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, its standard error, and how many of those a 95% interval reaches to each side."""
    freedom = len(values) - 1
    middle = mean(values)
    error = math.sqrt(sum((value - middle) ** 2 for value in values) / freedom / len(values))
    t = T_FOR_FEW.get(freedom) or Z + 2.4 / freedom + 3 / freedom**2  # within 0.5% of the true quantile
    return middle, error, t
