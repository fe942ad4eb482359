"""Says why a run is not learning: each finding once, with evidence and the setting to change."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rllib_llm.reporting.formats import format_value

_TIED_SHARE = 0.9
_CUT_OFF_SHARE = 0.5
_ENTROPY_FLOOR = 0.01
_ENTROPY_SHARE_OF_PEAK = 0.1
_LOGPROB_GAP = 0.05  # Rounding alone gives about 0.01 in bf16.
_LOGPROB_GAP_FP32 = 0.005
_KL_PER_UPDATE = 0.1
_CLIPPED_SHARE = 0.2
_MASKED_SHARE = 0.2
_FAILED_SHARE = 0.05
_WAITING_SHARE = 0.5
_NEAR_ZERO_LOSS = 0.01

_NEW_STACK = "learners/default_policy/"
_OLD_STACK = "info/learner/default_policy/learner_stats/"

# The rules read each quantity from its key in our results, in RLlib's or in metrics.jsonl.
_SOURCES = {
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


@dataclass(frozen=True)
class Hint:
    """A sign of trouble in a run's metrics, and what to do about it."""

    name: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}"


class _Facts:
    """One result as the rules see it. What is missing is NaN, so comparisons with it are false."""

    def __init__(self) -> None:
        self.values: Mapping[str, Any] = {}
        self.config: Mapping[str, Any] = {}
        self.peak_entropy = 0.0

    def __getitem__(self, name: str) -> float:
        for key in _SOURCES[name]:
            value = self.values.get(key)
            if isinstance(value, int | float):
                return value
        return math.nan

    def setting(self, key: str) -> str:
        value = self.config.get(key)
        return f"{key} (now {value:g})" if isinstance(value, int | float) else key


Finding = tuple[str, str] | None


def _groups_tie(facts: _Facts) -> Finding:
    if facts["tied"] >= _TIED_SHARE:
        evidence = f"{facts['tied']:.0%} of groups tie, and a tied group teaches nothing."
        if facts["lowest"] == facts["highest"]:
            evidence += f" Every reply scores {facts['lowest']:.3g}."
        return evidence, (
            "Unless the task is solved, give partial credit, or raise "
            f"{facts.setting('generations_per_prompt')} or temperature."
        )
    return None


def _replies_cut_off(facts: _Facts) -> Finding:
    if facts["cut_off"] > _CUT_OFF_SHARE:
        return (
            f"{facts['cut_off']:.0%} of replies are cut off before they end.",
            f"Raise {facts.setting('max_response_tokens')}, or ask for shorter answers.",
        )
    return None


def _entropy_collapses(facts: _Facts) -> Finding:
    entropy, peak = facts["entropy"], facts.peak_entropy
    # The entropy of continuous actions may fall below zero, and that is no collapse.
    if 0 <= entropy < _ENTROPY_FLOOR or facts["token_entropy"] < _ENTROPY_SHARE_OF_PEAK * peak:
        origin = f" from {format_value(peak)}" if peak > 2 * max(entropy, _ENTROPY_FLOOR) else ""
        return (
            f"Entropy has collapsed{origin} to {format_value(entropy)}, so little is explored.",
            f"If reward is still low, lower {facts.setting('lr')} or raise entropy_coeff.",
        )
    return None


def _sampler_disagrees(facts: _Facts) -> Finding:
    stale = facts["staleness"] > 0
    exact = facts.config.get("precision") in ("fp32", "float32") and not stale
    if facts["gap"] > (_LOGPROB_GAP_FP32 if exact else _LOGPROB_GAP):
        return (
            f"Sampler and learner disagree by {format_value(facts['gap'])} per token in log-prob, "
            "which is more than rounding.",
            f"Lower {facts.setting('max_staleness')}."
            if stale
            else "Check engine_kwargs and precision; engine: torch samples as the learner does.",
        )
    return None


def _tokens_masked(facts: _Facts) -> Finding:
    if facts["masked"] > _MASKED_SHARE:
        stale = f", or lower {facts.setting('max_staleness')} or lr" * (facts["staleness"] > 0)
        return (
            f"{facts['masked']:.0%} of tokens are outside importance_mask, and teach nothing.",
            f"Widen importance_mask{stale}.",
        )
    return None


