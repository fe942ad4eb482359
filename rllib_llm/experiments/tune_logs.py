"""Tune's result.json and progress.csv, which it writes locally and copies now and then."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

from rllib_llm.algorithms.progress_csv import PROGRESS, line_up, progress_up_to
from rllib_llm.reporting.result_lines import RESULTS, whole_lines
from rllib_llm.reporting.tune_internals import TuneRun, folder_of
from rllib_llm.storage import Folder


def file_loggers(is_ours: bool) -> list[tune.Callback]:
    return [_UploadWait(is_ours), CSVLoggerCallback(), _ResultLogger()]


class _UploadWait(tune.Callback):
    """Tune empties a stored log to upload it, so a logger that fetches it then would lose it all.

    The JSON logger fetches when a trial starts, and the CSV logger at its first result.
    """

    def __init__(self, is_ours: bool):
        self._is_ours = is_ours
        self._without_result: set[Trial] = set()

    def setup(self, *args: Any, **info: Any) -> None:
        self._run = TuneRun(self)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._without_result.add(trial)
        self._run.finish_upload()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        if trial not in self._without_result:
            return
        self._without_result.remove(trial)
        self._run.finish_upload()
        if self._is_ours:  # The trial has lined it up, but may have read an emptied file.
            lined_up = line_up(result, folder_of(trial))
            result.clear()
            result.update(lined_up)


class _ResultLogger(JsonLoggerCallback):
    """Tune's own would replace a paused trial's result.json with the stored copy, which lags."""

    def __init__(self) -> None:
        super().__init__()
        self._started: set[Trial] = set()

    def log_trial_start(self, trial: Trial) -> None:
        if trial in self._started:
            self.update_config(trial, trial.config)
        else:
            self._started.add(trial)
            super().log_trial_start(trial)


def store_logs(trial: Trial, folder: Folder) -> None:
    """Copies the logs at a save, so that the stored ones never end before a checkpoint."""
    with contextlib.suppress(OSError):  # On a full disk, the save has the plainer error.
        for name in (RESULTS, PROGRESS):
            folder.write(name, Path(trial.local_path, name).read_bytes())


def rewind_logs(trial: Trial, folder: Folder, iteration: int) -> None:
    """Drops the rows that a resumed trial is about to write again."""
    for name, rewound in ((RESULTS, _results_up_to), (PROGRESS, progress_up_to)):
        if folder.has(name):
            content = rewound(folder.read(name), iteration)
            folder.write(name, content)
            # Tune has this file open, so it is rewritten in place.
            Path(trial.local_path, name).write_bytes(content)


def _results_up_to(content: bytes, iteration: int) -> bytes:
    lines = whole_lines(content)
    while lines and json.loads(lines[-1])["training_iteration"] > iteration:
        lines.pop()
    return "".join(f"{line}\n" for line in lines).encode()
