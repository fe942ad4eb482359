"""Runs side by side, as plain data and text that the console, the report and the page all use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rllib_llm.errors import UserError, did_you_mean
from rllib_llm.reporting import verdicts
from rllib_llm.reporting.curation import Line, select_details, select_line, short_label
from rllib_llm.reporting.formats import MISSING, counted, format_value, listed
from rllib_llm.reporting.hints import Hint
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.naming import Naming, short_key
from rllib_llm.reporting.profile import Column, Profile
from rllib_llm.reporting.profiles import TIME, profile_for
from rllib_llm.reporting.rows import Row, gather, has_score
from rllib_llm.reporting.settings import settings_of
from rllib_llm.reporting.text import plain
from rllib_llm.reporting.values import Values

_MAX_SETTINGS = 6
_MAX_NAMED = 4
_DIRECTIONS = {"min": "loss|error|fail|perplexity", "max": "reward|return|score|acc|pass_at"}


@dataclass(frozen=True)
class HintGroup:
    """One kind of hint, with the evidence of the first run that got it."""

    hint: Hint
    runs: list[Run]
    who: str
    text: str

    def __str__(self) -> str:
        return f"{self.who}: {self.text}" if self.who else self.text


class Comparison:
    """Runs that lead with the same metric, and what can be said about their settings."""

    def __init__(self, runs: Sequence[Run], profile: Profile | None = None) -> None:
        self.runs = list(runs)
        seen = {key: value for run in runs for key, value in run.latest.items()}
        metric, mode = _objective(runs)
        profile = profile or profile_for(seen)
        line = select_line(seen, profile, [metric] if metric else [])
        self.step, self.metrics, self.totals = line.step, line.metrics, [*line.totals, TIME]
        self.details = select_details(seen, profile, line)
        scored = {c.key_in(seen) for c in line.metrics if any(has_score(run, c) for run in runs)}
        self.ranking, self.mode = ranking_of(line, {k: seen[k] for k in scored if k}, mode)
        everyone = [*runs, *_failed_before_a_result(runs)]
        self._naming = Naming(everyone)
        self.ids = [self._naming.ids[run] for run in runs]
        self.names = [self._naming.name(run) for run in runs]
        self.rows = gather(everyone, self._naming, self.ranking)
        # Logs without settings may be of anything, so they are ranked only on request.
        is_wanted = len(everyone) > 1 and (metric or all(self._naming.values.values()))
        self._order: list[Row] = []
        if is_wanted and self.ranking and self.mode:
            self._order = verdicts.ranked(self.rows, self.ranking, self.mode)

    # A column of text has a heading, and then a cell for each run.

    def cells(self, column: Column) -> list[str]:
        return [_heading(column), *(column.text(run.latest) for run in self.runs)]

    def summary(self) -> list[list[str]]:
        columns = [self.step, *self.metrics, *self.totals]
        return [self.cells(c) for c in columns if any(c.key_in(run.latest) for run in self.runs)]

    def detail_rows(self) -> list[list[str]]:
        return [
            [f"{plain(group)}: {label}", *cells]
            for group, columns in self.details.items()
            for label, *cells in map(self.cells, columns)
        ]

    def varied_settings(self) -> list[list[str]]:
        keys = self._naming.keys
        return [
            [short_key(key), *(self._naming.text(run, key) for run in self.runs)]
            for key in (keys if self.shares_weights else keys[:_MAX_SETTINGS])
        ]

    @property
    def statuses(self) -> list[str]:
        return [
            f"{_stopped_by(run)} at {self.unit} {run.last_step:.0f}"
            if run.status == "stopped"
            else run.status or ""
            for run in self.runs
        ]

    # Settings over their seeds.

    @property
    def shares_weights(self) -> bool:
        return any(run.shares_weights for run in self.runs)

    @property
    def has_seeds(self) -> bool:
        return any(len(row.counted_runs) + len(row.left_out) > 1 for row in self.rows)

    @property
    def best(self) -> Row | None:
        return self._order[0] if self._order else None

    @property
    def top_run(self) -> Run | None:
        """The run of the best setting that ended highest."""
        if self.best is None or (column := self.ranking) is None:
            return None
        choose = max if self.mode == "max" else min
        return choose(self.best.counted_runs, key=lambda run: run.value_at(column))

    def row_table(self) -> list[list[str]]:
        """Columns of text with a cell for each row. The metric that ranks them comes first."""
        rows = self.rows
        metrics = dict.fromkeys([*filter(None, [self.ranking]), *self.metrics])
        remarks = [row.remark for row in rows]
        return [
            ["setting", *(row.label for row in rows)],
            ["seeds", *(str(row.num_seeds) for row in rows)],
            [self.step.label, *map(_steps, rows)],
            *(
                [_heading(column), *(row.cell(column) for row in rows)]
                for column in metrics
                if any(row.values(column) for row in rows)
            ),
            *([["remark", *remarks]] if any(remarks) else []),
        ]

    @property
    def best_score(self) -> str:
        if self.best is None or self.ranking is None:
            return ""
        score = f"{_heading(self.ranking)} {self.best.cell(self.ranking)}"
        score += "" if self.best.step is None else f" at {self.unit} {self.best.step:.0f}"
        return f"{score} over {self.best.num_seeds} seeds" if self.best.num_seeds > 1 else score

    @property
    def headline(self) -> str:
        if self.best is None:
            return ""
        if len(self.rows) == 1:
            return f"One setting, with {self.best_score}."
        return f"Best: {self.best.label}, with {self.best_score}."

    @cached_property
    def verdicts(self) -> list[str]:
        if not (self._order and self.ranking and self.mode):
            return []
        tried = sum(bool(row.seeds) for row in self.rows)
        return [
            *verdicts.on_grading(self.rows, self.ranking, self._naming),
            *verdicts.on_differences(self._order, self.ranking, self.mode, tried),
            *verdicts.on_fairness(self.rows, self.ranking, self.unit),
        ]

    # What happened along the way.

    @property
    def events(self) -> list[str]:
        stops: dict[tuple[float, str], list[Run]] = {}
        for run, status in zip(self.runs, self.statuses, strict=True):
            if run.status == "stopped":
                stops.setdefault((run.last_step, status), []).append(run)
        events = [
            f"{status[0].upper()}{status[1:]}: {self._list(stops[step, status], len(self.runs))}."
            for step, status in sorted(stops)
        ]
        sweeps = dict.fromkeys(run.sweep for run in self.runs)
        for sweep in filter(None, sweeps):
            numbers = {run.trial.number for run in self.runs if run.trial and run.sweep is sweep}
            about = f"{sweep.scheduler}{f' in {sweep.name}' if len(sweeps) > 1 else ''}"
            events += [plain(f"{about}: {c}") for c in sweep.copies if c.trial in numbers]
        return events

    @cached_property
    def hints(self) -> list[HintGroup]:
        found: dict[str, list[tuple[Run, int, Hint]]] = {}
        for run in self.runs:
            for index, hint in run.hints:
                found.setdefault(hint.name, []).append((run, index, hint))
        groups = []
        for cases in found.values():
            runs, (first, index, hint) = [run for run, _, _ in cases], cases[0]
            example = self._naming.ids[first] if len(runs) > 1 else ""
            groups.append(
                HintGroup(hint, runs, self.who(runs), _place(first, index, hint, example))
            )
        return sorted(groups, key=lambda group: not group.hint.is_warning)

    def who(self, runs: Sequence[Run]) -> str:
        """Some of the runs, in few words."""
        if len(runs) == len(self.runs):
            return f"all {counted(len(runs), 'run')}" if len(runs) > 1 else ""
        rows = [row for row in self.rows if set(row.runs) & set(runs)]
        is_whole = sum(len(row.runs) for row in rows) == len(runs)
        if is_whole and len(rows) < len(runs) and len(rows) <= _MAX_NAMED:
            return "; ".join(row.label for row in rows)
        return self._list(runs, 3 * _MAX_NAMED)

    def _list(self, runs: Sequence[Run], limit: int) -> str:
        if len(runs) <= _MAX_NAMED:
            return listed([self._naming.name(run) for run in runs])
        ids = [self._naming.ids[run] for run in runs]
        if all(re.fullmatch(r"trial \d+", each) for each in ids):
            return "trials " + listed([each.removeprefix("trial ") for each in ids], limit)
        return listed(ids, limit)

    @property
    def unit(self) -> str:
        return "iteration" if self.step.label == "iter" else "step"


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """Groups the runs by the metric that they lead with."""
    kinds: dict[object, list[Run]] = {}
    for run in runs:
        kinds.setdefault(tuple(run.profile.line[:1]), []).append(run)
    return [Comparison(kind) for kind in kinds.values()]


def ranking_of(line: Line, values: Values, mode: str | None) -> tuple[Column | None, str | None]:
    """Tune's metric if it is pinned; or else the held-out column; or else the first one."""
    held_out = [c for c in line.metrics if (c.key_in(values) or "").startswith("evaluation/")]
    column = next(iter([*line.pinned, *held_out, *line.metrics]), None)
    return column, mode or (_mode(column.keys[0]) if column else None)


