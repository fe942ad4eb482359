import math
import statistics

import numpy as np
import pytest
import torch

from rllib_llm.errors import ConfigError
from rllib_llm.training.advantages import ESTIMATORS, GROUP_ESTIMATORS
from rllib_llm.training.batch import TrainBatch, overlong_penalty
from rllib_llm.training.samples import gather, scatter
from tests.plain import sequence_of
from tests.training.helpers import episode_of, group_of


def computed(name, groups, known=None, **options):
    batch = TrainBatch(groups)
    for key, values in (known or {}).items():
        scatter(batch.samples, key, torch.tensor(values))
    batch.compute_advantages(ESTIMATORS.get(name, name), **options)
    return batch


def advantages(*arguments, **options):
    return gather(computed(*arguments, **options).samples, "advantages").tolist()


def whitened(values):
    return [(v - statistics.mean(values)) / (statistics.stdev(values) + 1e-6) for v in values]


def test_one_success_in_sixteen_gives_the_advantage_that_verl_logs():
    found = advantages("grpo", [group_of([1] + [-1] * 15)])
    assert found == pytest.approx([3.7499925] + [-0.2499995] * 15, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [-2 / math.sqrt(7), -1 / math.sqrt(7), 3 / math.sqrt(7), 0.707106, -0.707106]),
        ("dr_grpo", [-2, -1, 3, 0.5, -0.5]),
        ("rloo", [0 - 3, 1 - 2.5, 5 - 0.5, 1, -1]),
    ],
)
def test_group_estimators_compare_by_group_id_even_where_prompts_are_equal(name, expected):
    groups = [group_of([0, 1, 5], group_id=7), group_of([11, 10], group_id=3)]
    assert advantages(name, groups) == pytest.approx(expected, abs=1e-5)


def test_an_episode_without_a_score_leaves_the_baseline_and_the_loss():
    assert advantages("grpo", [group_of([1, 1, None])]) == [0, 0]
    assert advantages("rloo", [group_of([1, None, 0])]) == [1, -1]
    assert advantages("grpo", [group_of([1, None])]) == [0]


@pytest.mark.parametrize("name", [*GROUP_ESTIMATORS, "reinforce_plus_plus"])
def test_rounding_residue_is_not_spread(name):
    group = group_of([0.1 + 0.2] * 7 + [0.3])
    assert group.is_tied
    assert advantages(name, [group]) == [0] * 8


def test_equal_scores_get_equal_leave_one_out_advantages():
    *equal, lowest = advantages("rloo", [group_of([0.35] * 7 + [0])])
    assert len(set(equal)) == 1
    assert (equal[0], lowest) == pytest.approx((0.05, -0.35))


def test_reinforce_plus_plus_whitens_discounted_returns_over_the_batch():
    found = advantages("reinforce_plus_plus", [group_of([1, 4], [3, 2])], gamma=0.5)
    assert found == pytest.approx(whitened([0.25, 0.5, 1, 2, 4]), abs=1e-6)


def test_gae_follows_its_recursion_within_each_episode():
    values = [0.5, 0.2, 0.4, 1.0]
    batch = computed("gae", [group_of([1, 2], [3, 1])], {"values": values}, gamma=0.9, lambda_=0.5)
    third = 1 - 0.4
    second = (0.9 * 0.4 - 0.2) + 0.45 * third
    raw = [(0.9 * 0.2 - 0.5) + 0.45 * second, second, third, 2 - 1.0]
    assert gather(batch.samples, "advantages").tolist() == pytest.approx(whitened(raw), abs=1e-5)
    assert gather(batch.samples, "returns").tolist() == pytest.approx(np.add(raw, values))


def test_distillation_is_the_teachers_log_prob_less_the_students():
    known = {"teacher_logprobs": [-1.0, -3.0], "old_logprobs": [-2.0, -2.5]}
    assert advantages("distillation", [group_of([0], [2])], known) == [1, -0.5]


def test_a_kl_in_the_reward_is_charged_per_token():
    known = {"reference_logprobs": [-1.0, -2.0, -1.0], "old_logprobs": [-0.5, -1.0, -2.0]}
    batch = computed("dr_grpo", [group_of([1, 1], [2, 1])], known, kl_coeff=0.1)
    assert batch.rewards.tolist() == pytest.approx([1 - 0.15, 1 + 0.1])
    assert gather(batch.samples, "advantages").tolist() == pytest.approx([-0.125, -0.125, 0.125])


@pytest.mark.parametrize("name", ["grpo", "reinforce_plus_plus", "gae"])
def test_the_first_action_gets_credit_for_a_reward_after_the_second(name):
    group = group_of([0, 0])
    for episode, reward in zip(group.episodes, (1.0, 0.0), strict=True):
        episode.sequences = [sequence_of([4], [5]), sequence_of([4, 5, 6], [7])]
        episode.turn_lengths, episode.turn_rewards = [1, 1], [0.0, reward]
    found = advantages(name, [group], {"values": [0.0] * 4})
    assert found[0] == found[1] > 0 > found[2]


