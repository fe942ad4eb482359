"""One metric of several settings, as lines to draw."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rllib_llm.reporting.logs.held_out import BEFORE_TRAINING
from rllib_llm.reporting.logs.run import EVALUATED_AT, Run, Series
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.rows import Row
from rllib_llm.reporting.text import abridged

_LABEL_LENGTH = 80


def chart(rows: Sequence[Row], column: Column, max_points: int) -> dict[str, Any] | None:
    """None if no line has two points to join."""
    lines = [
        {"setting": position, **line}
        for position, row in enumerate(rows)
        for line in _lines(row, column, max_points)
    ]
    if all(len(line["x"]) < 2 for line in lines):
        return None
    key = next(filter(None, (column.key_in(run.latest) for row in rows for run in row.runs)))
    label, key = (abridged(text, _LABEL_LENGTH) for text in (column.label, key))
    return {"label": label, "key": key, "unit": column.unit, "lines": lines}


def varies(runs: Sequence[Run], column: Column) -> bool:
    """A constant is in the table of last values, and needs no chart."""
    curves = [curve for run in runs if (curve := run.curve(column)) is not None]
    return any(np.nanmin(curve) < np.nanmax(curve) for curve in curves)


def _lines(row: Row, column: Column, max_points: int) -> Iterator[dict[str, Any]]:
    """The mean ends with the first seed that ends, since that of the survivors would flatter."""
    curves = {run: _points(run, column) for run in row.runs}
    counted = row.counted_runs
    if len(curves) == 1:
        counted = row.runs
    steps = [curves[run][0] for run in counted]
    shared = functools.reduce(np.intersect1d, steps) if steps else np.empty(0)
    if len(shared):
        at_shared = {run: curves[run][1][np.isin(curves[run][0], shared)] for run in counted}
        seeds = row.seeds.values() or [counted]
        values = np.array([np.mean([at_shared[run] for run in runs], axis=0) for runs in seeds])
        yield _line(shared, values, max_points)
    for run, (x, y) in curves.items():
        is_continued = len(shared) > 0 and run in counted
        rest = x >= shared[-1] if is_continued else np.full(len(x), True)
        if rest.sum() > is_continued:
            yield _line(x[rest], y[None, rest], max_points) | {"is_alone": True}


def _line(x: Series, by_seed: Series, max_points: int) -> dict[str, Any]:
    """The band spans the seeds, and in a long run also the spikes that averaging would hide."""
    y, low, high = by_seed.mean(axis=0), by_seed.min(axis=0), by_seed.max(axis=0)
    if len(x) > max_points:
        starts = np.linspace(0, len(x), max_points, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(x))
        low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        x, y = x[starts + sizes - 1], np.add.reduceat(y, starts) / sizes
    line = {"x": _rounded(x, 12), "y": _rounded(y)}
    return line | {"low": _rounded(low), "high": _rounded(high)} if (low < high).any() else line


def _rounded(values: Series, digits: int = 5) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def _points(run: Run, column: Column) -> tuple[Series, Series]:
    """In order of their steps. Of a step that was repeated after a restart, the last counts."""
    x, y = run.steps, run.curve(column)
    if y is None:
        return np.empty(0), np.empty(0)
    key, taken_at = column.key_in(run.latest) or "", run.curve(EVALUATED_AT)
    if taken_at is not None and key.startswith("evaluation/"):
        x = taken_at  # Between evaluations a result only repeats the last one.
        if isinstance(first := run.latest.get(BEFORE_TRAINING.get(key, "")), float):
            x, y = np.append(0.0, x), np.append(first, y)
    drawable = (np.abs(x) < 1e300) & (np.abs(y) < 1e300)  # The sums of larger values overflow.
    steps, last = np.unique(x[drawable][::-1], return_index=True)
    return steps, y[drawable][::-1][last]