def rank_by(runs: Sequence[Run], metric: str | None, mode: str | None) -> None:
    """Replaces what the runs' own experiments ranked them by."""
    if metric is not None:
        keys = {key for run in runs for key in run.series}
        if metric not in keys:
            raise UserError(f"No run has the metric {metric!r}.{did_you_mean(metric, keys)}")
        mode = mode or _objective([r for r in runs if r.objective[0] == metric])[1] or _mode(metric)
        if mode is None:
            raise UserError(f"Is more {metric} better, or less? Add --mode max or --mode min.")
    for run in runs:
        run.objective = metric or run.objective[0], mode


def _mode(key: str) -> str | None:
    """None if the name points both ways, as `reward/error_free/mean` does."""
    modes = [mode for mode, words in _DIRECTIONS.items() if re.search(words, key.lower())]
    return modes[0] if len(modes) == 1 else None


def _objective(runs: Sequence[Run]) -> tuple[str | None, str | None]:
    """The metric and the mode that the runs were given, if they agree."""
    given = {run.objective for run in runs if any(run.objective)}
    metrics, modes = {metric for metric, _ in given}, {mode for _, mode in given if mode}
    metric = next(iter(metrics), None)
    is_shared = metric is None or all(any(r.objective) or metric in r.series for r in runs)
    if len(metrics) != 1 or len(modes) > 1 or not is_shared:
        return None, None
    return metric, modes.pop() if modes else None


