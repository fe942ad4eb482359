"""What the hints know about a run: its newest result, and a bounded history of the earlier ones."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rllib_llm.reporting.formats import format_setting

WINDOW = 3
"""So many results make a level, so that one odd batch raises no alarm."""
STRETCH = 10
HISTORY = 30

_NEW_STACK = "learners/default_policy/"
_OLD_STACK = "info/learner/default_policy/learner_stats/"

# The rules read each quantity from its key in our results, in RLlib's or in metrics.jsonl.
_SOURCES = {
    "iteration": ("training_iteration",),
    "reward": ("rollout/unfiltered_score/mean", "critic/score/mean", "reward"),
    "length": ("response_length/mean",),
    "found": ("rollout/answer_found_ratio",),
    "unpaid": ("rollout/answer_unpaid_ratio",),
    "length_preference": ("rollout/length_preference",),
    "teacher_kl": ("actor/teacher_kl",),
    "rate": ("actor/lr", "lr"),
    "held_out": ("evaluation/score/mean",),
    "held_out_low": ("evaluation/score/ci_low",),
    "held_out_high": ("evaluation/score/ci_high",),
    "held_out_at_start": ("evaluation/initial_score/mean",),
    "tied": ("rollout/tied_group_ratio",),
    "lowest": ("critic/score/min",),
    "highest": ("critic/score/max",),
    "cut_off": ("response_length/clip_ratio",),
    "token_entropy": ("actor/entropy",),
    "entropy": ("actor/entropy", f"{_NEW_STACK}entropy", f"{_OLD_STACK}entropy"),
    "gap": ("rollout/logprob_gap",),
    "staleness": ("rollout/staleness/max",),
    "masked": ("rollout/importance_masked_ratio",),
    "kl": ("actor/ppo_kl", f"{_NEW_STACK}mean_kl_loss", f"{_OLD_STACK}kl"),
    "clipped": ("actor/pg_clipfrac",),
    "failed": ("rollout/reward_failure_ratio",),
    "timeouts": ("rollout/reward_timeouts",),
    "env_failures": ("rollout/env_failures",),
    "skipped": ("actor/skipped_updates",),
    "waiting": (
        "timing_s/dataloading",
        "dataloading_s",
        "learners/__all_modules__/learner_thread_in_queue_wait_timer",
        "info/timing_breakdown/learner_dequeue_time_ms",
    ),
    "updating": (
        "timing_s/update_actor",
        "update_s",
        "learners/__all_modules__/learner_thread_update_timer",
        "info/timing_breakdown/learner_grad_time_ms",
    ),
    "policy_loss": ("actor/pg_loss",),
    "value_loss": ("critic/vf_loss",),
    "grad_norm": ("actor/grad_norm",),
}
WATCHED_KEYS = frozenset(key for keys in _SOURCES.values() for key in keys)
LIKELIER_ANSWER_KEY = "rollout/likelier_answer_key"
"""The one text that a rule reads."""

_FOLLOWED = (
    *("reward", "tied", "cut_off", "token_entropy", "length"),
    *("found", "unpaid", "length_preference", "rate", "teacher_kl"),
)

Finding = tuple[str, str] | None
"""A rule's evidence and advice."""


class HeldOut(NamedTuple):
    """An evaluation's score, with the training reward at its time."""

    score: float
    reward: float


class Facts:
    """A run as the rules see it. What is missing is NaN, so comparisons with it are false."""

    def __init__(self, num_results: float = math.inf) -> None:
        self.values: Mapping[str, Any] = {}
        self.config: Mapping[str, Any] = {}
        self.count = 0
        self.window = int(min(WINDOW, max(num_results, 1)))
        self.first: dict[str, float] = {}
        self.history = {name: deque[float](maxlen=HISTORY) for name in _FOLLOWED}
        self.is_resumed = False
        self.peak_entropy = 0.0
        self.lowest, self.highest = math.inf, -math.inf
        """The extremes of all scores so far."""
        self.best_level, self.worst_level = -math.inf, math.inf
        """The extremes of the reward's level so far."""
        self.best_stretch = -math.inf
        """The highest mean reward of `STRETCH` results in a row."""
        self.best_held_out = HeldOut(-math.inf, math.nan)

    def __getitem__(self, name: str) -> float:
        if name in ("reward", "tied") and self.config.get("teacher_model_id"):
            return math.nan if name == "reward" else 0.0  # A teacher needs no reward to teach.
        if name == "tied" and self.config.get("generations_per_prompt") == 1:
            return float(self["lowest"] == self["highest"])  # The batch is then the group.
        for key in _SOURCES[name]:
            value = self.values.get(key)
            if isinstance(value, int | float) and value == value:
                return value
        return math.nan

    def add(self, values: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.values, self.config = values, config
        self.count += 1
        for name, history in self.history.items():
            history.append(value := self[name])
            if name not in self.first and value == value:
                self.first[name] = value
        if self.count == 1:
            self.is_resumed = self["iteration"] > 1
            if not self.is_resumed and not math.isnan(self["held_out_at_start"]):
                self.best_held_out = HeldOut(self["held_out_at_start"], self["reward"])
        # With NaN in second place, `max` and `min` keep the first.
        self.peak_entropy = max(self.peak_entropy, self["entropy"])
        self.lowest, self.highest = (
            min(self.lowest, self["lowest"]),
            max(self.highest, self["highest"]),
        )
        level = self.level("reward")
        self.best_level, self.worst_level = (
            max(self.best_level, level),
            min(self.worst_level, level),
        )
        if self.count >= STRETCH:
            self.best_stretch = max(self.best_stretch, mean(self.recent("reward", STRETCH)))
        if self["held_out"] > self.best_held_out.score:
            self.best_held_out = HeldOut(self["held_out"], mean(self.recent("reward", self.window)))

    @property
    def groups_per_result(self) -> float:
        return max(self.number("num_unique_prompts_per_iter", math.inf), 1)

    def recent(self, name: str, count: int = HISTORY) -> list[float]:
        """The known values among so many last results."""
        last = itertools.islice(reversed(self.history[name]), count)
        return [value for value in last if math.isfinite(value)][::-1]

    def level(self, name: str) -> float:
        """The mean over the last few results, or NaN until there are so many."""
        return mean(self.recent(name, self.window)) if self.count >= self.window else math.nan

    def start(self, name: str) -> float:
        return self.first.get(name, math.nan)

    def noise(self, name: str) -> float:
        """One result's standard deviation. It is taken from neighbours, so a trend adds little."""
        steps = [(b - a) * (b - a) for a, b in itertools.pairwise(self.recent(name))]
        return math.sqrt(mean(steps) / 2)

    def has_risen(self, name: str) -> bool:
        """Whether the later half of the history lies above the earlier one by more than noise."""
        values = self.recent(name)
        if (half := len(values) // 2) < 2:
            return False
        rise = mean(values[-half:]) - mean(values[:half])
        return rise > 3 * self.noise(name) * math.sqrt(2 / half)

    def number(self, key: str, default: float = math.nan) -> float:
        value = self.config.get(key)
        return value if isinstance(value, int | float) else default

    def setting(self, key: str) -> str:
        value = self.config.get(key)
        is_shown = isinstance(value, int | float | str) and value != ""
        return f"{key} (now {format_setting(value)})" if is_shown else key


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan
