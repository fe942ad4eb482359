"""What the reporter knows about the running experiment and its trials."""

import contextlib
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial

from rllib_llm.reporting.comparison import ranking_of
from rllib_llm.reporting.curation import Line, select_line
from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.hints import Hint, HintWatcher
from rllib_llm.reporting.logs.run import EVALUATED_AT, Run
from rllib_llm.reporting.logs.sweep import (
    RECORD,
    Copy,
    Status,
    Sweep,
    TrialFacts,
    number_in,
    read_sweep,
    settle,
)
from rllib_llm.reporting.naming import SEED, short_key
from rllib_llm.reporting.profile import Profile
from rllib_llm.reporting.profiles import profile_for
from rllib_llm.reporting.result_lines import read_results
from rllib_llm.reporting.settings import changed_settings, identity, is_placeholder, short_texts
from rllib_llm.reporting.stopping import progress_towards
from rllib_llm.reporting.tune_internals import experiment_folder_of, folder_of, source_of_weights
from rllib_llm.reporting.values import Values, is_number, values_of
from rllib_llm.storage import Folder


@dataclass(eq=False)
class TrialRecord:
    """A Tune trial, with what the console remembers of its results."""

    trial: Trial
    number: int
    """As in the name of the trial's folder."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Tune's own object, which PBT replaces."""
    reported_config: Mapping[str, Any] = field(default_factory=dict)
    """That of the last result. It has the defaults too, such as the seed."""
    points: list[Values] = field(default_factory=list)
    """In a sweep, the main metrics of every result."""
    first: Values = field(default_factory=dict)
    latest: Values = field(default_factory=dict)
    progress: dict[str, float] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    hints: HintWatcher = field(default_factory=HintWatcher)
    hints_given: list[Hint] = field(default_factory=list)
    failures_shown: int = 0
    stopped_by: str | None = None
    is_out_of_time: bool = False
    unfinished: bool = False
    """Tune marks an interrupted trial as terminated, just like one that met its criterion."""

    @property
    def status(self) -> str:
        if self.trial.status == Trial.TERMINATED:
            if self.stopped_by:
                return f"stopped by {self.stopped_by}"
            return "stopped" if self.unfinished or self.is_out_of_time else "finished"
        return {Trial.ERROR: "failed", Trial.PENDING: "waiting"}.get(
            self.trial.status, self.trial.status.lower()
        )

    @property
    def folder_name(self) -> str:
        return str(self.trial.storage.trial_dir_name or self.trial.trial_id)

    @property
    def facts(self) -> TrialFacts:
        known: dict[str, Status] = {"finished": "finished", "failed": "failed"}
        status = known.get(self.status, "stopped" if self.stopped_by else "unfinished")
        return TrialFacts(self.number, status, self.trial.evaluated_params)

    def end_early(self, scheduler: str | None) -> None:
        """Without a scheduler, it was the experiment's time budget that ended it."""
        self.stopped_by, self.is_out_of_time = scheduler, scheduler is None
        self.progress = dict.fromkeys(self.progress, math.nan)

    def identity(self, key: str) -> Hashable:
        chosen = self.trial.evaluated_params.get(key)
        return identity(chosen if is_placeholder(chosen) else self.setting(key))

    def setting(self, key: str) -> Any:
        """Reads the config, which has what PBT changed, and objects instead of placeholders."""
        try:
            return functools.reduce(operator.getitem, key.split("/"), self.trial.config)
        except (KeyError, TypeError):
            return self.trial.evaluated_params.get(key)


