"""Decides what is printed, and when, during one experiment."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group
from rich.text import Text

from rllib_llm.errors import did_you_mean
from rllib_llm.reporting import summary
from rllib_llm.reporting.curation import select_details
from rllib_llm.reporting.details import group_lines, sample_lines
from rllib_llm.reporting.experiment import Experiment, TrialRecord
from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.line_table import LineTable
from rllib_llm.reporting.live import status_line, sweep_table
from rllib_llm.reporting.logs.sweep import OUT_OF_TIME, meets
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.screen import Screen, paragraph
from rllib_llm.reporting.trial_errors import failures, lost_a_process, user_message
from rllib_llm.reporting.values import Values

_LINES_PER_ITERATION = 30
_MIN_DETAIL_LINES = 6
_SECONDS_BETWEEN_REDRAWS = 0.25
_RESULTS_BEFORE_A_KEY_IS_MISSED = 3  # Asynchronous algorithms report little at first.
_TRIAL = Column("trial", "progress/trial", "count")


class ExperimentConsole:
    """Prints an experiment's header, results, remarks, errors and summary at one verbosity."""

    def __init__(self, experiment: Experiment, level: int) -> None:
        self.experiment = experiment
        self._level = level
        self._screen = Screen()
        self._table: LineTable | None = None
        self._said: set[object] = set()
        self._last_result_at = time.monotonic()
        self._redrawn_at = 0.0

    def go_on_from(self, earlier: "ExperimentConsole") -> None:
        """Repeats no header, heading or remark that `earlier` has printed."""
        self._screen, self._table, self._said = earlier._screen, earlier._table, earlier._said

    def tick(self) -> None:
        """Redraws the live area. It is called several times a second."""
        experiment, screen, now = self.experiment, self._screen, time.monotonic()
        if experiment.records and self._is_new("record"):
            experiment.write_record()
        if self._level == 0 or not experiment.records:
            return
        if self._is_new("header"):
            screen.show(summary.header(experiment, screen.width))
        if all(record.trial.is_finished() for record in experiment.records.values()):
            screen.close_live()  # Other callbacks may print before `finish` is called.
            return
        if not screen.is_terminal or now - self._redrawn_at < _SECONDS_BETWEEN_REDRAWS:
            return
        self._redrawn_at = now
        if experiment.is_sweep:
            rows = max(3, screen.height - 4)
            lines = sweep_table(experiment, experiment.leader(), screen.full_width, rows)
        else:
            [record] = experiment.records.values()
            lines = [status_line(experiment, record, now - self._last_result_at, screen.width)]
            if self._table and self._level == 1 and len(record.rewards) > screen.height // 2:
                lines.insert(0, self._table.heading())  # The first heading is scrolling away.
        screen.set_live(Group(*lines))

    def trial_started(self, record: TrialRecord) -> None:
        record.unfinished = True
        self._last_result_at = time.monotonic()
        self.tick()
        has_table = self._screen.is_terminal
        if self._level > 0 and self.experiment.is_sweep and not has_table:
            settings = self.experiment.describe_settings(record)
            # PBT changes a trial's settings, which are then shown again.
            if settings and self._is_new(("settings", record.number, settings)):
                self._screen.show([summary.labelled(f"Trial {record.number}", settings)])

    def result(self, record: TrialRecord, result: Mapping[str, Any], is_stopped: bool) -> None:
        """`is_stopped` says that the scheduler has decided to end the trial here."""
        experiment = self.experiment
        values = experiment.add_result(record, result)
        is_overdue = record.trial.stopping_criterion == OUT_OF_TIME
        if is_stopped or (
            is_overdue and experiment.is_sweep and not meets(experiment.stop, values)
        ):
            experiment.end_early(record, is_stopped)
        self._last_result_at, self._redrawn_at = time.monotonic(), 0.0
        notes = [note for note in _notes(values) if self._is_new(("note", note))]
        errors = [note for note in notes if note.startswith("error:")]
        if self._level > 0:
            remarks = [
                line
                for tag, message in self._remarks(record, result, notes)
                for line in paragraph(tag, message, self._screen.width, "yellow")
            ]
            self._screen.show([*self._result_lines(record, len(remarks)), *remarks])
        if is_stopped:
            self._show_stop(record)
        for copy in experiment.new_copies():
            self._show_event(str(copy))
        for error in errors:
            self._screen.show_error(f"error: {self._about(record)}{error[len('error:') :].strip()}")

    def trial_completed(self, record: TrialRecord) -> None:
        record.unfinished = False
        # HyperBand also stops trials while they are paused, with no last result to mark.
        if self.experiment.scheduler and record.latest and not record.trial.last_result.get("done"):
            self.experiment.end_early(record, is_by_scheduler=True)
            self._show_stop(record)

    def trial_failed(self, record: TrialRecord, retry: str | None = None) -> None:
        """`retry` says how the trial goes on, if it does."""
        tracebacks = failures(record.trial)
        record.failures_shown = len(tracebacks)
        traceback = tracebacks[-1] if tracebacks else "Tune recorded no cause."
        message = user_message(record.trial, traceback)
        name = f"Trial {record.number}" if self.experiment.is_sweep else "The trial"
        failed = f"{name} failed{' and will be retried' if retry else ''}"
        if retry and lost_a_process(record.trial):
            self._screen.show_error(f"{self._about(record)}A process was lost. {retry}")
        elif message is None:
            self._screen.show_error(f"error: {failed}:\n{traceback}")
        elif self.experiment.is_sweep or retry:
            self._screen.show_error(f"error: {failed}: {message}")
        else:
            self._screen.show_error(f"error: {message}")

    def finish(self) -> None:
        experiment, screen = self.experiment, self._screen
        screen.close_live()
        if not experiment.records:
            return
        for record in experiment.records.values():
            # No callback hears of an error in a trial that was already stopping.
            if len(failures(record.trial)) > record.failures_shown:
                self.trial_failed(record)
        if experiment.is_sweep:
            screen.show(summary.closing_of_sweep(experiment, self._level, screen.full_width))
        else:
            screen.show([*([Text()] if self._level > 0 else []), *summary.closing(experiment)])

    def _show_stop(self, record: TrialRecord) -> None:
        iteration = record.latest.get("training_iteration", 0)
        self._show_event(f"{self._name(record)} was stopped at iteration {iteration}.")

    def _show_event(self, sentence: str) -> None:
        if self._level > 0:
            tag = f"{self.experiment.scheduler}:"
            self._screen.show(paragraph(tag, sentence, self._screen.width, "cyan"))

    def _result_lines(self, record: TrialRecord, lines_taken: int) -> list[Text]:
        experiment, width = self.experiment, self._screen.width
        lines = []
        setup = record.latest.get("setup")
        if isinstance(setup, str) and self._is_new("setup"):
            lines.append(summary.labelled("Setup", setup, width))
        if experiment.is_sweep and self._screen.is_terminal and self._level == 1:
            return lines  # The live table shows the rest.
        row = {**record.latest, **record.progress, _TRIAL.keys[0]: record.number}
        lead = [_TRIAL] if experiment.is_sweep else []
        line = experiment.line
        table = LineTable(line, {**experiment.seen, **row}, width, lead)
        if self._level == 2 or self._table is None or self._table.columns != table.columns:
            lines += [Text(), table.heading()]
        self._table = table
        lines.append(table.row(row))
        if self._level == 2:
            sample = sample_lines(record.latest, width)
            room = _LINES_PER_ITERATION - lines_taken - len(lines) - len(sample)
            groups = select_details(record.latest, experiment.profile, line)
            lines += group_lines(groups, record.latest, width, max(_MIN_DETAIL_LINES, room))
            lines += sample
        return lines

    def _remarks(
        self, record: TrialRecord, result: Mapping[str, Any], notes: list[str]
    ) -> Iterator[tuple[str, str]]:
        is_copy = any(copy.trial == record.number for copy in self.experiment.copies)
        for note in notes:
            # The line about a PBT copy has already named each change.
            is_repeat = is_copy and note.startswith("Changed since the checkpoint")
            if not note.startswith("error:") and not is_repeat:
                yield "note:", self._about(record) + note
        if result.get("training_iteration") == _RESULTS_BEFORE_A_KEY_IS_MISSED:
            keys = flatten(result)
            for key in self.experiment.stop:
                if key not in keys and self._is_new(("missing", key)):
                    nearest = did_you_mean(key, keys)
                    yield "hint:", f"No result has had {key!r}, so it cannot stop the run.{nearest}"
        for hint in record.hints.update(record.latest, record.reported_config):
            record.hints_given.append(hint)
            if self._is_new(("hint", hint.name)):
                about = f"{self._name(record)}: " if self.experiment.is_sweep else ""
                yield hint.tag, f"{about}{hint}"

    def _name(self, record: TrialRecord) -> str:
        settings = self.experiment.describe_settings(record)
        return f"Trial {record.number}" + (f" ({settings})" if settings else "")

    def _about(self, record: TrialRecord) -> str:
        return f"Trial {record.number}: " if self.experiment.is_sweep else ""

    def _is_new(self, topic: object) -> bool:
        """True only the first time that it is asked about a topic."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new


def _notes(values: Values) -> list[str]:
    try:
        notes = json.loads(values["notes"])
    except (KeyError, TypeError, ValueError):
        return []
    return [str(note) for note in notes] if isinstance(notes, list) else []
