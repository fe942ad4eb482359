"""One run as read from disk: a column of numbers per metric."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from rllib_llm.reporting.curation import Line, select_line
from rllib_llm.reporting.facts import LIKELIER_ANSWER_KEY, WATCHED_KEYS
from rllib_llm.reporting.hints import Hint, HintWatcher
from rllib_llm.reporting.logs.sweep import Status, Sweep, TrialFacts
from rllib_llm.reporting.profile import Column, Profile
from rllib_llm.reporting.profiles import profile_for
from rllib_llm.reporting.values import Values, values_of

Series = npt.NDArray[np.float64]

EVALUATED_AT = Column("evaluated at", "evaluation/iteration")
_POINTS_PER_CHUNK = 2000  # A long log is then never in memory as dicts.


@dataclass(eq=False)
class Run:
    """The history of one trial or log, which reports and pages are made from."""

    name: str
    num_points: int
    series: dict[str, Series]
    """Each has `num_points` entries, with NaN where a point lacks the metric."""
    last_point: Mapping[str, Any]
    """Unlike `series`, it keeps texts and lists."""
    config: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    """The trial's folder, if the run is a trial."""
    warnings: list[str] = field(default_factory=list)
    sweep: Sweep | None = None
    trial: TrialFacts | None = None
    objective: tuple[str | None, str | None] = (None, None)
    """The metric and the mode that it is to be ranked by, where they were given."""
    likelier_keys: dict[int, Any] = field(default_factory=dict)
    """By point, the one text that the hints read."""

    @classmethod
    def from_points(cls, name: str, points: Iterable[Mapping[str, Any]]) -> "Run":
        """The points are flat."""
        chunks: dict[str, list[tuple[int, Series]]] = {}
        count = 0
        last: Mapping[str, Any] = {}
        remaining, keys = iter(points), dict[int, Any]()
        while chunk := list(itertools.islice(remaining, _POINTS_PER_CHUNK)):
            for key in dict.fromkeys(itertools.chain.from_iterable(chunk)):
                column = _numbers([point.get(key) for point in chunk])
                if not np.isnan(column).all():
                    chunks.setdefault(key, []).append((count, column))
            named = (point.get(LIKELIER_ANSWER_KEY) for point in chunk)
            keys |= {index: key for index, key in enumerate(named, count) if key}
            count, last = count + len(chunk), chunk[-1]
        series = {key: np.full(count, np.nan) for key in chunks}
        for key, parts in chunks.items():
            for start, column in parts:
                series[key][start : start + len(column)] = column
        return cls(name, count, series, last, likelier_keys=keys)

    @cached_property
    def latest(self) -> Values:
        """The last value of each metric: logs often hold evaluations on lines of their own."""
        numbers = {key: float(s[~np.isnan(s)][-1]) for key, s in self.series.items()}
        return values_of({**self.last_point, **numbers})

    @cached_property
    def profile(self) -> Profile:
        return profile_for(self.latest)

    @cached_property
    def line(self) -> Line:
        return select_line(self.latest, self.profile)

    def point(self, index: int) -> Values:
        numbers = ((key, series[index]) for key, series in self.series.items())
        return {key: float(value) for key, value in numbers if not math.isnan(value)}

    def curve(self, column: Column) -> Series | None:
        return self.series.get(column.key_in(self.latest) or "")

    @property
    def status(self) -> Status | None:
        return self.trial.status if self.trial else None

    @property
    def shares_weights(self) -> bool:
        return self.sweep is not None and self.sweep.shares_weights

    @cached_property
    def steps(self) -> Series:
        """A point without a step has that of the point before it."""
        steps = self.curve(self.line.step)
        if steps is None:
            return np.arange(1.0, self.num_points + 1)
        known = np.where(np.isnan(steps), 0, np.arange(self.num_points))
        return np.nan_to_num(steps[np.maximum.accumulate(known)])

    @property
    def last_step(self) -> float:
        return float(self.steps[-1]) if self.num_points else 0.0

    def value_at(self, column: Column, step: float | None = None) -> float:
        """The last value up to a step, or up to the end. NaN if there is none."""
        curve = self.series.get(column.key_in(self.series) or "")
        if curve is None:
            return math.nan
        values = curve[~np.isnan(curve) & (step is None or self.steps <= step)]
        return float(values[-1]) if len(values) else math.nan

    def measured_steps(self, column: Column) -> list[float]:
        """Between evaluations, a result only repeats the last one."""
        key = column.key_in(self.series) or ""
        has_value, taken_at = ~np.isnan(self.series[key]), self.series.get(EVALUATED_AT.keys[0])
        if key.startswith("evaluation/") and taken_at is not None:
            has_value &= ~np.isnan(taken_at)
            return list(taken_at[has_value].tolist()) or [self.last_step]
        return list(self.steps[has_value].tolist())

    @cached_property
    def hints(self) -> list[tuple[int, Hint]]:
        """Each with the index of the point at which the console would have shown it."""
        watched = {key: s for key, s in self.series.items() if key in WATCHED_KEYS}
        if not watched:
            return []
        table = np.column_stack(list(watched.values()))
        indices = np.flatnonzero(~np.isnan(table).all(axis=1)).tolist()
        watcher = HintWatcher(len(indices))
        found = []
        for index in indices:
            values = dict(zip(watched, table[index].tolist(), strict=True))
            values[LIKELIER_ANSWER_KEY] = self.likelier_keys.get(index)
            found += [(index, hint) for hint in watcher.update(values, self.config)]
        return found


def _numbers(cells: list[Any]) -> Series:
    if set(map(type, cells)) <= {float, int, type(None)}:
        try:
            return np.array(cells, dtype=np.float64)
        except OverflowError:
            pass
    return np.array([_number(cell) for cell in cells], dtype=np.float64)


def _number(cell: Any) -> float:
    """Some trainers print their numbers in quotes."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | str):
        return math.nan
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return math.nan
