"""Means and differences with 95% intervals, for the few seeds that people can afford."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RISK = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean of `count` values. `margin` is half its interval, or None if that is unknown."""

    mean: float
    margin: float | None
    count: int


def estimate(values: Sequence[float]) -> Estimate:
    """Student's interval. A few equal values do not show that the next one will be equal too."""
    error = _standard_error(values)
    margin = _quantile(len(values), RISK) * error if error else None
    return Estimate(float(np.mean(values)), margin, len(values))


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
    prompt_error = _prompt_error(by_prompt, risk)
    margins = [_quantile(len(by_prompt), risk) * prompt_error] if prompt_error else []
    if count > 1:
        samples = [np.subtract(ours, theirs).tolist()] if are_paired else [ours, theirs]
        errors = [_standard_error(sample) for sample in samples]
        if not any(errors):  # Counts of right answers often tie by chance.
            errors[0] = prompt_error
        margins += [_quantile(len(s), risk) * e for s, e in zip(samples, errors, strict=True)]
    return Estimate(float(np.mean(ours) - np.mean(theirs)), math.hypot(*margins) or None, count)


def _prompt_error(leads: Sequence[float], risk: float) -> float:
    """The same lead on every prompt has no spread, and yet is the clearest of results.

    Its margin allows for as many unseen prompts going the other way as could have been missed,
    so that the verdict is the sign test's.
    """
    if (error := _standard_error(leads)) or len(leads) < 2 or abs(leads[0]) < 1e-12:
        return error
    missed = 1 - math.pow(risk / 2, 1 / len(leads))
    return 2 * abs(leads[0]) * missed / _quantile(len(leads), risk)


def _standard_error(values: Sequence[float]) -> float:
    """Zero if the values differ only by rounding."""
    if len(values) < 2 or np.ptp(values) <= 1e-9 * np.abs(values).max():
        return 0.0
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _quantile(count: int, risk: float) -> float:
    from scipy.special import stdtrit  # It is slow to import, and a single run does not need it.

    return float(stdtrit(count - 1, 1 - risk / 2))
