"""Gives each hint once, with evidence and the setting to change, and never two that conflict."""

import enum
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rllib_llm.reporting import causes, faults
from rllib_llm.reporting.facts import Facts, Finding


@dataclass(frozen=True)
class Hint:
    """A sign of trouble in a run's metrics, and what to do about it."""

    name: str
    evidence: str
    advice: str
    is_warning: bool = True
    """Otherwise it only explains something, and asks for no change."""

    @property
    def tag(self) -> str:
        return "hint:" if self.is_warning else "note:"

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}"


class _Claim(enum.Flag):
    """What a hint tells a person, as far as another could contradict or repeat it."""

    NONE = 0
    LOWER_RATE = enum.auto()
    RAISE_RATE = enum.auto()
    DAMAGED = enum.auto()
    WRONG_AIM = enum.auto()
    CAUSE = enum.auto()
    """Why the run does not learn. Whatever else shows is then a symptom."""


class _Rule(NamedTuple):
    find: Callable[[Facts], Finding]
    patience: int = 1
    """It must hold for so many results in a row."""
    says: _Claim = _Claim.NONE
    unless: _Claim = _Claim.NONE
    is_warning: bool = True


def _cause(find: Callable[[Facts], Finding], patience: int = 1) -> _Rule:
    return _Rule(find, patience, _Claim.CAUSE, _Claim.CAUSE)


_LOWER, _RAISE, _CAUSE = _Claim.LOWER_RATE, _Claim.RAISE_RATE, _Claim.CAUSE
_DAMAGED, _WRONG_AIM = _Claim.DAMAGED, _Claim.WRONG_AIM
# The order is from causes to symptoms. A rule that holds keeps the later ones that it bars waiting.
_RULES: tuple[_Rule, ...] = (
    _Rule(faults.rewards_fail),
    _Rule(faults.environment_fails, 3),
    _Rule(faults.sampler_disagrees, unless=_DAMAGED),
    _Rule(faults.updates_skipped, says=_LOWER, unless=_RAISE),
    _Rule(causes.rate_too_high, says=_LOWER | _DAMAGED | _CAUSE, unless=_RAISE),
    _Rule(faults.samples_are_stale, 3, says=_LOWER, unless=_RAISE | _DAMAGED),
    _Rule(faults.tokens_masked, 2, says=_LOWER, unless=_RAISE | _DAMAGED),
    _Rule(faults.policy_jumps, 2, says=_LOWER, unless=_RAISE | _DAMAGED),
    _Rule(causes.length_wins, says=_WRONG_AIM | _CAUSE, unless=_WRONG_AIM | _DAMAGED),
    _Rule(causes.held_out_falls, says=_WRONG_AIM | _CAUSE, unless=_WRONG_AIM | _DAMAGED),
    _cause(causes.length_penalty_wins),
    _cause(causes.wrong_answer_column),
    _cause(causes.grader_wants_another_format),
    _cause(causes.task_too_easy),
    _Rule(causes.rate_too_low, says=_RAISE | _CAUSE, unless=_LOWER | _CAUSE),
    _cause(causes.replies_cut_off),
    _cause(causes.task_too_hard),
    _cause(causes.groups_tie, 3),
    _Rule(causes.entropy_collapses, 3, says=_LOWER | _CAUSE, unless=_CAUSE),
    _Rule(faults.learner_waits, 3),
    _Rule(faults.learner_takes_turns, 3, is_warning=False),
    _Rule(faults.loss_near_zero, unless=_CAUSE | _LOWER, is_warning=False),
)


class HintWatcher:
    """Follows the results of one run."""

    def __init__(self, num_results: float = math.inf) -> None:
        """A finished log with few results, such as a table of final values, is judged on those."""
        self._num_results = num_results
        self._pending = _RULES
        self._streaks: Counter[str] = Counter()
        self._facts = Facts(num_results)

    def update(self, values: Mapping[str, Any], config: Mapping[str, Any]) -> list[Hint]:
        """The hints that this result makes due."""
        self._facts.add(values, config)
        due, suspected = [], _Claim.NONE
        for rule in self._pending:
            name = rule.find.__name__
            finding = None if suspected and suspected & rule.unless else rule.find(self._facts)
            self._streaks[name] = self._streaks[name] + 1 if finding else 0
            if finding:
                suspected |= rule.says
                if self._streaks[name] >= min(rule.patience, self._num_results):
                    due.append(Hint(name, *finding, rule.is_warning))
                    others = (other for other in self._pending if other is not rule)
                    self._pending = tuple(o for o in others if not rule.says & o.unless)
        return due
