"""What the console and the launcher need of Tune's private interfaces."""

import contextlib
import gc
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.experimental.output import ProgressReporter
from ray.tune.logger import CSVLoggerCallback
from ray.tune.progress_reporter import TuneReporterBase
from ray.tune.registry import TRAINABLE_CLASS, _global_registry
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    PopulationBasedTraining,
    TrialScheduler,
)
from ray.tune.utils import flatten_dict
from ray.tune.utils.log import set_verbosity

from rllib_llm.reporting.progress_table import parse, widened
from rllib_llm.storage import Folder

_PRINTING_METHODS = (
    *("experiment_started", "print_heartbeat", "on_checkpoint", "on_trial_start"),
    *("on_trial_result", "on_trial_complete", "on_trial_error", "on_trial_recover"),
    "on_experiment_end",
)


class TuneRun:
    """The `tune.run` or `Tuner.fit` that is calling a callback's `setup`.

    Tune gives a callback no reference to its run, so this looks among the live objects.
    """

    def __init__(self, callback: tune.Callback):
        kinds = (TuneController, TuneReporterBase)
        found: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        runs = [each for each in found if hasattr(each, "_resumed")]  # These were built in full.
        # A callback that a user's own wraps is in no controller's list, and gets the newest run.
        self._controller: Any = max(
            runs,
            key=lambda each: (callback in each._callbacks._callbacks, each._start_time),
            default=None,
        )
        callbacks = self._controller._callbacks._callbacks if self._controller else []
        self._reporters = [each for each in callbacks if isinstance(each, ProgressReporter)]
        self._tables = [each for each in callbacks if isinstance(each, CSVLoggerCallback)]
        self._scheduler: Any = self._controller and self._controller.scheduler_alg
        self._num_stopped = self._count_stopped()
        self._older_reporters = [each for each in found if isinstance(each, TuneReporterBase)]

    def silence(self) -> None:
        """Stops Tune's own output. Later runs are not affected."""
        set_verbosity(0)  # This is for the older output, which notebooks use.
        if self._controller:
            self._controller._print_trial_errors = False
        for reporter in self._reporters:
            for name in _PRINTING_METHODS:
                setattr(reporter, name, lambda *args, **kwargs: None)

    def objective(self) -> tuple[str | None, str | None]:
        """The metric and the mode that were given to Tune or to its scheduler.

        Only Tune's reporters keep the mode, and the older ones learn it after our `setup`.
        """
        if not (run := self._controller):
            return None, None
        older = [each for each in self._older_reporters if each._start_time >= run._start_time]
        knowers = (*(self._reporters or older), run.scheduler_alg)
        mode = next(filter(None, (getattr(each, "_mode", None) for each in knowers)), None)
        metric = run._metric or run.scheduler_alg.metric
        # A scheduler without a metric fills in Tune's placeholder.
        return metric if isinstance(metric, str) and metric != DEFAULT_METRIC else None, mode

    def scheduler_name(self) -> str | None:
        names = {ASHAScheduler: "ASHA", PopulationBasedTraining: "PBT", FIFOScheduler: None}
        kind = type(self._scheduler or FIFOScheduler())
        return names.get(kind, kind.__name__.removesuffix("Scheduler"))

    def shares_weights(self) -> bool:
        return isinstance(self._scheduler, PopulationBasedTraining)

    def is_stopped_by_scheduler(self, result: Mapping[str, Any]) -> bool:
        """It must be asked about every result. Reaching the scheduler's `max_t` is a normal end."""
        before, self._num_stopped = self._num_stopped, self._count_stopped()
        if not result.get("done") or self._num_stopped == before:
            return False
        state = vars(self._scheduler)
        limit = state.get("_max_t", state.get("_max_t_attr"))
        return limit is None or flatten_dict(result).get(state.get("_time_attr"), 0) < limit

    def _count_stopped(self) -> int:
        median_rule = getattr(self._scheduler, "_stopped_trials", ())
        return int(getattr(self._scheduler, "_num_stopped", len(median_rule)))

    def add_columns(self, trial: Trial, result: Mapping[str, Any]) -> None:
        """Tune's progress.csv would keep the columns of the first result, and drop later ones."""
        for writer in filter(None, (table._trial_csv.get(trial) for table in self._tables)):
            keys = flatten_dict({key: value for key, value in result.items() if key != "config"})
            if keys.keys() - set(writer.fieldnames):
                file = Path(trial.local_path, "progress.csv")
                header, *rows = parse(file.read_bytes())
                writer.fieldnames = list(dict.fromkeys([*header, *map(str, keys)]))
                file.write_bytes(widened(rows, writer.fieldnames))  # Tune has it open to append.

    def cancel_next_iteration(self, trial: Trial) -> bool:
        """Leaves a trial idle after `on_trial_save`. False if it was not about to train."""
        decisions = self._controller._queued_trial_decisions
        if is_due := decisions.get(trial.trial_id) == TrialScheduler.CONTINUE:
            decisions[trial.trial_id] = TrialScheduler.NOOP
        return bool(is_due)

    def export(self, trial: Trial) -> None:
        """Tune waits for this call, but gives a stopping trial only seconds."""
        self._controller._schedule_trial_export(trial)

    def finish_upload(self) -> None:
        """Waits for the thread that copies Tune's files. Only the end of a step starts another."""
        with contextlib.suppress(Exception):  # Tune, too, goes on, and uploads again later.
            self._controller._storage.syncer.wait()

    def trials_to_resume(self) -> list[Trial]:
        # Killed in its last save, a trial would otherwise stop at the first save of the resume.
        self._controller._cached_trial_decisions.clear()
        return [trial for trial in self._controller.get_trials() if not trial.is_finished()]

    def mark_finished(self, trial: Trial, result: dict[str, Any]) -> None:
        """Ends a trial that has not started, and which the loggers therefore do not know."""
        trial.update_last_result(result)
        self._controller.search_alg.on_trial_complete(trial.trial_id, result)
        self._controller._schedule_trial_stop(trial)
        self._controller.get_live_trials().discard(trial)


