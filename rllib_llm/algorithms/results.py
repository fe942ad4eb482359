"""The parts of a result that concern the batch, speed, totals and what a person reads."""

import json
import math
import numbers
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.result import AUTO_RESULT_KEYS

from rllib_llm.algorithms.learner import LearnerInfo
from rllib_llm.algorithms.learners import UpdateResult
from rllib_llm.checkpoint.state import Counters
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import ConfigError, did_you_mean
from rllib_llm.reporting.flatten import flatten
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.rollout.evidence import evidence_metrics
from rllib_llm.task.task import Task
from rllib_llm.training import metrics
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.metrics import GIB, Metrics, episodes_of, ratio
from rllib_llm.trajectory import Group

SAMPLE_CHARS = 1000
# Keys with these parts may first appear after some iterations.
_LATE_KEYS = ("reward/", "timers/", f"{ENV_RUNNER_RESULTS}/", f"{LEARNER_RESULTS}/")


class Stopwatch:
    """Splits an iteration's time into phases that follow each other."""

    def __init__(self) -> None:
        self.laps: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Ends `phase`, which began when the one before it ended."""
        now = time.perf_counter()
        self.laps[phase], self._last = now - self._last, now


def batch_metrics(
    groups: CollectedGroups, batch: TrainBatch, task: Task, weight_version: int
) -> dict[str, Any]:
    return {
        **metrics.advantage_metrics(batch),
        **metrics.rollout_metrics(groups.kept, groups.sampled, weight_version),
        **metrics.reward_metrics(episodes_of(groups.sampled), task.spec.reward_names("train")),
        **evidence_metrics(groups.sampled),
        "sample": _sample_of(groups.kept or groups.sampled),
    }


def speed_metrics(
    groups: CollectedGroups, update: UpdateResult, laps: Mapping[str, float], config: ResolvedConfig
) -> Metrics:
    tokens = metrics.total_tokens(groups.kept or groups.sampled)
    generated = sum(episode.response_length for episode in episodes_of(groups.sampled))
    return {
        "timing_s/adv": laps["adv"],
        "timing_s/gen": groups.seconds,
        **{f"timing_s/{name}_wait": groups.waits.get(name, 0.0) for name in ("env", "reward")},
        "timing_per_token_ms/gen": ratio(1000 * groups.seconds, generated),
        "timing_per_token_ms/adv": ratio(1000 * laps["adv"], tokens),
        **update_speed_metrics(tokens, update, laps, config),
    }


def update_speed_metrics(
    tokens: int, update: UpdateResult, laps: Mapping[str, float], config: ResolvedConfig
) -> Metrics:
    seconds = sum(laps.values())
    return {
        **{f"timing_s/{phase}": laps[phase] for phase in ("dataloading", "update_actor")},
        "timing_per_token_ms/update_actor": ratio(1000 * laps["update_actor"], tokens),
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / _count_devices(config),
        "perf/mfu/actor": update.seconds_at_peak / laps["update_actor"],
        "perf/cpu_memory_used_gb": psutil.virtual_memory().used / GIB,
    }


def logged_numbers(groups: CollectedGroups) -> Metrics:
    """What callbacks logged in an evaluation, kept apart from what they log in training."""
    merged = MetricsLogger(root=True)
    merged.aggregate(groups.logged, key=ENV_RUNNER_RESULTS)
    values = flatten(merged.compile())
    return {key: float(value) for key, value in values.items() if isinstance(value, numbers.Real)}


def lifetime_metrics(counters: Counters) -> Metrics:
    return {
        "num_prompts_lifetime": counters.prompts,
        "num_episodes_lifetime": counters.episodes,
        "num_env_steps_sampled_lifetime": counters.turns,
        "num_tokens_lifetime": counters.tokens,
        "num_sequences_trained_lifetime": counters.sequences_trained,
        "num_optimizer_steps_lifetime": counters.optimizer_steps,
        "relative_seconds": counters.seconds,
    }


def reaches(known: Mapping[str, Any], limits: Mapping[str, float]) -> bool:
    """Whether any metric is at its limit. Refuses a misspelt name, which would never stop a run."""
    for key in limits.keys() - known.keys() - set(AUTO_RESULT_KEYS):
        if not any(map(key.count, _LATE_KEYS)) and not key.startswith(("time_", "iterations_")):
            hint = did_you_mean(key, known) or " docs/metrics.md lists them."
            raise ConfigError(f"There is no metric {key!r} to stop at.{hint}")
    return any(known.get(key, -math.inf) >= limit for key, limit in limits.items())


def describe_setup(config: ResolvedConfig, info: LearnerInfo) -> str:
    size = f"{_short(info.num_parameters)} parameters"
    if (num_trained := sum(map(math.prod, info.shapes.values()))) < info.num_parameters:
        size += f" ({_short(num_trained)} trained)"
    path = "prefix tree" if info.uses_tree else "plain path"
    if config.is_supervised:
        rows = f"{config.global_train_batch_size} rows a step"
        return f"{size}, {path}, {info.device}, {config.precision}, {rows}"
    batch = f"{config.num_unique_prompts_per_iter} prompts x {config.generations_per_prompt}"
    return f"{size}, {config.engine} engine, {path}, {info.device}, {config.precision}, {batch}"


def _count_devices(config: ResolvedConfig) -> float:
    """The GPUs in use, or else the processes that compute."""
    learners, runners = config.layout.world_size, config.num_env_runners
    gpus = learners * config.num_gpus_per_learner
    gpus += 0 if config.shares_gpus else runners * config.num_gpus_per_env_runner
    samplers = 0 if config.is_supervised else runners or min(config.num_learners, 1)
    return max(gpus, 1) if gpus else learners + samplers


def _sample_of(groups: Sequence[Group]) -> str:
    """As JSON, which keeps a model's text on one line, and from being a formula in progress.csv."""
    for episode in episodes_of(groups):
        if episode.replies:
            prompt = episode.messages[episode.num_prompt_messages - 1]["content"]
            return json.dumps(
                {
                    "prompt": str(prompt)[-SAMPLE_CHARS:],
                    "completion": episode.replies[-1][:SAMPLE_CHARS],
                    "score": episode.score,
                }
            )
    return "{}"


def _short(count: int) -> str:
    unit, suffix = next(
        (u, s) for u, s in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (0, "")) if count >= u
    )
    return f"{count / (unit or 1):.3g}{suffix}"
