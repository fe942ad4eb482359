"""What the page shows above the rollouts: curves, the comparison and hints."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from rllib_llm.reporting.comparison import Comparison, HintGroup
from rllib_llm.reporting.formats import counted, format_value, listed
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.page.curves import chart, varies
from rllib_llm.reporting.page.embedding import size_of
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.rows import Row
from rllib_llm.reporting.text import abridged

_NAME_LENGTH = 60
_MAX_NAMES = 3


class _Detail(NamedTuple):
    points: int
    """Of each curve."""
    items: int
    """Of each list: settings, runs, metrics and events."""


# The first of these that fits is used.
_DETAILS = tuple(
    _Detail(*each) for each in ((400, 500), (120, 500), (40, 200), (20, 60), (20, 15), (20, 4))
)


def overview_data(comparisons: Sequence[Comparison], budget: int) -> dict[str, Any]:
    runs = [run for comparison in comparisons for run in comparison.runs]
    heading = {"title": _title(runs), "facts": _facts(comparisons, runs)}
    for detail in _DETAILS:
        shown = comparisons[: detail.items]
        data = heading | {
            "comparisons": [_Section(each, detail).data() for each in shown],
            "hints": [_hint(each, group, detail) for each in shown for group in each.hints],
            "omitted": _omitted(comparisons, detail),
        }
        if size_of(data) <= budget:
            break
    return data


def _title(runs: Sequence[Run]) -> str:
    return _few(run.sweep.name if run.sweep and run.trial else run.name for run in runs)


def _few(names: Iterable[str]) -> str:
    return listed([abridged(name, _NAME_LENGTH) for name in dict.fromkeys(names)], _MAX_NAMES)


def _facts(comparisons: Sequence[Comparison], runs: Sequence[Run]) -> list[str]:
    algorithms = [run.sweep.algorithm for run in runs if run.sweep and run.sweep.algorithm]
    subjects = [run.config.get("model_id") or run.config.get("env") for run in runs]
    paths = [PurePath(subject) for subject in subjects if isinstance(subject, str)]
    models = [path.name if path.is_absolute() else str(path) for path in paths]
    count = counted(len(runs), "run") if len(runs) > 1 else comparisons[0].statuses[0]
    return [*(_few(names) for names in (algorithms, models) if names), *filter(None, [count])]


def _omitted(comparisons: Sequence[Comparison], detail: _Detail) -> str | None:
    lengths = [len(comparisons)]
    for each in comparisons:
        lengths += [len(each.runs), len(each.events), sum(map(len, each.details.values()))]
    if max(lengths) <= detail.items:
        return None
    return (
        f"To keep this page small, its curves and lists stop after {detail.items} runs, metrics "
        "or events. The verdicts cover all runs."
    )


class _Section:
    """The curves and tables of one comparison."""

    def __init__(self, comparison: Comparison, detail: _Detail):
        self._comparison, self._detail = comparison, detail
        self._rows = comparison.rows[: detail.items]
        if comparison.best and comparison.best not in self._rows:
            self._rows[-1] = comparison.best

    def data(self) -> dict[str, Any]:
        comparison = self._comparison
        charts = self._charts(comparison.metrics)
        data = {
            "title": _title(comparison.runs),
            "step": comparison.unit,
            "settings": list(map(_legend_entry, self._rows)),
            "charts": charts,
            "chart_groups": self._chart_groups(),
            "caption": self._caption(charts),
            "last_values": self._last_values(),
            "events": comparison.events[: self._detail.items],
        }
        if len(comparison.runs) == 1 and not comparison.headline:
            return data | {"tiles": comparison.summary()}
        return (
            data
            | self._tables()
            | {"headline": comparison.headline, "verdicts": comparison.verdicts}
        )

    def _charts(self, columns: Sequence[Column]) -> list[dict[str, Any]]:
        charts = (chart(self._rows, column, self._detail.points) for column in columns)
        return list(filter(None, charts))

    def _chart_groups(self) -> list[dict[str, Any]]:
        groups, room = [], self._detail.items
        for title, columns in self._comparison.details.items():
            varied = [column for column in columns if varies(self._comparison.runs, column)]
            if charts := self._charts(varied[:room]):
                groups.append({"title": title.capitalize(), "charts": charts})
                room -= len(charts)
        return groups

    def _caption(self, charts: Sequence[dict[str, Any]]) -> str | None:
        unit, sentences = self._comparison.unit, []
        if any(row.num_seeds > 1 for row in self._rows):
            sentences.append("A line is the mean of a setting's seeds, and its band their range.")
        if any(line.get("is_alone") for each in charts for line in each["lines"]):
            sentences.append("A thin line is one run, where it is not part of a mean.")
        if any(run.num_points > self._detail.points for run in self._comparison.runs):
            sentences.append(f"Nearby {unit}s are averaged, and the band keeps their extremes.")
        return " ".join([f"The horizontal axis counts {unit}s.", *sentences]) if charts else None

    def _tables(self) -> dict[str, Any]:
        comparison = self._comparison
        statuses = [["status", *comparison.statuses]] if any(comparison.statuses) else []
        columns = [["run", *comparison.ids], *comparison.varied_settings()[: self._detail.items]]
        columns += [*comparison.summary(), *statuses]
        colours = {run: place for place, row in enumerate(self._rows) for run in row.runs}
        trials = {
            "cells": list(zip(*columns, strict=True))[: self._detail.items + 1],
            "colours": [colours.get(run) for run in comparison.runs[: self._detail.items]],
        }
        if not comparison.has_seeds:
            return {"table": trials}
        heading, *cells = zip(*comparison.row_table(), strict=True)
        by_row = dict(zip(comparison.rows, cells, strict=True))
        settings = [heading, *(by_row[row] for row in self._rows)]
        return {
            "table": {"cells": settings, "colours": list(range(len(self._rows)))},
            "trials": trials,
        }

    def _last_values(self) -> dict[str, Any] | None:
        rows, end = self._comparison.detail_rows(), self._detail.items + 1
        cells = [row[:end] for row in [["metric", *self._comparison.ids], *rows][:end]]
        return {"cells": cells, "colours": []} if rows else None


def _legend_entry(row: Row) -> dict[str, Any]:
    seeds = counted(row.num_seeds, "seed") if row.num_seeds > 1 else ""
    return {"name": row.label, "note": ", ".join(filter(None, (seeds, row.remark)))}


def _hint(comparison: Comparison, group: HintGroup, detail: _Detail) -> dict[str, Any]:
    names, hint = dict(zip(comparison.runs, comparison.names, strict=True)), group.hint
    places = [
        f"{names[run]}, {comparison.unit} {format_value(float(run.steps[index]), 'integer')}"
        for run in group.runs[: detail.items]
        for index, own in run.hints
        if own.name == hint.name
    ]
    example = f"In {names[group.runs[0]]}: " if len(group.runs) > 1 else ""
    return {
        "title": hint.name.replace("_", " ").capitalize(),
        "is_warning": hint.is_warning,
        "who": group.who if len(group.runs) > 1 else None,
        "evidence": example + hint.evidence,
        "advice": hint.advice,
        "places": places,
    }
