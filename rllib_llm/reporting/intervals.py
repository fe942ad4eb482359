"""Means and differences with 95% intervals, for the few seeds that people can afford."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RISK = 0.05


class Estimate(NamedTuple):
    """A mean of `count` values. `margin` is half its interval, or None if that is unknown."""

    mean: float
    margin: float | None
    count: int


def estimate(values: Sequence[float], risk: float = RISK) -> Estimate:
    """Student's interval. A few equal values do not show that the next one will be equal too."""
    from scipy.special import stdtrit  # It is slow to import, and one run does not need it.

    mean, count = float(np.mean(values)), len(values)
    if np.ptp(values) <= 1e-12 * np.abs(values).max():
        return Estimate(mean, None, count)
    error = float(np.std(values, ddof=1)) / math.sqrt(count)
    return Estimate(mean, float(stdtrit(count - 1, 1 - risk / 2)) * error, count)


def lead(
    ours: Sequence[float],
    theirs: Sequence[float],
    *,
    are_paired: bool,
    by_prompt: Sequence[float] = (),
    num_settings: int = 2,
) -> Estimate:
    """How far one setting's scores, one for each seed, are above another's.

    `by_prompt` has the lead on each held-out prompt. Other prompts would have given another lead,
    which no number of seeds averages out, so the two margins add in squares. Each keeps its own
    quantile, because pooled degrees of freedom are too bold for two or three seeds.

    The best setting is picked after the fact, so the risk is shared among all pairs of settings.
    With one seed on either side, the margin covers the prompts alone.
    """
    risk = RISK / math.comb(num_settings, 2)
    count = min(len(ours), len(theirs))
    samples = [np.subtract(ours, theirs).tolist()] if are_paired else [ours, theirs]
    samples = [*(samples if count > 1 else ()), *([by_prompt] if len(by_prompt) else ())]
    margins = [margin for sample in samples if (margin := estimate(sample, risk).margin)]
    mean = float(np.mean(ours) - np.mean(theirs))
    return Estimate(mean, math.hypot(*margins) if margins else None, count)
