"""Gathers the runs that differ only in their seed, and finds the step at which to read them."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from rllib_llm.reporting.formats import MISSING, counted, format_value
from rllib_llm.reporting.intervals import Estimate, estimate
from rllib_llm.reporting.logs.run import EVALUATED_AT, Run
from rllib_llm.reporting.naming import SEED, Naming
from rllib_llm.reporting.profile import Column


@dataclass(eq=False)
class Row:
    """One setting, with all its runs."""

    label: str
    runs: list[Run]
    seeds: dict[Hashable, list[Run]] = field(default_factory=dict)
    """The runs that count. A run without a seed is its own key, and so pairs with no other."""
    left_out: list[str] = field(default_factory=list)
    """The reason for each run that does not count."""
    step: float | None = None
    """Where its runs are read, if not at their ends."""
    is_ranked: bool = False

    @property
    def counted_runs(self) -> list[Run]:
        return [run for runs in self.seeds.values() for run in runs]

    @property
    def num_seeds(self) -> int:
        return len(self.seeds)

    @property
    def num_repeats(self) -> int:
        return len(self.counted_runs) - self.num_seeds

    @property
    def num_stopped(self) -> int:
        return sum(run.status == "stopped" for run in self.counted_runs)

    @property
    def absences(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in Counter(self.left_out).items())

    @property
    def remark(self) -> str:
        stopped = f"{self.num_stopped} stopped" if self.num_stopped else ""
        repeats = counted(self.num_repeats, "repeat") if self.num_repeats else ""
        return ", ".join(filter(None, [self.absences, stopped, repeats]))

    def values(self, column: Column) -> dict[Hashable, float]:
        """By seed. Repeats of a seed are one piece of evidence, so they are averaged first."""
        read = {s: [r.value_at(column, self.step) for r in runs] for s, runs in self.seeds.items()}
        return {seed: fmean(v) for seed, v in read.items() if all(map(math.isfinite, v))}

    def estimate(self, column: Column) -> Estimate | None:
        values = list(self.values(column).values())
        return estimate(values) if values else None

    def cell(self, column: Column) -> str:
        found = self.estimate(column)
        return MISSING if found is None else format_estimate(found, column)


def format_estimate(found: Estimate, column: Column) -> str:
    mean = format_value(found.mean, column.unit)
    if found.margin is None:
        return mean if found.count == 1 else f"{mean} ±?"
    return f"{mean} ±{format_value(found.margin, column.unit)}"


def gather(runs: Sequence[Run], naming: Naming, metric: Column | None) -> list[Row]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        settings = tuple(naming.identity(run, key) for key in naming.keys if key != SEED)
        stands_alone = run.shares_weights or not naming.values[run]
        groups.setdefault(run if stands_alone else settings, []).append(run)
    rows = []
    for label, group in zip(naming.labels(list(groups.values())), groups.values(), strict=True):
        rows.append(row := Row(label, [run for run in group if run.num_points]))
        first_end = min(_ends(group) or _ends(runs), default=-math.inf)
        for run in group:
            if reason := _reason_to_leave_out(run, metric, first_end):
                row.left_out.append(reason)
            else:
                seed = naming.identity(run, SEED)
                row.seeds.setdefault(run if seed is None else seed, []).append(run)
    if metric is not None:
        _choose_steps([row for row in rows if row.seeds], metric)
    return rows


def has_score(run: Run, metric: Column) -> bool:
    """Neither the untrained model's score counts, nor the last one before a run diverged."""
    if not math.isfinite(run.value_at(metric)):
        return False
    key, evaluated_at = metric.key_in(run.series) or "", run.value_at(EVALUATED_AT)
    if key.startswith("evaluation/") and not math.isnan(evaluated_at):
        return 0 < evaluated_at == run.measured_steps(metric)[-1]
    # In a metric that had gaps all along, NaN only means that it was not measured.
    last, is_missing = run.last_point.get(key), np.isnan(run.series[key])
    has_gaps = (is_missing[:-1] & ~is_missing[1:]).any()
    return bool(has_gaps) or not (isinstance(last, float) and math.isnan(last))


def _ends(runs: Sequence[Run]) -> list[float]:
    return [run.last_step for run in runs if run.status == "finished" and run.num_points]


def _reason_to_leave_out(run: Run, metric: Column | None, first_end: float) -> str | None:
    if run.status == "failed":
        return "failed"
    if run.status == "unfinished" and run.last_step < first_end:
        return "unfinished"
    return "without a score" if metric and not has_score(run, metric) else None


def _choose_steps(rows: Sequence[Row], metric: Column) -> None:
    """A scheduler stops the weak seeds, so the mean of the survivors would flatter a setting."""
    ranked = [row for row in rows if not row.num_stopped] or rows
    step = _common_step([run for row in ranked for run in row.counted_runs], metric)
    for row in rows:
        row.is_ranked = row in ranked
        row.step = step if row.is_ranked else _common_step(row.counted_runs, metric)


def _common_step(runs: Sequence[Run], metric: Column) -> float | None:
    """The last step at which all were measured. None if they are better read at their ends."""
    measured = [run.measured_steps(metric) for run in runs]
    if len({steps[-1] for steps in measured}) <= 1:
        return None
    # A budget of tokens or of time ends trials at different steps, and is fair to all of them.
    budgets = {repr(run.sweep.stop or id(run.sweep)) if run.sweep else id(run) for run in runs}
    is_fair = len(budgets) == 1 and all(run.status == "finished" for run in runs)
    if is_fair and len({run.last_step for run in runs}) > 1:
        return None
    # Runs that were evaluated at different steps may share only the score from before training.
    shared = max(set.intersection(*map(set, measured)), default=0)
    if any(run.status == "stopped" for run in runs):
        return shared or None
    # One short trial run must not make all the others be judged by their first steps.
    full_length = max(_ends(runs), default=min(steps[-1] for steps in measured))
    return shared if shared and 2 * shared >= full_length else None
