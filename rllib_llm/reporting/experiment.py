"""What the reporter knows about the running experiment and its trials."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray.tune.experiment import Trial

from rllib_llm.reporting.curation import Line, select_line
from rllib_llm.reporting.formats import format_setting
from rllib_llm.reporting.hints import HintWatcher
from rllib_llm.reporting.profile import Profile
from rllib_llm.reporting.profiles import SUPERVISED, profile_for
from rllib_llm.reporting.stopping import progress_towards
from rllib_llm.reporting.text import plain
from rllib_llm.reporting.values import Values, is_number, values_of


@dataclass
class TrialRecord:
    """A Tune trial, with what the console remembers of its results."""

    trial: Trial
    number: int
    """It counts from 0, as in the name of the trial's folder."""
    first: Values = field(default_factory=dict)
    latest: Values = field(default_factory=dict)
    progress: dict[str, float] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    hints: HintWatcher = field(default_factory=HintWatcher)
    failures_shown: int = 0
    unfinished: bool = False
    """Tune marks an interrupted trial as terminated, just like one that met its criterion."""

    @property
    def status(self) -> str:
        if self.trial.status == Trial.TERMINATED:
            return "stopped" if self.unfinished else "finished"
        return {Trial.ERROR: "failed", Trial.PENDING: "waiting"}.get(
            self.trial.status, self.trial.status.lower()
        )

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
        for trial in trials:
            if trial.trial_id in self.records:
                self.records[trial.trial_id].trial = trial
                continue
            record = self.records[trial.trial_id] = TrialRecord(trial, len(self.records))
            if trial.has_reported_at_least_once:  # The experiment was resumed.
                self.add_result(record, trial.last_result)
                record.first = {}

    def add_result(self, record: TrialRecord, result: Mapping[str, Any]) -> Values:
        values = values_of(result, keep=self.always_shown)
        if values.get("training_iteration") == 1:
            record.first = values
        record.latest = values
        record.progress = progress_towards(self.stop, values)
        self.seen.update(values)
        metrics = self.line.metrics
        if metrics and is_number(reward := metrics[0].value(values)):
            record.rewards.append(reward)
        return values

    def varied_keys(self) -> list[str]:
        records = self.records.values()
        keys = dict.fromkeys(key for record in records for key in record.trial.evaluated_params)
        if len(records) == 1:  # A searcher has not suggested the next trial yet.
            return list(keys)
        return [key for key in keys if len({repr(r.setting(key)) for r in records}) > 1]

    def describe_settings(self, record: TrialRecord) -> str:
        keys = self.varied_keys()
        return ", ".join(f"{plain(key)}={format_setting(record.setting(key))}" for key in keys)

    def best(self) -> TrialRecord | None:
        """Ranks last results, as Tune does. The default is the held-out score, or else reward."""
        metric, mode = self.metric, self.mode
        if metric is None:
            scores = {c.label: c.key_in(self.seen) for c in self.line.metrics}
            metric, mode = scores.get("eval") or scores.get("reward"), mode or "max"
            if self.profile is SUPERVISED:
                metric, mode = scores.get("eval loss") or scores["loss"], self.mode or "min"
        if metric is None or mode is None:
            return None
        sound = (record for record in self.records.values() if record.status != "failed")
        ranked = [record for record in sound if is_number(record.latest.get(metric))]
        choose = max if mode == "max" else min
        return choose(ranked, key=lambda record: record.latest[metric], default=None)
