"""The Tune callback that owns the console."""

from collections.abc import Callable, Mapping
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rllib_llm.errors import ConfigError
from rllib_llm.reporting.console import ExperimentConsole
from rllib_llm.reporting.experiment import Experiment, TrialRecord
from rllib_llm.reporting.profile import Profile
from rllib_llm.reporting.trial_errors import lost_a_process
from rllib_llm.reporting.tune_internals import TuneRun
from rllib_llm.reporting.verbosity import resolve_verbosity


class CuratedReporter(tune.Callback):
    """Prints what a person needs to read about any Tune run, in place of Tune's own output.

    Pass it in `callbacks`, to `tune.run` or to the `RunConfig` of a `Tuner`.

    Args:
        verbosity: 0 for errors and a summary, 1 for a line per iteration, 2 for details.
            The default is the AIR_VERBOSITY environment variable, or else 1.
        metric: Always shown, and ranks the trials of a sweep. The default is Tune's.
        mode: "max" or "min". The default is Tune's.
        profile: What to show. By default it is chosen from the keys of the results.
    """

    def __init__(
        self,
        verbosity: int | None = None,
        *,
        metric: str | None = None,
        mode: str | None = None,
        profile: Profile | None = None,
    ) -> None:
        if mode not in (None, "max", "min"):
            raise ConfigError(f"mode is {mode!r}. Use 'max' or 'min'.")
        if profile is not None and not isinstance(profile, Profile):
            raise ConfigError(f"profile is {profile!r}. Use an rllib_llm.reporting.Profile.")
        self.verbosity = resolve_verbosity(verbosity)
        self._metric = metric
        self._mode = mode
        self._profile = profile
        self._console: ExperimentConsole

    def setup(
        self,
        stop: Any = None,
        num_samples: int | None = None,
        total_num_samples: int | None = None,
        **info: Any,
    ) -> None:
        self._run = TuneRun(self)
        self._run.silence()
        metric, mode = self._run.objective()
        experiment = Experiment(
            stop=stop if isinstance(stop, Mapping) else {},
            metric=self._metric or metric,
            mode=self._mode or mode,
            planned_trials=total_num_samples or 1,
            chosen_profile=self._profile,
            scheduler=self._run.scheduler_name(),
            shares_weights=self._run.shares_weights(),
        )
        self._console = ExperimentConsole(experiment, self.verbosity)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._track(trials)
        self._console.tick()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._console.trial_started(self._record(trials, trial))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._run.add_columns(trial, result)
        is_stopped = self._run.is_stopped_by_scheduler(result)
        self._console.result(self._record(trials, trial), result, is_stopped)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._console.trial_completed(self._record(trials, trial))

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        retry = "The trial restarts from its last checkpoint."
        self._console.trial_failed(self._record(trials, trial), retry)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._console.trial_failed(self._record(trials, trial))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self._track(trials)
        self._console.finish()

    def __getstate__(self) -> dict[str, Any]:
        """A Tuner pickles its callbacks, and a terminal cannot be pickled."""
        return {key: value for key, value in vars(self).items() if key not in ("_console", "_run")}

    def _track(self, trials: list[Trial]) -> None:
        experiment = self._console.experiment
        experiment.mode = experiment.mode or self._run.objective()[1]
        experiment.track(trials)

    def _record(self, trials: list[Trial], trial: Trial) -> TrialRecord:
        self._track([*trials, trial])
        return self._console.experiment.records[trial.trial_id]


class RetryReporter(CuratedReporter):
    """Shows several `tune.run` calls as one run, where each retries trials that lost a process."""

    def __init__(self, max_retries: int, is_interrupted: Callable[[], bool]) -> None:
        super().__init__()
        self._max_retries, self._is_interrupted = max_retries, is_interrupted
        self._retries = 0
        self.wants_retry = False

    def setup(self, *args: Any, **info: Any) -> None:
        earlier = self._console if self.wants_retry else None
        super().setup(*args, **info)
        if earlier:
            self._console.go_on_from(earlier)
            self._retries, self.wants_retry = self._retries + 1, False

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        retry = None
        if (
            self._retries < self._max_retries
            and not self._is_interrupted()
            and lost_a_process(trial)
        ):
            self.wants_retry = True
            retry = f"Retry {self._retries + 1} of {self._max_retries}, from the last checkpoint."
        self._console.trial_failed(self._record(trials, trial), retry)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self.wants_retry &= not self._is_interrupted()
        if not self.wants_retry:
            super().on_experiment_end(trials)
