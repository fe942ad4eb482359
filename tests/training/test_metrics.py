import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training import metrics
from rllib_llm.training.advantages import dr_grpo
from rllib_llm.training.balancing import balance, load_of
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.evaluation import confidence_interval, evaluation_metrics, pass_at_k
from rllib_llm.training.flops import FlopCounter
from rllib_llm.training.objective import Objective
from rllib_llm.training.plan import plan_update
from rllib_llm.training.samples import Sample
from rllib_llm.training.schedule import learning_rate, peak_rate
from tests.plain import sequence_of
from tests.training.helpers import group_of


def spread_of(measured, name):
    return [measured[f"{name}/{kind}"] for kind in ("min", "mean", "max")]


def test_scores_are_over_sequences_and_advantages_over_tokens():
    group = group_of([1, 0, None], [1, 3, 5])
    group.episodes[1].length_penalty = -1.0
    batch = TrainBatch([group])
    batch.compute_advantages(dr_grpo)
    measured = metrics.advantage_metrics(batch)
    for name in ("critic/score", "critic/rewards"):
        assert spread_of(measured, name) == [-1, 0, 1]
    for name in ("critic/advantages", "critic/returns"):
        assert spread_of(measured, name) == [-1, -0.5, 1]


def test_lengths_are_of_what_is_kept_and_the_unfiltered_score_of_everything():
    kept, tied = group_of([1, 0], [2, 6]), group_of([1, 1], [9, 9], group_id=1)
    kept.episodes[1].finish_reason = "length"
    measured = metrics.rollout_metrics([kept], [kept, tied], weight_version=2)
    assert spread_of(measured, "prompt_length") == [5, 5, 5]
    assert spread_of(measured, "response_length") == [2, 4, 6]
    assert measured["prompt_length/clip_ratio"] == 0
    assert measured["response_length/clip_ratio"] == measured["rollout/tied_group_ratio"] == 0.5
    assert measured["rollout/unfiltered_score/mean"] == 0.75
    assert (measured["rollout/dropped_groups"], measured["rollout/staleness/max"]) == (1, 2)
    assert metrics.total_tokens([kept]) == 18


def test_loads_before_and_after_balancing():
    batch = TrainBatch([group_of([0, 1], [15, 15]), group_of([0, 1], [1, 1], group_id=1)])
    batch.compute_advantages(dr_grpo)
    plan = plan_update(batch.samples, [batch.samples], Objective(), num_learners=2)
    assert metrics.balance_metrics(plan) == {
        "global_seqlen/min": 12,
        "global_seqlen/mean": 26,
        "global_seqlen/max": 40,
        "global_seqlen/minmax_diff": 28,
        "global_seqlen/balanced_min": 26,
        "global_seqlen/balanced_max": 26,
    }


@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 6))
def test_balancing_deals_each_sample_once_and_evenly(lengths, learners):
    samples = [Sample(sequence_of([1], [2] * n), i // 4) for i, n in enumerate(lengths)]
    shards = balance(samples, learners)
    assert sorted(map(id, itertools.chain(*shards))) == sorted(map(id, samples))
    loads = [load_of(shard) for shard in shards]
    assert len(loads) == learners and max(loads) - min(loads) <= max(lengths, default=0) + 1


def test_groups_stay_together_where_balance_allows():
    samples = [Sample(sequence_of([1], [2] * 9), number // 4) for number in range(16)]
    assert [len({s.group_id for s in shard}) for shard in balance(samples, 2)] == [2, 2]


def test_flops_count_each_distinct_token_once(tiny_model):
    policy = load_policy(ModelSpec(tiny_model))
    batch = policy.pack([sequence_of([4, 5], [6, 7]), sequence_of([4, 5], [8, 9])])
    layer = 32 * 32 * 2 + 32 * 16 * 2 + 32 * 64 * 3
    vocabulary, pairs = policy.model.config.vocab_size, 1 + 2 + 3 + 3
    forward = 4 * 2 * 2 * layer + 3 * 2 * 32 * vocabulary + pairs * 2 * 4 * 32
    assert FlopCounter(policy).count(batch, backward=True) == 3 * forward


def test_pass_at_k_is_the_mean_over_all_subsets():
    outcomes = [1, 1, 0, 0, 0, 0]
    for k in range(1, 7):
        subsets = itertools.combinations(outcomes, k)
        assert pass_at_k(6, 2, k) == pytest.approx(np.mean([any(each) for each in subsets]))


def test_confidence_intervals():
    assert confidence_interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert confidence_interval([0.2, 0.4, 0.6, 0.8]) == pytest.approx((0.247, 0.753), abs=1e-3)
    assert all(map(math.isnan, confidence_interval([0.5])))


def test_evaluation_by_source_and_k():
    groups = [group_of([1, 0], source="easy"), group_of([0, 0], source="hard")]
    measured = evaluation_metrics(groups, 1.0, ["easy", "hard"], [])
    assert (measured["score/mean"], measured["pass_at_1"], measured["pass_at_2"]) == (
        0.25,
        0.25,
        0.5,
    )
    assert (measured["source/easy/score/mean"], measured["source/hard/score/mean"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("step", "logged"),
    [
        (100, 5.144855144855142e-06),
        (1000, 9.505227447893712e-05),
        (1100, 9.970509502779952e-05),
        (15100, 5.0992195432390366e-05),
        (30600, 2.500000000000005e-06),
    ],
)
def test_the_schedule_gives_the_rates_of_a_public_training_log(step, logged):
    rates = [learning_rate(s, 1e-4, 1000, 30_000, 2.5e-6) for s in range(step - 99, step + 1)]
    assert np.mean(rates) == pytest.approx(logged, abs=1e-15)


def test_the_rate_stays_without_a_decay_and_follows_an_rllib_schedule():
    assert [learning_rate(step, 3.0, warmup_steps=2) for step in (0, 1, 2, 99)] == [1, 2, 3, 3]
    assert [peak_rate([[0, 1.0], [10, 0.0]], steps) for steps in (0, 5, 20)] == [1, 0.5, 0]


def test_failed_episodes_lower_the_held_out_score_and_unjudged_ones_do_not():
    groups = [group_of([score], group_id=n) for n, score in enumerate([1.0, 1.0, None, None])]
    groups[1].episodes[0].finish_reason, groups[1].episodes[0].env_error = "timeout", "too slow"
    groups[2].episodes[0].grade.error = "the grader raised"
    measured = evaluation_metrics(groups, 1.0, [], [])
    assert measured["score/mean"] == measured["pass_at_1"] == pytest.approx(1 / 3)
