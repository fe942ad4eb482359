"""The built-in profiles, and how a result is matched to one."""

import re
from collections.abc import Mapping
from typing import Any

from rllib_llm.reporting.profile import Column, Profile

LANGUAGE_MODEL = Profile(
    line=[
        # Dynamic sampling drops tied groups, which biases critic/score/mean.
        Column("reward", ("rollout/unfiltered_score/mean", "critic/score/mean")),
        Column("eval", "evaluation/score/mean", optional=True),
        Column("teacher kl", "actor/teacher_kl", optional=True),
        Column("length", "response_length/mean"),
        Column("tied", "rollout/tied_group_ratio", "percent", optional=True),
        Column("entropy", "actor/entropy", optional=True),
    ],
    totals=[
        Column("prompts", "num_prompts_lifetime", "count", optional=True),
        Column("episodes", "num_episodes_lifetime", "count", optional=True),
        Column("tokens", "num_tokens_lifetime", "count", optional=True),
    ],
    details={
        "reward": [
            Column("trained on", "critic/score/mean"),
            Column("min", "critic/score/min"),
            Column("max", "critic/score/max"),
            Column("{}", "reward/*/mean"),
            Column("failed", "rollout/reward_failure_ratio", "percent"),
            Column("time-outs", "rollout/reward_timeouts", "count"),
        ],
        "eval": [
            Column("before training", "evaluation/initial_score/mean"),
            Column("at iteration", "evaluation/iteration", "integer"),
            Column("episodes", "evaluation/num_episodes", "count"),
            Column("pass@{}", "evaluation/pass_at_*"),
            Column("{}", "evaluation/source/*/score/mean"),
            Column("{}", "evaluation/reward/*/mean"),
        ],
        "replies": [
            Column("longest", "response_length/max", "count"),
            Column("cut off", "response_length/clip_ratio", "percent"),
            Column("prompt length", "prompt_length/mean"),
            Column("turns", "rollout/turns/mean"),
            Column("dropped groups", "rollout/dropped_groups", "count"),
            Column("env failures", "rollout/env_failures", "count"),
        ],
        "update": [
            Column("policy loss", "actor/pg_loss"),
            Column("value loss", "critic/vf_loss"),
            Column("grad norm", "actor/grad_norm"),
            Column("lr", "actor/lr"),
            Column("steps", "num_optimizer_steps_lifetime", "count"),
            Column("epochs", "epochs"),
        ],
        "drift": [
            Column("ppo kl", "actor/ppo_kl"),
            Column("clipped", "actor/pg_clipfrac", "percent"),
            Column("reference kl", "actor/reference_kl"),
            Column("sampler gap", "rollout/logprob_gap"),
            Column("masked", "rollout/importance_masked_ratio", "percent"),
            Column("effective samples", "rollout/effective_sample_size", "percent"),
            Column("staleness", "rollout/staleness/mean"),
        ],
        "time": [
            Column("iteration", "perf/time_per_step", "seconds"),
            Column("generate", "timing_s/gen", "seconds"),
            Column("update", "timing_s/update_actor", "seconds"),
            Column("evaluate", "timing_s/evaluation", "seconds"),
            Column("wait for data", "timing_s/dataloading", "seconds"),
        ],
        "machine": [
            Column("tokens/s", "perf/throughput"),
            Column("mfu", "perf/mfu/actor", "percent"),
            Column("saved by prefixes", "perf/tree_saved_ratio", "percent"),
            Column("device GB", "perf/max_memory_allocated_gb"),
            Column("host GB", "perf/cpu_memory_used_gb"),
        ],
    },
    hidden=[
        *("actor/*", "critic/*", "global_seqlen/*", "perf/*", "rollout/*", "timing_*"),
        *("prompt_length/*", "response_length/*", "num_*_lifetime", "setup", "sample", "notes"),
        "time_this_iter_s",
    ],
)

