"""What `rllib-llm report` prints."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from rllib_llm.reporting.comparison import Comparison, compare
from rllib_llm.reporting.curation import short_label
from rllib_llm.reporting.details import group_lines, sample_lines
from rllib_llm.reporting.formats import MISSING, counted, sparkline
from rllib_llm.reporting.grid import grid
from rllib_llm.reporting.line_table import LineTable
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.screen import MAX_WIDTH, paragraph
from rllib_llm.reporting.text import plain

_ROWS_OF_HISTORY = 12
_DETAIL_LINES = 24


def report_lines(runs: Sequence[Run], level: int, width: int) -> list[Text]:
    lines: list[Text] = []
    for comparison in compare(runs):
        if lines:
            lines.append(Text())
        if len(comparison.runs) == 1:
            lines += _one_run(comparison, level, width)
        else:
            lines += _side_by_side(comparison, level, width)
        if comparison.has_seeds:
            lines += [Text(), *seeds_table(comparison, width)]
        events = comparison.events if level > 0 else []
        sentences = [*events, *filter(None, [comparison.headline]), *comparison.verdicts]
        lines += [Text()] if sentences else []
        for sentence in sentences:
            lines += wrapped(sentence, width, "bold" if sentence == comparison.headline else "")
        for group in comparison.hints if level > 0 else ():
            style = "yellow" if group.hint.is_warning else "dim"
            lines += paragraph(group.hint.tag, plain(str(group)), width, style)
    return lines


def seeds_table(comparison: Comparison, width: int) -> list[Text]:
    columns = comparison.row_table()
    remarks = [n for n, column in enumerate(columns) if n > 3 and column[0] == "remark"]
    table = grid(
        columns,
        width,
        left_aligned=(0, *remarks),
        expendable=[n for n in reversed(range(4, len(columns))) if n not in remarks],
        row_styles={n: "bold" for n, row in enumerate(comparison.rows) if row is comparison.best},
    )
    return [Text("Means over seeds, with 95% intervals", "bold"), *table]


def wrapped(sentence: str, width: int, style: str = "") -> list[Text]:
    lines = textwrap.wrap(
        plain(sentence),
        min(width, MAX_WIDTH),
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Text(line, style) for line in lines]


def _one_run(comparison: Comparison, level: int, width: int) -> Iterator[Text]:
    [run] = comparison.runs
    indices = _evenly_spaced(run) if level > 0 else [run.num_points - 1]
    name = comparison.ids[0] if run.trial else plain(run.name)
    title = Text.assemble((name, "bold"), f": {counted(run.num_points, 'point')}")
    yield title.append(f", {len(indices)} shown" if 1 < len(indices) < run.num_points else "")
    table = LineTable(run.line, run.latest, width)
    yield table.heading()
    yield from (table.row(run.point(index) if level else run.latest) for index in indices)
    if level > 0 and comparison.metrics:
        label = plain(short_label(comparison.metrics[0]).label)
        if trend := _trend(run, comparison, min(60, width - cell_len(label) - 1)):
            yield Text.assemble((label, "dim"), " ", (trend, "green"))
    if level == 2:
        yield from group_lines(comparison.details, run.latest, width, _DETAIL_LINES)
        yield from sample_lines(run.latest, width)


def _evenly_spaced(run: Run) -> list[int]:
    """The points to show. If not all fit, they are chosen among those with the leading metric."""
    candidates = np.arange(run.num_points)
    curve = run.curve(run.line.metrics[0]) if run.line.metrics else None
    if curve is not None and run.num_points > _ROWS_OF_HISTORY:
        candidates = np.flatnonzero(~np.isnan(curve))
    positions = np.linspace(0, len(candidates) - 1, _ROWS_OF_HISTORY).round().astype(int)
    return [int(index) for index in np.unique(candidates[positions])]


def _side_by_side(comparison: Comparison, level: int, width: int) -> Iterator[Text]:
    runs = comparison.runs
    names = comparison.ids
    settings, summary = comparison.varied_settings(), comparison.summary()
    trends = [_trend(run, comparison, 12) for run in runs]
    lead = [["run", *names]]
    if any(run.status not in (None, "finished") for run in runs):
        # The step is in a column of its own.
        lead.append(["status", *(s.partition(" at ")[0] or MISSING for s in comparison.statuses)])
    columns = [*lead, *settings, *summary, *([["trend", *trends]] if any(trends) else [])]
    first_metric = len(lead) + len(settings)
    after_metrics = first_metric + len(summary)
    spare_settings = () if comparison.shares_weights else range(len(lead) + 2, first_metric)
    yield Text(f"{counted(len(runs), 'run')}, last values", "bold")
    yield from grid(
        columns,
        width,
        left_aligned=(*range(len(lead)), after_metrics),
        expendable=[
            *reversed(range(first_metric + 3, after_metrics)),
            *reversed(spare_settings),
            *range(after_metrics, len(columns)),
        ],
    )
    if level == 2 and (rows := comparison.detail_rows()):
        yield from _runs_as_columns([["", *names], *rows], width)


def _runs_as_columns(rows: list[list[str]], width: int) -> Iterator[Text]:
    labels, *columns = zip(*rows, strict=True)
    widest = max(cell_len(cell) for column in columns for cell in column)
    per_table = max(1, (width - max(map(cell_len, labels))) // (widest + 2))
    for start in range(0, len(columns), per_table):
        yield Text()
        yield from grid([labels, *columns[start : start + per_table]], width)


def _trend(run: Run, comparison: Comparison, width: int) -> str:
    curve = run.curve(comparison.metrics[0]) if comparison.metrics else None
    return "" if curve is None else sparkline(curve.tolist(), width)
