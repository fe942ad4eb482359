"""Decides when trials save, and turns Ctrl-C and SIGTERM into a save and an orderly end."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rllib_llm.experiments.spec import CheckpointSpec


class SaveSchedule(tune.Callback):
    def __init__(self, spec: CheckpointSpec, time_budget_s: float | None = None):
        self._spec = spec
        self._saved_at: dict[str, float] = {}
        self._safe: set[str] = set()
        """The trials that have saved since the signal."""
        self._deadline = time.monotonic() + (time_budget_s or math.inf)
        self._overdue: list[Trial] | None = None
        self._ending = False
        self.signal: int | None = None

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Tune's would stop without a save
        numbers = (signal.SIGINT, signal.SIGTERM)
        earlier = [signal.signal(number, self._on_signal) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, earlier, strict=True):
                signal.signal(number, handler)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._saved_at[trial.trial_id] = time.monotonic()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        spec, waited = self._spec, time.monotonic() - self._saved_at[trial.trial_id]
        if (
            (self.signal and trial.trial_id not in self._safe)
            or (spec.at_end and result.get("done"))
            or (spec.interval_s is not None and waited >= spec.interval_s)
            or (spec.frequency and result["training_iteration"] % spec.frequency == 0)
        ):
            result["should_checkpoint"] = True

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._saved_at[trial.trial_id] = time.monotonic()
        if self.signal:
            self._safe.add(trial.trial_id)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        running = {trial.trial_id for trial in trials if trial.status == Trial.RUNNING}
        if self._overdue is None and running and time.monotonic() > self._deadline:
            # Tune's own time budget would stop them in mid-iteration, without a save.
            self._overdue = [trial for trial in trials if trial.trial_id in running]
            for trial in self._overdue:
                trial.stopping_criterion = {"training_iteration": 0}
        is_over = bool(self._overdue) and all(trial.is_finished() for trial in self._overdue or ())
        has_more = not all(trial.is_finished() for trial in trials)
        if ((self.signal and running <= self._safe) or (is_over and has_more)) and not self._ending:
            self._ending = True
            signal.raise_signal(signal.SIGUSR1)  # Tune's signal to end so that it can resume

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.signal:
            raise KeyboardInterrupt
        self.signal = number
        print("Saving after this iteration. Interrupt again to quit at once.", file=sys.stderr)
