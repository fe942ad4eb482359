import math
import random

import numpy as np
import pytest

from rllib_llm.reporting.hints import HintWatcher
from rllib_llm.reporting.logs.run import Run
from tests.reporting.results import language_model_result

CONFIG = {"lr": 2e-5, "max_response_tokens": 16, "generations_per_prompt": 8, "num_env_runners": 0}

HALF_WAY = {"rollout__unfiltered_score__mean": 0.5}


def hints_of(results, **config):
    watcher = HintWatcher()
    return [hint for result in results for hint in watcher.update(result, CONFIG | config)]


def healthy_then(**changes):
    return [language_model_result(), *[language_model_result(**changes)] * 5]


@pytest.mark.parametrize(
    ("changes", "config", "evidence", "setting"),
    [
        ({"rollout__tied_group_ratio": 0.95, **HALF_WAY}, {}, "95% of groups", "curriculum"),
        ({"actor__entropy": 0.05}, {}, "from 0.800 to 0.050", "entropy_coeff"),
        ({"rollout__logprob_gap": 0.3}, {}, "0.300", "engine_kwargs"),
        ({"rollout__importance_masked_ratio": 0.4}, {}, "40%", "importance_mask"),
        ({"rollout__logprob_gap": 0.01}, {"precision": "fp32"}, "0.010", "engine_kwargs"),
        ({"rollout__logprob_gap": 0.3, "rollout__staleness__max": 4}, {}, "0.300", "max_staleness"),
        ({"actor__ppo_kl": -1.96}, {}, "KL -1.96", "lr (now 2e-5)"),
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
        {"rollout__logprob_gap": 0.15, "rollout__staleness__max": 1},
        {"timing_s__dataloading": 60.0},  # generation, where one process does both
        {"actor__pg_loss": 1e-8},  # nothing shows yet that it learns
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


def run_of(count, **curves):
    """Each curve is a value, or a list whose last value goes on."""
    keys = {
        "reward": "rollout/unfiltered_score/mean",
        "tied": "rollout/tied_group_ratio",
        "highest": "critic/score/max",
        "lowest": "critic/score/min",
        "entropy": "actor/entropy",
        "rate": "actor/lr",
        "cut_off": "response_length/clip_ratio",
        "found": "rollout/answer_found_ratio",
        "unpaid": "rollout/answer_unpaid_ratio",
        "column": "rollout/likelier_answer_key",
        "lean": "rollout/length_preference",
        "length": "response_length/mean",
        "held_out": "evaluation/score/mean",
    }
    results = []
    for index in range(count):
        now = {
            k: v[min(index, len(v) - 1)] if isinstance(v, list) else v for k, v in curves.items()
        }
        result = language_model_result(index + 1) | {keys.get(k, k): v for k, v in now.items()}
        score = result["evaluation/score/mean"]
        result |= {"evaluation/score/ci_low": score - 0.1, "evaluation/score/ci_high": score + 0.1}
        results.append(result)
    return results


NOTHING = {"reward": 0.0, "highest": 0.0, "tied": 1.0, "found": 0.0, "unpaid": 0.0}
FLAT = {"reward": [0.11, 0.08, 0.1, 0.12, 0.09, 0.1] * 6}
RISING = {"reward": [0.1, 0.2, 0.35, 0.4, 0.55, 0.7, 0.8, 0.85, 0.97, 1.0]}
RUNS_ON = {"reward": [0.15, 0.17, 0], "tied": [0.5, 0.5, 1], "cut_off": [0.7, 0.3, 1]}
WIPED_OUT = {"reward": [0.08, 0], "tied": [0.67, 1], "cut_off": 0.9, "entropy": [1.6, 1.0]}


def constant(score):
    return NOTHING | dict.fromkeys(("reward", "lowest", "highest"), score)


@pytest.mark.parametrize(
    ("name", "setting", "curves", "config"),
    [
        (
            "rate_too_high",
            "Lower lr (now 0.03)",
            {"entropy": [0.07, 5.56], "reward": [0.2, 0.0], "cut_off": [0, 1], "tied": [0.2, 1]},
            {"lr": 3e-2},
        ),
        (
            "rate_too_high",
            "Lower lr",
            {
                "entropy": [1, 1, 0],
                "reward": [0.2, 0.3, 0],
                "tied": [0, 0, 1],
                "cut_off": [0, 0, 1],
            },
            {},
        ),
        (
            "rate_too_high",
            "Lower lr",
            {
                "entropy": [2.2, 1.3, 0.65, 0.26, 0.34],
                "reward": [0.05, 0.06, 0.02, 0.1, 0],
                "tied": [0, 0.33, 0.83, 0.33, 1],
                "cut_off": [0.7, 0.9, 1],
                "highest": 0.22,
            },
            {},
        ),
        (
            "rate_too_low",
            "Raise lr (now 1e-6) to 0.0001",
            FLAT | {"rate": 1e-6, "cut_off": 0.8},
            {"lr": 1e-6, "lora_rank": 8},
        ),
        (
            "grader_wants_another_format",
            "system_prompt",
            NOTHING | {"found": 0.4, "unpaid": 0.4, "cut_off": 0.8},
            {},
        ),
        (
            "wrong_answer_column",
            "answer_key (now id) to 'label'",
            NOTHING | {"column": "label", "cut_off": 0.8},
            {"answer_key": "id"},
        ),
        ("replies_cut_off", "max_response_tokens (now 16)", NOTHING | {"cut_off": 1.0}, {}),
        ("replies_cut_off", "max_response_tokens", FLAT | {"cut_off": 0.6, "found": 0.1}, {}),
        ("task_too_hard", "dataset", NOTHING | {"cut_off": 0.3}, {}),
        ("task_too_hard", "dataset", constant(1), {"reward": ["right", "formatted"]}),
        (
            "grader_wants_another_format",
            "reward",
            constant(0.1) | {"found": 0.4, "unpaid": 0.4},
            {},
        ),
        ("rate_too_low", "to 0.0002", FLAT | {"entropy": [3.75, 3.74], "cut_off": 0.9}, {}),
        ("task_too_easy", "dataset", constant(100) | {"found": 1.0}, {}),
        ("rate_too_high", "lr", FLAT | {"entropy": [3.7, 0.8], "tied": 0.8, "cut_off": 1.0}, {}),
        ("task_too_hard", "dataset", NOTHING | {"reward": -1, "lowest": -1, "highest": -1}, {}),
        ("task_too_easy", "harder dataset", {"reward": 0.98, "tied": 0.9, "entropy": 0.001}, {}),
        ("rate_too_high", "lr", RUNS_ON | {"entropy": [1.5, 0.9, 2.4, 4.3, 2.1]}, {}),
        ("rate_too_high", "lr", RUNS_ON | {"entropy": 1.5}, {}),
        ("rate_too_high", "lr (now 0.03)", WIPED_OUT, {"lr": 3e-2, "lora_rank": 8}),
        ("replies_cut_off", "max_response_tokens", WIPED_OUT, {"lr": 3e-4, "lora_rank": 8}),
        ("task_too_easy", "harder dataset", {"reward": [0.7, 1.0], "tied": [0.2, 1.0]}, {}),
        (
            "groups_tie",
            "Check that reward",
            constant(3) | {"cut_off": 1.0},
            {},
        ),
        ("length_wins", "reward_weights", RISING | {"lean": 0.8, "found": 0.3, "cut_off": 0.9}, {}),
        (
            "length_penalty_wins",
            "overlong_buffer_tokens (now auto)",
            {"reward": [-0.9, -0.6, -0.3, 0], "tied": [0, 0, 0.5, 0.9], "length": [12, 9, 4, 2]},
            {"overlong_buffer_tokens": "auto"},
        ),
        ("held_out_falls", "kl_coeff", RISING | {"held_out": [0.5, 0.5, 0.5, 0.2]}, {}),
    ],
)
def test_a_broken_run_gets_its_cause_and_none_of_its_symptoms(name, setting, curves, config):
    *notes, hint = hints_of(run_of(20, **curves, **{"actor/pg_loss": 0.0}), **config)
    assert len(notes) == (name == "length_penalty_wins")  # Its reward rises at first.
    assert not any(note.is_warning for note in notes)
    assert hint.name == name and setting in hint.advice and hint.tag == "hint:"


@pytest.mark.parametrize(
    ("curves", "config"),
    [
        (
            RISING
            | {"tied": [0] * 8 + [1], "entropy": [2] * 8 + [0.001], "cut_off": [0.9] * 6 + [0]},
            {},
        ),
        (RISING | {"cut_off": 1.0, "tied": 0.75}, {}),
        (RISING | {"lean": -0.8}, {}),
        (RISING | {"rate": 1e-7}, {"lr": 1e-7}),
        (RISING | {"entropy": [0.2, 0.2, 2.5]}, {}),
        (RISING | {"held_out": [0.5, 0.5, 0.4]}, {}),
        (FLAT | {"rate": 1e-6}, {"lr": 1e-6}),
        (FLAT | {"rate": 1e-8}, {"lr": 1e-6, "lora_rank": 8}),
        (FLAT | {"rate": 1e-7, "training_iteration": 500}, {"lr": 1e-7}),
        ({"reward": [0.9] * 12 + [0.3]}, {"curriculum": "difficulty"}),
        (NOTHING | {"cut_off": 0.8, "rate": 1e-7}, {"teacher_model_id": "large", "lr": 1e-7}),
        (RISING | {"tied": 1.0}, {"generations_per_prompt": 1}),
        ({"entropy": [0.1, 1, 2.4], "actor/teacher_kl": [5, 3, 1]}, {"teacher_model_id": "large"}),
    ],
    ids=[
        *("solved", "replies of a fixed length", "brief replies are right"),
        *("learns at a low rate", "explores", "held-out noise", "a usual slow start"),
        *("warming up", "resumed on a plateau", "harder prompts"),
        *("a teacher", "groups of one", "a teacher that wanders"),
    ],
)
def test_a_healthy_run_gets_no_warning(curves, config):
    assert hints_of(run_of(20, **curves), **config) == []


def noisy_run(seed, prompts, chance_at, count=500):
    """Prompts differ in how often they are solved, and `chance_at` gives the mean by iteration."""
    rng = np.random.default_rng(seed)
    means = np.array([[chance_at(iteration)] for iteration in range(count)])
    wins = rng.binomial(8, rng.beta(0.7 * means / (1 - means), 0.7, (count, prompts)))
    entropy = np.linspace(0.8, 0.3, count) * rng.lognormal(0, 0.5 / prompts**0.5, count)
    curves = {"reward": wins.mean(1) / 8, "tied": (wins % 8 == 0).mean(1), "entropy": entropy}
    results = run_of(count, **{name: curve.tolist() for name, curve in curves.items()})
    hints = hints_of(results, num_unique_prompts_per_iter=prompts)
    return [hint.name for hint in hints if hint.is_warning]


@pytest.mark.parametrize(("prompts", "first", "last"), [(8, 0.3, 0.75), (16, 0.15, 0.35)])
@pytest.mark.parametrize("seed", range(5))
def test_the_noise_of_a_long_healthy_run_is_no_warning(seed, prompts, first, last):
    assert noisy_run(seed, prompts, lambda at: first + (last - first) * at / 500) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_late_collapse_stands_out_from_the_noise(seed):
    assert noisy_run(seed, 16, lambda at: 0.7 if at < 90 else 0.05, 100) == ["rate_too_high"]


def test_a_lucky_peak_and_an_unlucky_dip_are_no_collapse():
    rewards = [0.3] * 20 + [0.5] * 3 + [0.3] * 40 + [0.18] * 3 + [0.3]
    assert hints_of(run_of(80, reward=rewards)) == []


@pytest.mark.parametrize(("prompts", "due"), [(2, 8), (4, 4), (6, 3), (64, 3)])
def test_a_task_is_called_too_hard_only_after_enough_groups(prompts, due):
    def names_after(count):
        hints = hints_of(run_of(count, **NOTHING), num_unique_prompts_per_iter=prompts)
        return [hint.name for hint in hints]

    assert (names_after(due - 1), names_after(due)) == ([], ["task_too_hard"])


def test_a_loss_near_zero_is_explained_once_the_run_is_seen_to_learn():
    [note] = hints_of(run_of(20, **RISING, **{"actor/pg_loss": 1e-8}))
    assert "is normal" in note.evidence and note.tag == "note:"
    assert not hints_of(run_of(20, **RISING, **{"actor/pg_loss": 1e-8, "critic/vf_loss": 0.3}))


def test_no_run_is_told_both_to_raise_and_to_lower_its_rate():
    rng, seen = random.Random(0), set()
    for _ in range(300):
        ranges = {"reward": 1, "tied": 1, "entropy": 4, "cut_off": 1, "actor/ppo_kl": 0.2}
        curves = {
            name: [v for _ in range(3) for v in [top * rng.choice([0, 0.1, 0.5, 1])] * 7]
            for name, top in ranges.items()
        }
        hints = hints_of(run_of(21, **curves, rate=1e-7), lr=1e-7)
        advice = " ".join(hint.advice for hint in hints).lower()
        assert not ("raise lr" in advice and "lower lr" in advice)
        names = {hint.name for hint in hints}
        assert len(names & {"task_too_easy", "task_too_hard", "replies_cut_off", "groups_tie"}) < 2
        seen |= names
    assert {"rate_too_low", "rate_too_high", "task_too_easy", "task_too_hard"} <= seen


def test_a_report_gives_the_hint_that_the_console_gave():
    results = run_of(5, **NOTHING, column=["label"] * 4 + [""])
    [(_, hint)] = Run.from_points("run", results).hints
    assert [hint] == hints_of(results) and "'label'" in hint.advice


def test_an_on_policy_learner_that_waits_gets_only_a_note():
    [note] = hints_of(healthy_then(timing_s__dataloading=18.0), num_env_runners=1, max_staleness=0)
    assert "max_staleness to 1" in note.advice and not note.is_warning
