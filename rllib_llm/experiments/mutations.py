"""Carries the settings that PBT has given its trials over a resume."""

from typing import Any

from ray import tune
from ray.tune.experiment import Trial


class MutationKeeper(tune.Callback):
    """Tune resumes a trial with the config that it began with, whatever PBT has made of it.

    It must be the first callback, since Tune files a callback's state under its position.
    """

    def __init__(self) -> None:
        self._trials: list[Trial] = []
        self._restored: dict[str, dict[str, Any]] = {}

    def get_state(self) -> dict[str, Any]:
        now = {trial.trial_id: _plain_settings(trial) for trial in self._trials}
        return now | self._restored

    def set_state(self, state: dict[str, Any]) -> None:
        self._restored = dict(state)

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._trials = trials
        for trial in trials:
            if settings := self._restored.pop(trial.trial_id, None):
                trial.set_config(trial.config | settings)


def _plain_settings(trial: Trial) -> dict[str, Any]:
    """Tune makes classes and other objects anew, from the code as it is at the resume."""
    return {key: value for key, value in trial.config.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
