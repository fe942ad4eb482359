import math

import pytest

from rllib_llm.reporting.hints import HintWatcher
from tests.reporting.results import language_model_result

CONFIG = {"lr": 2e-5, "max_response_tokens": 16, "generations_per_prompt": 8, "num_env_runners": 0}


def hints_of(results, **config):
    watcher = HintWatcher()
    return [hint for result in results for hint in watcher.update(result, CONFIG | config)]


def healthy_then(**changes):
    return [language_model_result(), *[language_model_result(**changes)] * 5]


@pytest.mark.parametrize(
    ("changes", "config", "evidence", "setting"),
    [
        (
            {"rollout__tied_group_ratio": 0.95},
            {},
            "95% of groups",
            "generations_per_prompt (now 8)",
        ),
        ({"response_length__clip_ratio": 0.8}, {}, "80% of", "max_response_tokens (now 16)"),
        ({"actor__entropy": 0.05}, {}, "from 0.800 to 0.050", "entropy_coeff"),
        ({"rollout__logprob_gap": 0.3}, {}, "0.300", "engine_kwargs"),
        ({"rollout__importance_masked_ratio": 0.4}, {}, "40%", "importance_mask"),
        ({"rollout__logprob_gap": 0.01}, {"precision": "fp32"}, "0.010", "engine_kwargs"),
        ({"rollout__logprob_gap": 0.3, "rollout__staleness__max": 4}, {}, "0.300", "max_staleness"),
        ({"actor__ppo_kl": -1.96}, {}, "KL -1.96", "lr (now 2e-05)"),
        ({"actor__pg_clipfrac": 0.24}, {}, "24% of tokens", "num_batches_per_update"),
        ({"rollout__reward_failure_ratio": 0.25}, {}, "25%", "on_reward_error"),
        (
            {"rollout__reward_failure_ratio": 0.25, "rollout__reward_timeouts": 16},
            {},
            "16 of them",
            "reward_timeout_s",
        ),
        ({"rollout__env_failures": 4}, {}, "4 of", "env_timeout_s"),
        ({"actor__skipped_updates": 2}, {}, "not finite in 2", "lr"),
        ({"timing_s__dataloading": 18.0}, {"num_env_runners": 2}, "75%", "num_env_runners (now 2)"),
        (
            {"timing_s__dataloading": 18.0},
            {"num_env_runners": 2, "max_staleness": 1, "streaming": False},
            "75%",
            "streaming: true",
        ),
        ({"actor__pg_loss": 1e-8}, {}, "is normal", "reward"),
    ],
)
def test_each_fault_gets_one_hint_with_evidence_and_a_setting(changes, config, evidence, setting):
    [hint] = hints_of(healthy_then(**changes), **config)
    assert evidence in hint.evidence
    assert setting in hint.advice


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rollout__logprob_gap": 0.015},  # bf16 rounding
        {"timing_s__dataloading": 60.0},  # generation, where one process does both
        {"actor__pg_loss": 1e-8, "critic__vf_loss": 0.3},  # not GRPO
        {"actor__pg_loss": 0.0, "actor__grad_norm": 0.0},  # nothing is learnt: not "normal"
        {"actor__entropy": math.nan, "rollout__tied_group_ratio": math.nan},
    ],
)
def test_a_sound_run_gets_no_hint(changes):
    assert hints_of(healthy_then(**changes)) == []


def test_odd_batches_are_no_alarm():
    tied = language_model_result(rollout__tied_group_ratio=1.0)
    assert hints_of([tied, tied, language_model_result()] * 3) == []


def test_stock_entropy_collapses_at_zero_but_not_below():
    def run(entropy):
        return [{"learners/default_policy/entropy": entropy}] * 3

    assert [hint.name for hint in hints_of(run(3e-17))] == ["entropy_collapses"]
    assert hints_of(run(-1.2)) == []
