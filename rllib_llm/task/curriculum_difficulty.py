"""`curriculum: difficulty`, which replaces prompts that are likely to tie."""

import base64
import bisect
import functools
import math
import numbers
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rllib_llm.data.prompts import PromptSet
from rllib_llm.errors import ConfigError
from rllib_llm.trajectory import Group, scores_tie

K = TypeVar("K")

# An estimate starts from a wider one, which counts as this many groups.
ROW_PRIOR_GROUPS, SOURCE_PRIOR_GROUPS = 0.5, 2.0
FORGOTTEN_BELOW = 0.1
PROMISING_FROM = 1 / 3
NUM_RIVALS, NUM_PROMISING_TRIED = 4, 16
_STORED_ROW = np.dtype([("index", "<i8"), ("useful", "<f8"), ("total", "<f8")])


class Evidence(NamedTuple):
    """A count of groups, and of those that did not tie. Older ones count for less."""

    useful: float = 0.0
    total: float = 0.0

    def scaled(self, factor: float) -> "Evidence":
        return Evidence(self.useful * factor, self.total * factor)

    def plus(self, is_useful: bool) -> "Evidence":
        return Evidence(self.useful + is_useful, self.total + 1)

    def rate(self, prior: float, prior_groups: float) -> float:
        return (self.useful + prior * prior_groups) / (self.total + prior_groups)


class Difficulty:
    """Estimates each row's chance not to tie, from its own recent groups and from its source's.

    It holds only the rows that were played lately, so its cost does not grow with the dataset.
    """

    _by_row: dict[int, Evidence]
    _by_source: dict[str, Evidence]

    def __init__(self, rows: PromptSet, min_chance: float = 0.2, half_life: float = 20):
        if not (_is_number(min_chance) and 0 < min_chance <= 1):
            raise ConfigError(
                f"curriculum_config's min_chance is {min_chance!r}, but must be a number above 0 "
                "and at most 1."
            )
        if not (_is_number(half_life) and half_life > 0):
            raise ConfigError(
                f"curriculum_config's half_life is {half_life!r}, but must be a number of "
                "iterations above 0."
            )
        self._rows, self._min_chance = rows, min_chance
        self._fading = 0.5 ** (1 / half_life)
        self.set_state({"rows": "", "sources": {}})

    def choose(
        self, proposed: int, allowed: range, pending: Collection[int], rng: random.Random
    ) -> int:
        if proposed in pending:
            proposed = _any_free(allowed, pending, rng)
        chance = functools.cache(self._chance)  # It may have to read the row for its source.
        if rng.random() < self._min_chance + (1 - self._min_chance) * chance(proposed):
            return proposed
        # A rival from a better source comes before a repeat, since it is new to the model.
        rivals = [_any_free(allowed, pending, rng) for _ in range(NUM_RIVALS)]
        rival = max([proposed, *rivals], key=chance)
        if rng.random() < chance(rival) - chance(proposed):
            return rival
        return max([rival, *self._a_promising_row(allowed, pending, rng)], key=chance)

    def observe(self, groups: Sequence[Group]) -> None:
        self._by_row = _faded(self._by_row, self._fading)
        self._by_source = _faded(self._by_source, self._fading)
        for group in groups:
            index, source, is_useful = group.row.index, group.row.source, _is_useful(group)
            if index not in self._by_row:  # Repeats are picked for success, and would flatter it.
                self._by_source[source] = self._by_source.get(source, Evidence()).plus(is_useful)
            # Playing a row changes the model on that row, so its newest group counts for most.
            self._by_row[index] = self._by_row.get(index, Evidence()).scaled(0.5).plus(is_useful)
        self._sum_up()

    def get_state(self) -> dict[str, Any]:
        rows = np.array([(index, *seen) for index, seen in self._by_row.items()], _STORED_ROW)
        return {
            "rows": base64.b64encode(rows.tobytes()).decode(),
            "sources": {source: list(seen) for source, seen in self._by_source.items()},
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        rows = np.frombuffer(base64.b64decode(state["rows"]), _STORED_ROW).tolist()
        self._by_row = {index: Evidence(*seen) for index, *seen in rows}
        self._by_source = {source: Evidence(*seen) for source, seen in state["sources"].items()}
        self._sum_up()

    def _sum_up(self) -> None:
        overall = Evidence(*map(math.fsum, zip(*self._by_source.values(), strict=True)))
        self._overall_rate = overall.rate(0.5, SOURCE_PRIOR_GROUPS)
        self._promising = sorted(i for i in self._by_row if self._promise(i) >= PROMISING_FROM)

    def _chance(self, index: int) -> float:
        names = self._rows.source_names
        source = self._rows[index].source if len(names) > 1 else names[0]
        of_source = self._by_source.get(source, Evidence())
        prior = of_source.rate(self._overall_rate, SOURCE_PRIOR_GROUPS)
        return self._by_row.get(index, Evidence()).rate(prior, ROW_PRIOR_GROUPS)

    def _promise(self, index: int) -> float:
        """The part of a row's chance that its own groups vouch for."""
        return self._by_row[index].rate(0.0, ROW_PRIOR_GROUPS)

    def _a_promising_row(
        self, allowed: range, pending: Collection[int], rng: random.Random
    ) -> list[int]:
        """One, or none if there is none to be had."""
        ends = (bisect.bisect_left(self._promising, end) for end in (allowed.start, allowed.stop))
        places = range(*ends)
        tried = rng.sample(places, min(len(places), NUM_PROMISING_TRIED))
        free = [index for place in tried if (index := self._promising[place]) not in pending]
        return rng.choices(free, [self._promise(index) ** 2 for index in free]) if free else []


def _any_free(allowed: range, pending: Collection[int], rng: random.Random) -> int:
    start = rng.randrange(len(allowed))
    around = (allowed[(start + step) % len(allowed)] for step in range(len(allowed)))
    return next(index for index in around if index not in pending)


def _faded(evidence: Mapping[K, Evidence], factor: float) -> dict[K, Evidence]:
    kept = (key for key, seen in evidence.items() if seen.total >= FORGOTTEN_BELOW)
    return {key: evidence[key].scaled(factor) for key in kept}


def _is_useful(group: Group) -> bool:
    """Failed episodes are left out, or else a row that breaks its grader would be sought out."""
    scores = [e.task_score for e in group.episodes if e.task_score is not None and not e.error]
    return bool(scores) and not scores_tie(min(scores), max(scores))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
