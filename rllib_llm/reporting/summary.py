"""The lines that open and close a run."""

import contextlib
import sys
from collections import Counter

from rich.text import Text

from rllib_llm.checkpoint.model_folder import MODEL_FOLDER, why_not_final
from rllib_llm.reporting.experiment import Experiment, TrialRecord
from rllib_llm.reporting.formats import counted, format_setting, format_value
from rllib_llm.reporting.text import plain
from rllib_llm.reporting.tune_internals import experiment_folder_of, folder_of

_BEFORE_TRAINING = {
    "evaluation/score/mean": "evaluation/initial_score/mean",
    "evaluation/loss": "evaluation/initial_loss",
}
_LABEL_WIDTH = 9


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
    records = list(experiment.records.values())
    if not experiment.is_sweep:
        return [_outcome(experiment, records[0]), *_scores_and_files(experiment, records[0])]
    statuses = Counter(record.status for record in records)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    lines = [Text(f"{counted(len(records), 'trial')}: {tally}", "bold")]
    best = experiment.best()
    if best is None:
        return [*lines, labelled("Results", str(experiment_folder_of(records[0].trial)))]
    settings = experiment.describe_settings(best)
    lines.append(labelled("Best", f"trial {best.number}" + (f": {settings}" if settings else "")))
    return [*lines, *_scores_and_files(experiment, best)]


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
        start = record.latest.get(_BEFORE_TRAINING.get(key, ""), earlier.get(key))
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