def _policy_jumps(facts: _Facts) -> Finding:
    if abs(facts["kl"]) > _KL_PER_UPDATE or facts["clipped"] > _CLIPPED_SHARE:
        signs = [] if math.isnan(facts["kl"]) else [f"KL {format_value(facts['kl'])}"]
        if facts["clipped"] >= 0:
            signs.append(f"{facts['clipped']:.0%} of tokens clipped")
        batches = ", num_batches_per_update" if facts["clipped"] >= 0 else ""
        return (
            f"The policy moves too far per update: {', '.join(signs)}.",
            f"Lower {facts.setting('lr')}{batches} or num_epochs.",
        )
    return None


def _rewards_fail(facts: _Facts) -> Finding:
    if facts["failed"] >= _FAILED_SHARE:
        evidence = f"The reward fails on {facts['failed']:.0%} of replies"
        if facts["timeouts"] > 0:
            return (
                f"{evidence}, {facts['timeouts']:.0f} of them by time-out.",
                f"Speed it up, or raise {facts.setting('reward_timeout_s')}.",
            )
        return f"{evidence}.", (
            "The rollouts' error column says why; on_reward_error sets what such replies get."
        )
    return None


def _environment_fails(facts: _Facts) -> Finding:
    if facts["env_failures"] > 0:
        return (
            f"The env or agent keeps failing: {facts['env_failures']:.0f} of the last episodes.",
            f"The rollouts' error column says why; if it is slow, raise "
            f"{facts.setting('env_timeout_s')}.",
        )
    return None


def _updates_skipped(facts: _Facts) -> Finding:
    if facts["skipped"] > 0:
        return (
            f"The gradient was not finite in {facts['skipped']:.0f} of the updates, now skipped.",
            f"Lower {facts.setting('lr')}, or raise precision.",
        )
    return None


def _learner_waits(facts: _Facts) -> Finding:
    if facts.config.get("num_env_runners") == 0 or facts.config.get("colocate") is True:
        return None  # Sampler and learner take turns on one device, so nothing is idle.
    if facts["waiting"] > _WAITING_SHARE * (total := facts["waiting"] + facts["updating"]) > 0:
        other = ""
        if facts.config.get("max_staleness") == 0:
            other = ", or set max_staleness to 1 to sample during updates"
        elif facts.config.get("streaming") is False:
            other = ", or set streaming: true so that no batch waits for its slowest reply"
        return (
            f"The learner waits for data {facts['waiting'] / total:.0%} of the time.",
            f"Raise {facts.setting('num_env_runners')}{other}.",
        )
    return None


def _loss_near_zero(facts: _Facts) -> Finding:
    learning = facts["grad_norm"] > 0 and math.isnan(facts["value_loss"])
    if learning and abs(facts["policy_loss"]) < _NEAR_ZERO_LOSS:
        return (
            f"A GRPO loss near zero ({format_value(facts['policy_loss'])}) is normal: advantages "
            "cancel within each group, but their gradients do not.",
            "Judge the run by its reward.",
        )
    return None


# Each rule must hold for this many results in a row, so that one odd batch raises no alarm.
_RULES: dict[str, tuple[Callable[[_Facts], Finding], int]] = {
    "rewards_fail": (_rewards_fail, 1),
    "environment_fails": (_environment_fails, 3),
    "updates_skipped": (_updates_skipped, 1),
    "sampler_disagrees": (_sampler_disagrees, 1),
    "tokens_masked": (_tokens_masked, 2),
    "policy_jumps": (_policy_jumps, 2),
    "groups_tie": (_groups_tie, 3),
    "replies_cut_off": (_replies_cut_off, 2),
    "entropy_collapses": (_entropy_collapses, 3),
    "learner_waits": (_learner_waits, 3),
    "loss_near_zero": (_loss_near_zero, 1),
}


class HintWatcher:
    """Follows the results of one run, and gives each hint once."""

    def __init__(self, num_results: float = math.inf) -> None:
        """A finished log with few results, such as a table of final values, is judged on those."""
        self._pending = {
            name: (rule, min(patience, num_results)) for name, (rule, patience) in _RULES.items()
        }
        self._streaks: Counter[str] = Counter()
        self._facts = _Facts()

    def update(self, values: Mapping[str, Any], config: Mapping[str, Any]) -> list[Hint]:
        """The hints that this result makes due."""
        facts = self._facts
        facts.values, facts.config = values, config
        if facts["entropy"] > facts.peak_entropy:
            facts.peak_entropy = facts["entropy"]
        due = []
        for name, (rule, patience) in self._pending.items():
            finding = rule(facts)
            self._streaks[name] = self._streaks[name] + 1 if finding else 0
            if finding and self._streaks[name] >= patience:
                due.append(Hint(name, *finding))
        for hint in due:
            del self._pending[hint.name]
        return due
