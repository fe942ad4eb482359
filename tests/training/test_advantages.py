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
