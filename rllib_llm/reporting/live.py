"""The part of a terminal that is redrawn: a status line for one trial, a table for a sweep."""

from rich.text import Text

from rllib_llm.reporting.curation import short_label
from rllib_llm.reporting.experiment import Experiment, TrialRecord
from rllib_llm.reporting.formats import format_value, sparkline
from rllib_llm.reporting.grid import grid
from rllib_llm.reporting.naming import short_key
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.progress import read_progress
from rllib_llm.reporting.stopping import PROGRESS_COLUMNS
from rllib_llm.reporting.text import plain

_BAR_WIDTH = 16
_STATUS_STYLES = {"failed": "red", "waiting": "dim", "paused": "dim"}


def status_line(experiment: Experiment, record: TrialRecord, seconds: float, width: int) -> Text:
    """`seconds` have passed since the last result."""
    line = Text(no_wrap=True, overflow="ellipsis")
    if record.status == "running":
        line.append(f"iteration {record.latest.get('training_iteration', 0) + 1}", "cyan")
    else:
        line.append("starting" if record.status == "waiting" else record.status, "cyan")
    line.append(f"  {format_value(max(1.0, seconds), 'seconds'):>4}", "dim")
    if record.status == "running" and (progress := read_progress(record.trial.path)):
        line.append(f"  {plain(progress.phase, 20)}")
        if progress.total > 0:
            filled = _BAR_WIDTH * max(0, min(progress.done, progress.total)) // progress.total
            line.append(" " + "━" * filled, "cyan").append("─" * (_BAR_WIDTH - filled), "dim")
            line.append(f" {progress.done}/{progress.total}")
    if len(record.rewards) > 1:
        label = f"  {plain(short_label(experiment.line.metrics[0]).label)} "
        if trend := sparkline(record.rewards, min(30, width - line.cell_len - len(label))):
            line.append(label, "dim").append(trend, "green")
    return line


def sweep_table(
    experiment: Experiment, best: TrialRecord | None, width: int, max_rows: int | None = None
) -> list[Text]:
    """A live table has `max_rows`, and prefers the best and the running trials."""
    everyone, is_live = list(experiment.records.values()), max_rows is not None
    by_interest = sorted(everyone, key=lambda r: (r is not best, r.status != "running"))
    records = sorted(by_interest[:max_rows], key=lambda record: record.number)
    line = experiment.line

    def metric(column: Column) -> list[str]:
        cells = (column.text({**record.latest, **record.progress}) for record in records)
        return [plain(short_label(column).label), *cells]

    texts = {key: experiment.setting_texts(key) for key in experiment.varied_keys()}
    settings = [[short_key(key), *(texts[key][record] for record in records)] for key in texts]
    essential = [line.step, *line.headlines, *(c for c in line.totals if c in line.pinned)]
    extras = [c for c in (*line.metrics, *line.totals) if c not in essential]
    progress = PROGRESS_COLUMNS if is_live and any(r.progress for r in records) else ()
    columns = [
        ["trial", *(f"{r.number}{'*' if r is best else ''}" for r in records)],
        ["status", *map(_activity, records)],
        *settings,
        *map(metric, [*essential, *extras, *progress]),
        ["trend", *(sparkline(record.rewards, 12) for record in records)],
    ]
    first_extra, trend = 2 + len(settings) + len(essential), len(columns) - 1
    first_progress = first_extra + len(extras)
    lines = grid(
        columns,
        width,
        left_aligned=(0, 1, trend),
        expendable=[
            *reversed(range(first_extra, first_progress)),
            *range(first_progress, trend + 1),
            *reversed(range(3, 2 + len(settings)) if is_live else ()),
        ],
        row_styles={
            row: "bold" if record is best else _STATUS_STYLES.get(record.status, "")
            for row, record in enumerate(records)
        },
    )
    if len(records) < len(everyone):
        lines.append(Text(f"… and {len(everyone) - len(records)} more", "dim"))
    return lines


def _activity(record: TrialRecord) -> str:
    progress = read_progress(record.trial.path) if record.status == "running" else None
    if progress is None or progress.total <= 0:
        return plain(record.status)
    return f"{plain(progress.phase, 10)} {progress.done / progress.total:4.0%}"