SUPERVISED = Profile(
    line=[
        Column("loss", "actor/loss"),
        Column("eval loss", "evaluation/loss", optional=True),
        Column("grad norm", "actor/grad_norm"),
        Column("lr", "actor/lr"),
    ],
    totals=[
        Column("epochs", "epochs", optional=True),
        Column("rows", "num_prompts_lifetime", "count", optional=True),
        Column("tokens", "num_tokens_lifetime", "count", optional=True),
    ],
    details={
        "eval": [
            Column("before training", "evaluation/initial_loss"),
            Column("at iteration", "evaluation/iteration", "integer"),
            Column("rows", "evaluation/num_rows", "count"),
            Column("{}", "evaluation/source/*/loss"),
        ],
        "rows": [
            Column("trained tokens", "response_length/mean"),
            Column("most", "response_length/max", "count"),
            Column("prompt length", "prompt_length/mean"),
            Column("dropped", "rollout/dropped_prompts", "count"),
        ],
        "time": [c for c in LANGUAGE_MODEL.details["time"] if c.label != "generate"],
        "machine": LANGUAGE_MODEL.details["machine"],
    },
    hidden=LANGUAGE_MODEL.hidden,
)

NEW_STACK = Profile(
    line=[
        Column("reward", "env_runners/episode_return_mean"),
        Column("eval", "evaluation/env_runners/episode_return_mean", optional=True),
        Column("length", "env_runners/episode_len_mean"),
    ],
    totals=[
        Column("episodes", "env_runners/num_episodes_lifetime", "count"),
        Column(
            "env steps",
            ("num_env_steps_sampled_lifetime", "env_runners/num_env_steps_sampled_lifetime"),
            "count",
        ),
    ],
    details={
        "episodes": [
            Column("finished", "env_runners/num_episodes", "count"),
            Column("min reward", "env_runners/episode_return_min"),
            Column("max reward", "env_runners/episode_return_max"),
            Column("longest", "env_runners/episode_len_max", "count"),
        ],
        "modules": [Column("{} reward", "env_runners/module_episode_return_mean/*")],
        "update": [
            Column("loss", "learners/*/total_loss"),
            Column("policy loss", ("learners/*/policy_loss", "learners/*/mean_pi_loss")),
            Column("value loss", ("learners/*/mean_vf_loss", "learners/*/vf_loss")),
            Column("explained variance", "learners/*/vf_explained_var"),
            Column("entropy", "learners/*/entropy"),
            Column("kl", "learners/*/mean_kl_loss"),
            Column("grad norm", "learners/*/gradients_default_optimizer_global_norm"),
            Column("lr", "learners/*/default_optimizer_learning_rate"),
        ],
        "time": [
            Column("iteration", "time_this_iter_s", "seconds"),
            Column("sample", "timers/env_runner_sampling_timer", "seconds"),
            Column(
                "update",
                ("learners/*/learner_thread_update_timer", "timers/learner_update_timer"),
                "seconds",
            ),
            Column("wait for data", "learners/*/learner_thread_in_queue_wait_timer", "seconds"),
        ],
        "machine": [
            Column("healthy runners", "fault_tolerance/num_healthy_workers", "count"),
            Column("restarts", "fault_tolerance/num_remote_worker_restarts", "count"),
            Column("cpu %", "perf/cpu_util_percent"),
            Column("ram %", "perf/ram_util_percent"),
        ],
    },
    hidden=[
        *("*timer*", "*connector*", "*num_*", "*_sum_episodes_length_*", "*weights_seq_no"),
        *("*env_runners/episode_*", "*_episode_return_mean/*", "*env_runners/sample"),
        *("*/time_between_sampling", "*/env_runner_state_*", "learner_group/*", "*_queue_size"),
        *("*/curr_*_coeff", "*/pi_loss", "*/vf_loss*", "*/module_train_batch_size_mean"),
    ],
)


def _episodes(name: str) -> tuple[str, ...]:
    """The old stack moved its episode metrics twice."""
    return (name, f"env_runners/{name}", f"sampler_results/{name}")


def _learner(name: str) -> str:
    return f"info/learner/*/learner_stats/{name}"


