"""Keeps a trial's folder ready for a resume: whole checkpoints, and logs that agree with them.

The folder is the truth. Tune's own snapshot of an experiment can be minutes behind it.
"""

import math
import sys
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rllib_llm.algorithms import ray_private
from rllib_llm.checkpoint.export import export_checkpoint
from rllib_llm.checkpoint.format import Checkpoint
from rllib_llm.checkpoint.history import (
    best_first,
    checkpoints_in,
    newest_sound,
    remove_all_but,
)
from rllib_llm.checkpoint.model_folder import MODEL_FOLDER, is_export_of
from rllib_llm.errors import CheckpointError
from rllib_llm.experiments.spec import CheckpointSpec
from rllib_llm.experiments.tune_logs import rewind_logs, store_logs
from rllib_llm.reporting.result_lines import read_results
from rllib_llm.reporting.tune_internals import TuneRun, folder_of, unsaved_copy
from rllib_llm.storage import Folder


class Keeper(tune.Callback):
    """Starts each trial from its newest checkpoint, and keeps only the latest and the best ones.

    It must come after Tune's CSV and JSON loggers, and after whatever else asks for checkpoints.
    """

    def __init__(self, spec: CheckpointSpec, metric: str | None, mode: str, keep_latest: int):
        self._spec = spec
        self._metric = metric
        self._mode = mode
        self._keep_latest = spec.keep_latest or keep_latest
        self._started: set[str] = set()

    def setup(self, *args: Any, **info: Any) -> None:
        run = TuneRun(self)
        for trial in run.trials_to_resume():
            exports = trial.config.get("export_at_end", True)
            if last := finish_if_complete(folder_of(trial), trial.stopping_criterion, exports):
                run.mark_finished(trial, last)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if trial.trial_id in self._started:  # A scheduler paused it, and knows its checkpoint.
            return
        self._started.add(trial.trial_id)
        checkpoint = _resume_point(trial)
        ray_private.start_trial_from(trial, checkpoint)
        rewind_logs(trial, folder_of(trial), checkpoint.iteration if checkpoint else 0)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        if self._is_among_the_best(trial, result):
            result["should_checkpoint"] = True
        if result.get("should_checkpoint"):
            store_logs(trial, folder_of(trial))

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        store_logs(trial, folder_of(trial))  # A scheduler asks for its saves without notice.
        saved = checkpoints_in(folder_of(trial))
        best = best_first(saved, self._metric, self._mode)[: self._spec.keep_best]
        kept = {checkpoint.folder.path for checkpoint in saved[-self._keep_latest :] + best}
        # Under PBT, another trial may be about to start from one of this trial's checkpoints.
        kept |= {other.checkpoint.path for other in trials if other.checkpoint}
        remove_all_but(folder_of(trial), kept)

    def _is_among_the_best(self, trial: Trial, result: dict[str, Any]) -> bool:
        metric, count = self._metric or "", self._spec.keep_best
        is_fresh = result.get("evaluation/iteration") == result["training_iteration"]
        if not (count and is_fresh and metric.startswith("evaluation/")):
            return False
        rivals = best_first(checkpoints_in(folder_of(trial)), metric, self._mode)
        if len(rivals) < count:
            return True
        gain = result.get(metric, math.nan) - rivals[count - 1].manifest["evaluation"][metric]
        return bool(gain > 0 if self._mode == "max" else gain < 0)


def _resume_point(trial: Trial) -> Checkpoint | None:
    checkpoint, problems = newest_sound(folder_of(trial))
    if copied := unsaved_copy(trial, checkpoint.folder if checkpoint else None):
        try:
            (donated := Checkpoint.open(copied)).verify()
            checkpoint = donated
        except CheckpointError as error:
            problems.append(f"{error} PBT's copy of it to {folder_of(trial).name} is undone.")
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    return checkpoint


def finish_if_complete(trial: Folder, stop: dict[str, Any], exports: bool) -> dict[str, Any] | None:
    """If the newest checkpoint meets `stop`, brings `model/` up to it and returns its result.

    Tune would train such a trial for one more iteration before it looked at the criteria.
    """
    checkpoint, _ = newest_sound(trial)
    if checkpoint is None:
        return None
    results = {result["training_iteration"]: result for result in read_results(trial)}
    last = results.get(checkpoint.iteration, {})
    if not any(last.get(key) is not None and last[key] >= limit for key, limit in stop.items()):
        return None
    if exports and not is_export_of(trial / MODEL_FOLDER, checkpoint):
        export_checkpoint(checkpoint, trial / MODEL_FOLDER, merge_lora=True)
    return last