@pytest.mark.parametrize(("length", "penalty"), [(10, 0), (16, 0), (17, -0.25), (20, -1)])
def test_the_overlong_penalty_falls_linearly_through_the_buffer(length, penalty):
    assert overlong_penalty(episode_of(1, turn_lengths=[length]), 20, 4) == penalty


def test_length_shaping_does_not_untie_a_group():
    group = group_of([1, 1])
    group.episodes[0].length_penalty = -0.5
    assert group.is_tied
    assert advantages("dr_grpo", [group]) == [-0.25, 0.25]


def test_an_estimator_of_your_own_gives_a_value_per_episode_or_is_refused():
    def above_the_worst(batch):
        return batch.rewards - batch.over_group(batch.rewards, "amin")

    assert advantages(above_the_worst, [group_of([3, 1], [2, 1])]) == [2, 2, 0]
    for broken in (lambda batch: batch.rewards[:1], lambda batch: batch.rewards / 0):
        with pytest.raises(ConfigError, match="one per episode"):
            advantages(broken, [group_of([3, 1], [2, 1])])


def plain_advantages(name, groups, known, gamma, lambda_, kl_coeff):
    """Advantages and returns by token, and rewards by episode, from a loop over Python's floats."""
    raw, returns, totals, start = [], [], [], 0
    for episode in (episode for group in groups for episode in group.episodes):
        own = {key: values[start:][: episode.response_length] for key, values in known.items()}
        start += episode.response_length
        rewards = []
        for length, reward in zip(episode.turn_lengths, episode.turn_rewards, strict=True):
            rewards += [0.0] * (length - 1) + [reward]
        rewards[-1] += episode.grade.score
        later, error, following, rows = 0.0, 0.0, 0.0, []
        for t in reversed(range(len(rewards))):
            rewards[t] -= kl_coeff * (own["old_logprobs"][t] - own["reference_logprobs"][t])
            later, value = rewards[t] + gamma * later, own["values"][t]
            error, following = rewards[t] + gamma * (following + lambda_ * error) - value, value
            gap = own["teacher_logprobs"][t] - own["old_logprobs"][t]
            rows.append(({"gae": error, "distillation": gap}.get(name, later), error + value))
        raw += [row[0] for row in reversed(rows)]
        returns += [row[1] for row in reversed(rows)]
        totals.append(sum(rewards))
    if name not in GROUP_ESTIMATORS:
        return raw if name == "distillation" else whitened(raw), returns, totals
    found, left = [], iter(totals)
    for group in groups:
        rewards = [next(left) for _ in group.episodes]
        scale = {"grpo": 1 / (statistics.stdev(rewards) + 1e-6), "dr_grpo": 1, "rloo": 3 / 2}[name]
        for episode, reward in zip(group.episodes, rewards, strict=True):
            found += [scale * (reward - statistics.mean(rewards))] * episode.response_length
    return found, returns, totals


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("seed", range(8))
def test_every_estimator_equals_a_plain_loop(name, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("rllib_llm.training.batch.PART_TOKENS", [1, 40, 500, 10**6][seed % 4])
    groups = [
        group_of(rng.normal(size=3).tolist(), [*rng.choice([1, 2, 16, 17, 256, 300], 3)], group_id)
        for group_id in rng.permutation(9)[:3].tolist()
    ]
    episodes = [episode for group in groups for episode in group.episodes]
    for episode in episodes:
        ends = np.unique(
            [0, *rng.integers(episode.response_length, size=2), episode.response_length]
        )
        episode.turn_lengths = np.diff(ends).tolist()
        episode.turn_rewards = rng.normal(size=len(ends) - 1).tolist()
    size = sum(episode.response_length for episode in episodes)
    keys = ("old_logprobs", "reference_logprobs", "teacher_logprobs", "values")
    known = {key: rng.standard_normal(size, np.float32).tolist() for key in keys}
    gamma, lambda_ = [(1.0, 1.0), (0.999, 0.95), (0.0, 1.0), (1.0, 0.0), (0.5, 0.9)][seed % 5]
    options = {"gamma": gamma, "lambda_": lambda_, "kl_coeff": 0.1 * (seed % 3)}
    expected = plain_advantages(name, groups, known, **options)
    # A user's function gets the whole batch at once, and may hand it to one of ours.
    for estimator in (name, lambda batch: ESTIMATORS[name](batch)):
        batch = computed(estimator, groups, known, **options)
        found = gather(batch.samples, "advantages"), gather(batch.samples, "returns"), batch.rewards
        for values, plain in zip(found, expected, strict=True):
            np.testing.assert_allclose(values, plain, rtol=2e-7, atol=1e-10)