OLD_STACK = Profile(
    line=[
        Column("reward", _episodes("episode_reward_mean")),
        Column(
            "eval",
            tuple(f"evaluation/{key}" for key in _episodes("episode_reward_mean")),
            optional=True,
        ),
        Column("length", _episodes("episode_len_mean")),
    ],
    totals=[
        Column("episodes", "episodes_total", "count", optional=True),
        Column("env steps", ("num_env_steps_sampled", "timesteps_total"), "count"),
    ],
    details={
        "episodes": [
            Column("finished", _episodes("episodes_this_iter"), "count"),
            Column("min reward", _episodes("episode_reward_min")),
            Column("max reward", _episodes("episode_reward_max")),
        ],
        "policies": [Column("{} reward", _episodes("policy_reward_mean/*"))],
        "update": [
            Column("loss", _learner("total_loss")),
            Column("policy loss", _learner("policy_loss")),
            Column("value loss", _learner("vf_loss")),
            Column("explained variance", _learner("vf_explained_var")),
            Column("entropy", _learner("entropy")),
            Column("kl", _learner("kl")),
            Column("grad norm", _learner("grad_gnorm")),
            Column("lr", _learner("cur_lr")),
            Column("steps trained", "num_env_steps_trained", "count"),
        ],
        "time": [
            Column("iteration", "time_this_iter_s", "seconds"),
            Column("inference ms", _episodes("sampler_perf/mean_inference_ms")),
            Column("env step ms", _episodes("sampler_perf/mean_env_wait_ms")),
            Column("update ms", "info/timing_breakdown/learner_grad_time_ms"),
            Column("wait for data ms", "info/timing_breakdown/learner_dequeue_time_ms"),
        ],
        "machine": [
            Column("healthy runners", "num_healthy_workers", "count"),
            Column("restarts", "num_remote_worker_restarts", "count"),
            Column("cpu %", "perf/cpu_util_percent"),
            Column("ram %", "perf/ram_util_percent"),
        ],
        "custom": [Column("{}", _episodes("custom_metrics/*"))],
    },
    hidden=[
        *("*num_*", "*hist_stats/*", "*sampler_perf/*", "*connector_metrics/*", "timers/*"),
        *("info/learner_queue/*", "info/timing_breakdown/*", "*_coeff", "*/var_gnorm"),
        *("*episode_re*", "*episode_len*", "*episodes_*", "*policy_reward_*", "*timesteps_total"),
    ],
)

# These are the keys of metrics.jsonl.
TRAINING_LOG = Profile(
    line=[
        Column("reward", "reward", optional=True),
        Column("loss", "loss"),
        Column("grad norm", "grad_norm"),
        Column("lr", "lr"),
    ],
    totals=[Column(key, key, "count", optional=True) for key in ("samples", "episodes", "epochs")],
    details={
        "per step": [
            Column("update", "update_s", "seconds"),
            Column("wait for data", "dataloading_s", "seconds"),
        ]
    },
    hidden=["steps"],
)

STEP = Column("iter", "training_iteration", "integer")
STEP_OF_LOG = Column("step", ("step", "_step", "Step", "global_step", "iteration"), "integer")
TIME = Column("time", ("time_total_s", "relative_seconds", "_runtime"), "seconds", optional=True)

_FALLBACK_COLUMNS = 6
_HEADLINE_WORDS = ("reward|return", "score|acc", "loss|error")


def profile_for(values: Mapping[str, Any]) -> Profile:
    """The profile that suits a flat result. For an unknown Trainable, one is made up."""
    if "critic/score/mean" in values or "actor/pg_loss" in values:
        return LANGUAGE_MODEL
    if "actor/loss" in values and "num_prompts_lifetime" in values:
        return SUPERVISED
    if any(key.startswith(("info/learner/", "counters/", "sampler_results/")) for key in values):
        return OLD_STACK
    if OLD_STACK.line[0].key_in(values):
        return OLD_STACK
    if any(key.startswith(("env_runners/", "learners/", "env_runner_group/")) for key in values):
        return NEW_STACK
    if {"loss", "grad_norm", "lr", "update_s"} <= values.keys():
        return TRAINING_LOG
    progress = {*STEP.keys, *STEP_OF_LOG.keys, *TIME.keys, "time_this_iter_s"}
    keys = [k for k, value in values.items() if not isinstance(value, str) and k not in progress]
    keys.sort(key=_headline_rank)
    return Profile(line=[Column(key, key) for key in keys[:_FALLBACK_COLUMNS]])


def _headline_rank(key: str) -> int:
    found = (rank for rank, words in enumerate(_HEADLINE_WORDS) if re.search(words, key.lower()))
    return next(found, len(_HEADLINE_WORDS))
