"""The statistics, against scipy's tests and against simulated sweeps in which nothing differs."""

import numpy as np
import pytest
from scipy import stats

from rllib_llm.reporting.intervals import estimate, lead


def test_a_mean_and_a_paired_lead_have_students_interval():
    ours, theirs = [0.61, 0.72, 0.8], [0.55, 0.7, 0.71]
    for found, test in (
        (estimate(ours), stats.ttest_1samp(ours, 0)),
        (lead(ours, theirs, are_paired=True), stats.ttest_rel(ours, theirs)),
    ):
        interval = found.mean - found.margin, found.mean + found.margin
        assert interval == pytest.approx(tuple(test.confidence_interval()))


def test_equal_seeds_are_no_certainty():
    assert estimate([0.1 + 0.2, 0.3, 0.3]).margin is None
    assert lead([0.9] * 3, [0.8] * 3, are_paired=True).margin is None
    by_prompt = [1] * 2 + [0] * 18
    one_seed = lead([0.9], [0.8], are_paired=False, by_prompt=by_prompt)
    tied = lead([0.9] * 3, [0.8] * 3, are_paired=True, by_prompt=by_prompt)
    assert tied.margin > one_seed.margin > 0.1


@pytest.mark.parametrize("prompts", [2, 5, 6, 64])
def test_the_same_lead_on_every_prompt_gets_the_verdict_of_the_sign_test(prompts):
    found = lead([1], [0], are_paired=False, by_prompt=[1] * prompts)
    assert (found.mean > found.margin) == (stats.binomtest(prompts, prompts).pvalue < 0.05)


def alarm_rate(settings, seeds, *, seed_noise, prompt_noise, gain=0.0, paired=True, sweeps=400):
    """How often the best setting is declared ahead of another. The first is better by `gain`."""
    rng, alarms, prompts = np.random.default_rng(0), 0, 64
    for _ in range(sweeps):
        logits = (
            rng.normal(0, 1.5, prompts)
            + rng.normal(0, 0.5, (1 if paired else settings, seeds, 1))
            + rng.normal(0, seed_noise, (settings, seeds, 1))
            + rng.normal(0, prompt_noise, (settings, 1, prompts))
        )
        logits[0] += gain
        right = (rng.logistic(size=logits.shape) < logits).astype(float)
        best, *rivals = sorted(right, key=np.mean, reverse=True)
        leads = (
            lead(
                best.mean(1),
                rival.mean(1),
                are_paired=paired,
                by_prompt=(best - rival).mean(0),
                num_settings=settings,
            )
            for rival in rivals
        )
        alarms += any(found.margin is not None and found.mean > found.margin for found in leads)
    return alarms / sweeps


@pytest.mark.parametrize(
    ("settings", "seeds", "seed_noise", "prompt_noise", "paired"),
    [
        (2, 2, 1.5, 0, True),  # Counts of right answers often tie between two seeds.
        (2, 3, 1.5, 0, False),
        (6, 5, 1.5, 0, True),  # The best of six is ahead of the worst by luck alone.
        (2, 20, 0, 2, True),  # Many seeds do not average out the choice of prompts.
    ],
)
def test_false_alarms_stay_within_one_in_twenty(settings, seeds, seed_noise, prompt_noise, paired):
    noise = {"seed_noise": seed_noise, "prompt_noise": prompt_noise}
    assert alarm_rate(settings, seeds, paired=paired, **noise) <= 0.05


def test_a_real_difference_is_found():
    assert alarm_rate(2, 5, seed_noise=0.2, prompt_noise=0.5, gain=2, sweeps=100) > 0.9
