"""95% confidence intervals for a mean over samples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.96
RESAMPLES = 2000


class Estimate(NamedTuple):
    score: float
    low: float
    high: float


def of_shares(scores: Sequence[float]) -> Estimate:
    """Wilson's interval, for scores from 0 to 1. Unlike a bootstrap, it stays wide when all samples agree."""
    count = len(scores)
    mean = sum(scores) / count
    pull = Z**2 / count
    centre = (mean + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return Estimate(mean, min(mean, max(0, centre - reach)), max(mean, min(1, centre + reach)))


def of_passages(values: Sequence[Sequence[float]]) -> Estimate:
    """A bootstrap over whole passages, whose tokens are not independent; or over the tokens, if there is only one."""
    units = np.mean(values, axis=1) if len(values) > 1 else np.array(values[0])
    means = np.random.default_rng(0).choice(units, (RESAMPLES, len(units))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    mean = float(units.mean())
    return Estimate(mean, min(mean, low), max(mean, high))
