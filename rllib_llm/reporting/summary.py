"""The lines that open and close a run."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from rllib_llm.checkpoint.model_folder import MODEL_FOLDER, why_not_final
from rllib_llm.reporting.comparison import Comparison
from rllib_llm.reporting.experiment import Experiment, TrialRecord
from rllib_llm.reporting.formats import counted, format_setting, format_value, listed
from rllib_llm.reporting.live import sweep_table
from rllib_llm.reporting.logs.held_out import BEFORE_TRAINING
from rllib_llm.reporting.report import seeds_table, wrapped
from rllib_llm.reporting.screen import MAX_WIDTH
from rllib_llm.reporting.text import plain
from rllib_llm.reporting.tune_internals import experiment_folder_of, folder_of

_LABEL_WIDTH = 9
_MAX_LISTED = 12


def header(experiment: Experiment, width: int) -> list[Text]:
    trial = next(iter(experiment.records.values())).trial
    title = str(trial.trainable_name)
    for key in ("model_id", "env"):
        subject = trial.config.get(key)
        if isinstance(subject, str) and key not in trial.evaluated_params:
            title += f" on {subject}"
            break
    if experiment.is_sweep and experiment.planned_trials < sys.maxsize:
        title += f", {counted(max(experiment.planned_trials, len(experiment.records)), 'trial')}"
    lines = [Text(plain(title, width), "bold")]
    if experiment.metric:
        goal = {"max": "Maximise", "min": "Minimise"}.get(experiment.mode or "", "Metric")
        lines.append(labelled(goal, experiment.metric, width))
    if experiment.stop:
        criteria = (f"{key} {_limit(limit)}" for key, limit in experiment.stop.items())
        lines.append(labelled("Stop at", " or ".join(criteria), width))
    return [*lines, labelled("Folder", str(experiment_folder_of(trial)))]


def closing(experiment: Experiment) -> list[Text]:
    [record] = experiment.records.values()
    return [_outcome(experiment, record), *_scores_and_files(experiment, record)]


def closing_of_sweep(experiment: Experiment, level: int, width: int) -> list[Text]:
    records = list(experiment.records.values())
    runs = experiment.runs()
    comparison = Comparison(list(runs), experiment.profile) if runs else None
    top = runs[comparison.top_run] if comparison and comparison.top_run else None
    lines = []
    if level > 0:
        lines += [Text(), *sweep_table(experiment, top, width), Text()]
        if comparison and comparison.has_seeds:
            lines += [*seeds_table(comparison, width), Text()]
    statuses = Counter(record.status for record in records)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    lines.append(Text(plain(f"{counted(len(records), 'trial')}: {tally}"), "bold"))
    lines += _shared_hints(records, width)
    if len(runs) == 1 and top is None and (only := next(iter(runs.values()))).status != "failed":
        return [*lines, *_scores_and_files(experiment, only)]
    if not (comparison and comparison.best and top):
        return [*lines, labelled("Results", str(experiment_folder_of(records[0].trial)))]
    settings = experiment.describe_settings(top)
    trial = f"trial {top.number}" + (f": {settings}" if settings else "")
    findings = [line for text in comparison.verdicts for line in _paragraph("", text, width)]
    if len(comparison.best.counted_runs) == 1:
        lines += [labelled("Best", trial), *findings]
    else:
        best = f"{comparison.best.label}: " if len(comparison.rows) > 1 else ""
        lines += [labelled("Best" if best else "Mean", best + comparison.best_score), *findings]
        lines.append(labelled("Top seed", trial))
    return [*lines, *_scores_and_files(experiment, top)]


def _shared_hints(records: list[TrialRecord], width: int) -> Iterator[Text]:
    """A hint was printed for the first trial that got it. This names all of them."""
    trials: dict[str, list[str]] = {}
    for record in records:
        for hint in filter(lambda hint: hint.is_warning, record.hints_given):
            trials.setdefault(hint.name.replace("_", " "), []).append(str(record.number))
    for position, (name, numbers) in enumerate(trials.items()):
        which = f"trial{'s' * (len(numbers) > 1)} {listed(numbers, _MAX_LISTED)}"
        yield from _paragraph("" if position else "Hints", f"{name}: {which}", width)


def _paragraph(label: str, text: str, width: int) -> list[Text]:
    first, *rest = wrapped(text, min(width, MAX_WIDTH) - _LABEL_WIDTH)
    return [labelled(label, first.plain), *(labelled("", line.plain) for line in rest)]


def labelled(label: str, content: str, width: int | None = None) -> Text:
    """Without a width nothing is cut, so that a path can be copied."""
    room = None if width is None else width - _LABEL_WIDTH
    return Text.assemble((f"{label} ".ljust(_LABEL_WIDTH), "dim"), plain(content, room))


def _limit(limit: object) -> str:
    return f"{limit:,.10g}" if isinstance(limit, int | float) else format_setting(limit)


def _outcome(experiment: Experiment, record: TrialRecord) -> Text:
    values = record.latest
    word = record.status.capitalize() if record.status in ("finished", "failed") else "Stopped"
    if "training_iteration" not in values:
        return Text(f"{word} before the first result", "bold")
    text = f"{word} after {counted(values['training_iteration'], 'iteration')}"
    text += f" in {format_value(values.get('time_total_s'), 'seconds')}"
    totals = [f"{c.text(values)} {c.label}" for c in experiment.line.totals if c.key_in(values)]
    return Text(plain(f"{text}: {', '.join(totals)}" if totals else text), "bold")


def _scores_and_files(experiment: Experiment, record: TrialRecord) -> list[Text]:
    scores = []
    for column in experiment.line.headlines:
        key = column.key_in(record.latest)
        if key is None:
            continue
        score = f"{column.label} {column.text(record.latest)}"
        earlier = record.first if record.first is not record.latest else {}
        start = record.latest.get(BEFORE_TRAINING.get(key, ""), earlier.get(key))
        scores.append(
            score + ("" if start is None else f" (from {format_value(start, column.unit)})")
        )
    lines = [labelled("Last", ", ".join(scores))] if scores else []
    folder = folder_of(record.trial)
    lines.append(labelled("Results", str(folder)))
    with contextlib.suppress(OSError):  # A store that has gone away must not cost the summary.
        if (model := folder / MODEL_FOLDER).is_folder:
            doubt = why_not_final(model, record.latest.get("training_iteration"))
            lines.append(
                labelled("Stale", f"{model} {doubt}") if doubt else labelled("Model", str(model))
            )
    return lines