def folder_of(trial: Trial) -> Folder:
    return Folder(trial.storage.storage_filesystem, trial.storage.trial_fs_path)


def source_of_weights(trial: Trial) -> tuple[str, int] | None:
    """The name of the trial folder that holds its latest checkpoint, and that one's iteration."""
    latest = trial.latest_checkpoint_result
    if latest is None or latest.checkpoint is None:
        return None
    return Path(latest.checkpoint.path).parent.name, latest.metrics.get("training_iteration", 0)


def unsaved_copy(trial: Trial, own: Folder | None) -> Folder | None:
    """Another trial's checkpoint, if PBT gave it to this one after `own`, its newest, was saved."""
    if trial.checkpoint is None:
        return None
    owner, name = Path(trial.checkpoint.path).parts[-2:]
    saves = trial.run_metadata.checkpoint_manager.best_checkpoint_results
    is_own_newer = own and all(Path(save.checkpoint.path).name != own.name for save in saves)
    if is_own_newer or owner == folder_of(trial).name:
        return None
    return experiment_folder_of(trial) / owner / name


def experiment_folder_of(trial: Trial) -> Folder:
    return Folder(trial.storage.storage_filesystem, trial.storage.experiment_fs_path)


def event_writer_of(logger: tune.Callback, trial: Trial) -> Any:
    """That of Tune's TensorBoard logger. A live TensorBoard follows only one file per folder."""
    return logger._trial_writer[trial]


def register_algorithms() -> None:
    """Makes their names known to Tune. The slow import waits until one is used."""
    for name in ("GRPO", "DAPO", "TextPPO", "SFT"):
        if not _global_registry.contains(TRAINABLE_CLASS, name):
            _global_registry.register(TRAINABLE_CLASS, name, _ImportedWhenUnpickled(name))


@dataclass(frozen=True)
class _ImportedWhenUnpickled:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"rllib_llm:{self.name}",)
