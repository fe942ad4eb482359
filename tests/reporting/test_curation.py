import math
import subprocess
import sys

import numpy as np
import pytest

from rllib_llm import CuratedReporter, curate
from rllib_llm.errors import ConfigError
from rllib_llm.reporting import LANGUAGE_MODEL, Column, Profile
from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.values import values_of
from tests.reporting.results import language_model_result, old_stack_result

NEW_STACK_RESULT = {
    "env_runners": {
        "episode_return_mean": 40.5,
        "num_env_steps_sampled_lifetime": 5200.0,
        "env_step_timer": 0.0004,
        "pole_angle": 0.3,
    },
    "learners": {"left": {"entropy": 0.6}, "right": {"entropy": 0.7}},
    "num_env_steps_sampled_lifetime": 5200.0,
    "training_iteration": 3,
}
ANY_RESULT = {"b": 1.0, "val_loss": 0.3, "mean_accuracy": 0.9, "training_iteration": 2, "pid": 5}


def test_flatten_joins_keys_and_unwraps_arrays():
    nested = {"a": {"b/c": np.float32(0.5), 1: np.arange(2)}, "empty": {}}
    flat = flatten(nested)
    assert flat == {"a/b/c": 0.5, "a/1": [0, 1]}
    assert type(flat["a/b/c"]) is float


def test_old_stack_result_at_level_one():
    assert curate(old_stack_result(), 1) == {
        "episode_reward_mean": pytest.approx(1.21, abs=0.005),
        "episode_len_mean": 717.4868,
        "num_env_steps_sampled": 25250,
        "training_iteration": 1,
    }


@pytest.mark.parametrize(
    "result", [language_model_result(), old_stack_result(), NEW_STACK_RESULT, ANY_RESULT]
)
def test_each_level_includes_the_one_below(result):
    zero, one, two = (curate(result, level).items() for level in range(3))
    assert zero and zero <= one <= two
    assert len(zero) < len(two)


def test_known_copies_merge_but_equal_metrics_do_not():
    values = values_of(old_stack_result())
    assert [key for key, value in values.items() if value == 25250] == [
        "num_env_steps_sampled",
        "num_env_steps_trained",
    ]
    assert not any(key.startswith("sampler_results/") for key in values)


def test_a_supposed_copy_with_another_value_stays():
    assert len(values_of({"num_episodes": 1, "env_runners": {"num_episodes": 2}})) == 2


def test_what_is_not_a_value_is_dropped_and_lists_are_summarised():
    result = {"a": None, "b": math.nan, "c": [], "d": "", "e": object(), "f": [1, 2, 6], "g": 0}
    assert curate(result, 2) == {"f/mean": 3, "f/min": 1, "f/max": 6, "g": 0}


def test_level_two_has_custom_metrics_and_every_module_but_no_internal_timers():
    shown = curate(NEW_STACK_RESULT, 2)
    assert {"env_runners/pole_angle", "learners/left/entropy", "learners/right/entropy"} <= {*shown}
    assert "env_runners/env_step_timer" not in shown
    assert curate(old_stack_result(), 2)["custom_metrics/lives_mean"] == 3


def test_the_headline_reward_includes_groups_that_dynamic_sampling_dropped():
    result = language_model_result(critic__score__mean=0.5, rollout__unfiltered_score__mean=0.9)
    assert next(iter(curate(result, 1).values())) == 0.9
    assert curate(result, 0, always=["critic/score/mean"])["critic/score/mean"] == 0.5


def test_an_unknown_trainable_leads_with_its_score():
    assert list(curate(ANY_RESULT, 1)) == ["mean_accuracy", "val_loss", "b", "training_iteration"]


@pytest.mark.parametrize("key", ["sampler_results/episode_reward_min", "pid"])
def test_keys_asked_for_are_shown_at_level_zero(key):
    assert key not in curate(old_stack_result(), 2)
    assert key in curate(old_stack_result(), 0, always=[key])


def test_profiles_can_be_extended_and_replaced():
    result = language_model_result()
    extended = LANGUAGE_MODEL.extend(line=[Column("correct", "reward/correct/mean")])
    assert curate(result, 1, profile=extended).keys() - curate(result, 1).keys() == {
        "reward/correct/mean"
    }
    own = Profile(line=[Column("norm", "actor/grad_norm")], hidden=["*"])
    assert list(curate(result, 2, profile=own)) == [
        "actor/grad_norm",
        "training_iteration",
        "time_total_s",
    ]


def test_a_malformed_profile_is_refused_where_it_is_written():
    with pytest.raises(ConfigError, match="Column"):
        Profile(line=["reward"])
    with pytest.raises(ConfigError, match="percent"):
        Column("x", "x", "%")


def test_an_explicit_level_wins_over_the_environment(monkeypatch):
    monkeypatch.delenv("AIR_VERBOSITY", raising=False)
    assert CuratedReporter().verbosity == 1
    monkeypatch.setenv("AIR_VERBOSITY", "2")
    assert (CuratedReporter().verbosity, CuratedReporter(0).verbosity) == (2, 0)


@pytest.mark.parametrize("bad", [3, -1, 1.5, True, "loud"])
def test_a_bad_level_names_its_source(bad, monkeypatch):
    with pytest.raises(ConfigError, match=f"^verbosity is {bad!r}"):
        CuratedReporter(bad)
    monkeypatch.setenv("AIR_VERBOSITY", str(bad))
    with pytest.raises(ConfigError, match=f"^AIR_VERBOSITY is '{bad}'"):
        CuratedReporter()


def test_imports_stay_light():
    script = """
import sys
import rllib_llm.cli.report
assert not {"ray", "numpy", "rich"} & set(sys.modules)
from rllib_llm.reporting.startup import quiet
quiet(0)
import rllib_llm.reporting.report, rllib_llm.reporting.logs.discovery
assert not {"ray", "matplotlib"} & set(sys.modules)
from rllib_llm import CuratedReporter
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