def _failed_before_a_result(runs: Sequence[Run]) -> list[Run]:
    """Stand-ins for the trials that left no log, so that their rows can own up to them."""
    failed = []
    for sweep, sibling in {run.sweep: run for run in runs}.items():
        present = [run.trial for run in runs if run.sweep is sweep]
        missing = [t for t in sweep.trials.values() if t not in present] if sweep else []
        if any(trial.status in ("finished", "stopped") for trial in missing):
            continue  # Only some of its trials were asked for.
        for trial in missing:
            if trial.status == "failed":
                config = settings_of(sibling.config) | settings_of(trial.chosen)
                failed.append(Run("", 0, {}, {}, config, sweep=sweep, trial=trial))
    return failed


def _stopped_by(run: Run) -> str:
    scheduler = run.sweep and not run.shares_weights and run.sweep.scheduler
    return plain(f"stopped by {scheduler}") if scheduler else "stopped early"


def _steps(row: Row) -> str:
    ends = [run.last_step if row.step is None else row.step for run in row.counted_runs]
    return "-".join(dict.fromkeys(f"{f(ends):.0f}" for f in (min, max))) if ends else MISSING


def _heading(column: Column) -> str:
    return plain(short_label(column, 30).label)


def _place(run: Run, index: int, hint: Hint, example: str) -> str:
    step = run.line.step.value(run.point(index))
    if step is None or run.num_points == 1:
        return f"In {example}: {hint}" if example else str(hint)
    unit = "iteration" if run.line.step.label == "iter" else "step"
    return f"At {unit} {format_value(step, 'integer')}{example and f' of {example}'}: {hint}"