@dataclass
class Experiment:
    """The trials of one Tune run, with its stop criteria and what ranks them."""

    stop: Mapping[str, Any]
    metric: str | None
    mode: str | None
    planned_trials: int
    chosen_profile: Profile | None
    scheduler: str | None = None
    shares_weights: bool = False
    copies: list[Copy] = field(default_factory=list)
    records: dict[str, TrialRecord] = field(default_factory=dict)
    seen: Values = field(default_factory=dict)
    """The latest value of every metric that any trial has reported."""

    @property
    def is_sweep(self) -> bool:
        return max(self.planned_trials, len(self.records)) > 1

    @property
    def always_shown(self) -> list[str]:
        return list(dict.fromkeys([*([self.metric] if self.metric else []), *self.stop]))

    @property
    def profile(self) -> Profile:
        return self.chosen_profile or profile_for(self.seen)

    @property
    def line(self) -> Line:
        return select_line(self.seen, self.profile, self.always_shown)

    def track(self, trials: Sequence[Trial]) -> None:
        resumed = []
        for trial in trials:
            if trial.trial_id in self.records:
                self.records[trial.trial_id].trial = trial
                continue
            # A restore hands the trials over in another order than they were made in.
            number = number_in(trial.experiment_tag)
            record = TrialRecord(trial, len(self.records) if number is None else number)
            record.config = trial.config
            self.records[trial.trial_id] = record
            if trial.has_reported_at_least_once:
                resumed.append(record)
        if resumed:
            self._recall(resumed)

    def add_result(self, record: TrialRecord, result: Mapping[str, Any]) -> Values:
        values = values_of(result, keep=self.always_shown)
        if values.get("training_iteration") == 1:
            record.first = values
        record.latest = values
        record.progress = progress_towards(self.stop, values)
        record.reported_config = result.get("config") or record.trial.config
        self.seen.update(values)
        line = self.line
        if line.metrics and is_number(reward := line.metrics[0].value(values)):
            record.rewards.append(reward)
        if self.is_sweep:
            keys = (
                c.key_in(values) for c in (line.step, EVALUATED_AT, *line.metrics, *line.pinned)
            )
            record.points.append({key: values[key] for key in keys if key})
        return values

    def end_early(self, record: TrialRecord, is_by_scheduler: bool) -> None:
        record.end_early(self.scheduler if is_by_scheduler else None)
        self.write_record()

    def new_copies(self) -> list[Copy]:
        """PBT gives a trial a new config and another trial's checkpoint, and tells no callback."""
        copies = []
        for record in self.records.values() if self.shares_weights else ():
            if record.trial.config is record.config:
                continue
            record.config = record.trial.config
            folder, age = source_of_weights(record.trial) or ("", 0)
            donor = next((r for r in self.records.values() if r.folder_name == folder), record)
            if donor is not record:
                changes = changed_settings(donor.trial.config, record.config)
                iteration = record.latest.get("training_iteration", 0)
                copies.append(Copy(record.number, iteration, donor.number, age, changes))
        if copies:
            self.copies += copies
            self.write_record()
        return copies

    def varied_keys(self) -> list[str]:
        records = self.records.values()
        keys = dict.fromkeys(key for record in records for key in record.trial.evaluated_params)
        is_open = len(records) < self.planned_trials  # Tune makes some trials only when needed.
        varied = [key for key in keys if is_open or len({r.identity(key) for r in records}) > 1]
        mutated = (key for copy in self.copies for key in copy.changes)
        return sorted(dict.fromkeys([*varied, *mutated]), key=lambda key: key == SEED)

    def setting_texts(self, key: str) -> dict[TrialRecord, str]:
        records = list(self.records.values())
        texts = short_texts([r.setting(key) for r in records], [r.identity(key) for r in records])
        return dict(zip(records, texts, strict=True))

    def describe_settings(self, record: TrialRecord) -> str:
        keys = self.varied_keys()
        return ", ".join(f"{short_key(key)}={self.setting_texts(key)[record]}" for key in keys)

    def leader(self) -> TrialRecord | None:
        """The trial with the best last result. Among seeds that would only be the luckiest."""
        column, mode = ranking_of(self._ranking_line, self.seen, self.mode)
        if column is None or mode is None or SEED in self.varied_keys():
            return None
        sound = (r for r in self.records.values() if r.status != "failed" and not r.stopped_by)
        ranked = [record for record in sound if is_number(column.value(record.latest))]
        choose = max if mode == "max" else min
        return choose(ranked, key=lambda record: column.value(record.latest), default=None)

    def runs(self) -> dict[Run, TrialRecord]:
        """The trials that have results, as `rllib-llm report` would read them."""
        sweep, runs = self._sweep(), {}
        for record in self.records.values():
            if record.points:
                run = Run.from_points(record.folder_name, [*record.points[:-1], record.latest])
                run.config, run.objective = dict(record.reported_config), (self.metric, self.mode)
                run.sweep, run.trial = sweep, sweep.trials[record.folder_name]
                folder = folder_of(record.trial)
                run.folder = Path(folder.path) if folder.is_local else None
                runs[run] = record
        return runs

    def write_record(self) -> None:
        if self.is_sweep and self.records:
            with contextlib.suppress(OSError):  # The record is not worth a run.
                self._folder.write(RECORD, self._sweep().record())

    @property
    def _ranking_line(self) -> Line:
        return select_line(self.seen, self.profile, [self.metric] if self.metric else [])

    @property
    def _folder(self) -> Folder:
        return experiment_folder_of(next(iter(self.records.values())).trial)

    def _sweep(self) -> Sweep:
        trials = {record.folder_name: record.facts for record in self.records.values()}
        early = [r.folder_name for r in self.records.values() if r.stopped_by or r.is_out_of_time]
        return Sweep(
            algorithm=str(next(iter(self.records.values())).trial.trainable_name),
            stop=self.stop,
            metric=self.metric,
            mode=self.mode,
            scheduler=self.scheduler,
            shares_weights=self.shares_weights,
            trials=trials,
            early_ends={name: trials[name].status for name in early},
            copies=self.copies,
        )

    def _recall(self, resumed: Sequence[TrialRecord]) -> None:
        """Takes up what the files say of the time before a resume."""
        self.records = dict(sorted(self.records.items(), key=lambda item: item[1].number))
        folder = self._folder
        earlier = read_sweep(Path(folder.path)) if folder.is_local else Sweep()
        with contextlib.suppress(OSError):
            earlier.read_record(folder.read(RECORD))
        self.copies = earlier.copies
        for record in resumed:
            last = record.trial.last_result
            for result in [*(_results_before(record.trial) if self.is_sweep else ()), last]:
                self.add_result(record, result)
            if len(record.points) <= 1:
                record.first = {}
            if self.is_sweep and record.trial.is_finished():
                facts = settle(earlier, Path(folder_of(record.trial).path), flatten(last))
                if facts and facts.status == "stopped":
                    record.end_early(earlier.scheduler)
                elif record.folder_name in (earlier.early_ends or ()):
                    record.end_early(None)


def _results_before(trial: Trial) -> list[dict[str, Any]]:
    try:
        results, last = read_results(folder_of(trial)), trial.last_result["training_iteration"]
        return [result for result in results if result["training_iteration"] < last]
    except (OSError, ValueError, KeyError):
        return []
