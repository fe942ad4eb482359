"""Runs a prepared experiment under Tune."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.error import TuneError
from ray.tune.experiment import Trial

from rllib_llm.algorithms.out_of_memory import Phase, explained
from rllib_llm.config.combinations import check_engine_is_installed
from rllib_llm.errors import ConfigError, did_you_mean
from rllib_llm.experiments import tuning
from rllib_llm.experiments.folders import changed_settings, claimed_folder
from rllib_llm.experiments.interruption import Interruption
from rllib_llm.experiments.keeping import Keeper, finish_if_complete
from rllib_llm.experiments.mutations import MutationKeeper
from rllib_llm.experiments.prepared import Prepared
from rllib_llm.experiments.saving import SaveSchedule
from rllib_llm.experiments.showcase import Showcase, announce_best_model
from rllib_llm.experiments.tune_logs import file_loggers
from rllib_llm.modeling.loading import empty_model
from rllib_llm.modeling.nf4_loading import check_packable
from rllib_llm.reporting.progress import read_progress
from rllib_llm.reporting.reporter import RetryReporter
from rllib_llm.storage import Folder
from rllib_llm.task.choice import task_of
from rllib_llm.task.prompt_source import PromptSource
from rllib_llm.task.supervised import SupervisedTask
from rllib_llm.task.task import Task

ONLY_TRIAL = "trial_00000"
# PBT copies from a checkpoint that its owner may since have followed with others.
PBT_CHECKPOINTS = 4
_PHASES: dict[str, Phase] = {
    "generating": "sampling",
    "evaluating": "sampling",
    "updating": "updating",
}


def preflight(prepared: Prepared, runs_here: bool = True) -> Task | SupervisedTask | None:
    """Raises what a trial would, before Ray starts or any weights load."""
    for make in (tuning.make_scheduler, tuning.make_searcher, tuning.make_loggers):
        make(prepared)
    for config in prepared.variants if prepared.is_ours and runs_here else ():
        check_engine_is_installed(config.resolved)
    if not prepared.is_ours:
        return None
    task = task_of(resolved := prepared.variants[0].resolved)
    if isinstance(task, Task):
        PromptSource(task, resolved)  # It tries out the curriculum.
    if resolved.quantization:
        check_packable(task.source.model_id, empty_model(task.source.config))
    return task


def launch(
    prepared: Prepared, output: str, resume: bool, interruption: Interruption
) -> list[Trial]:
    """Returns the trials that ran. After a signal they save, and KeyboardInterrupt is raised."""
    spec = prepared.experiment.spec
    with claimed_folder(output, prepared.experiment, resume) as folder:
        if _was_complete(prepared, folder / ONLY_TRIAL):
            return []
        changes = ", ".join(changed_settings(folder, prepared.experiment))
        if changes and not _restores_itself(prepared):
            note = f"note: This run goes on as it began, so changes to {changes} are ignored."
            print(note, file=sys.stderr)
        interruption.start_ray()
        for config in prepared.variants if prepared.is_ours else ():
            # This refuses a trial that would wait for its resources for ever.
            prepared.algorithm.default_resource_request(config)
        logging.getLogger("ray.tune.tune").addFilter(_is_news)
        reporter = RetryReporter(spec.max_retries, lambda: bool(interruption.signal))
        with interruption.deferred():
            trials = _run(prepared, folder, reporter, interruption)
            while reporter.wants_retry:
                if _was_complete(prepared, folder / ONLY_TRIAL):
                    return []
                trials = _run(prepared, folder, reporter, interruption)
            if prepared.is_ours and prepared.is_sweep and not interruption.signal:
                announce_best_model(trials, tuning.ranking_metric(prepared), spec.mode)
        return trials


def _run(
    prepared: Prepared, folder: Folder, reporter: RetryReporter, interruption: Interruption
) -> list[Trial]:
    spec, metric = prepared.experiment.spec, tuning.ranking_metric(prepared)
    callbacks = [Showcase(spec.show_replies), reporter, *tuning.make_loggers(prepared)]
    callbacks += [*file_loggers(prepared.is_ours), SaveSchedule(spec, interruption)]
    keep_latest = 1
    if tuning.uses_pbt(prepared):
        callbacks, keep_latest = [MutationKeeper(), *callbacks], PBT_CHECKPOINTS
    options: dict[str, Any] = {}
    if prepared.is_ours:
        callbacks.append(Keeper(spec.checkpointing, metric, spec.mode, keep_latest))
        # Tune waits for an export, but gives a stopping actor only seconds.
        options |= {"export_formats": ["model"], "reuse_actors": prepared.is_sweep}
    else:
        keep = spec.checkpointing.keep_latest or keep_latest + 1  # Tune's snapshot may lag by one.
        options["checkpoint_config"] = tune.CheckpointConfig(num_to_keep=keep)
    if spec.search_alg:
        options["max_concurrent_trials"] = spec.max_concurrent_trials
    has_snapshot = any(name.startswith("experiment_state") for name in folder.names())
    parent, _, name = folder.path.rpartition("/")
    with _naming_a_missing_metric(metric), _explaining_a_kill_for_memory(prepared, folder):
        analysis = tune.run(
            prepared.algorithm,
            name=name,
            storage_path=parent or "/",
            storage_filesystem=None if folder.is_local else folder.filesystem,
            trial_dirname_creator=_sweep_folder if prepared.is_sweep else _only_folder,
            config=prepared.param_space,
            stop=spec.stop,
            metric=metric,
            mode=spec.mode if metric else None,
            num_samples=spec.num_samples,
            scheduler=tuning.make_scheduler(prepared),
            search_alg=tuning.make_searcher(prepared),
            resume="AUTO+ERRORED" if has_snapshot and not _restores_itself(prepared) else False,
            callbacks=callbacks,
            verbose=0,
            raise_on_failed_trial=False,
            **options,
        )
    return list(analysis.trials)


def _is_news(record: logging.LogRecord) -> bool:
    """The reporter has already said which trials failed or stopped."""
    return not str(record.msg).startswith("Trials did not complete")


@contextlib.contextmanager
def _naming_a_missing_metric(metric: str | None) -> Iterator[None]:
    """Replaces Tune's error for an unknown metric, which prints the whole result."""
    try:
        yield
    except (TuneError, ValueError) as error:
        if "did not include the specified metric" not in str(error):
            raise
        hint = did_you_mean(str(metric), re.findall(r"'([\w/]+)':", str(error)))
        raise ConfigError(f"The results have no metric {metric!r} to rank by.{hint}") from error


@contextlib.contextmanager
def _explaining_a_kill_for_memory(prepared: Prepared, folder: Folder) -> Iterator[None]:
    """Tune itself fails when Ray kills a trial's process. Its progress shows where it was."""
    try:
        yield
    except RuntimeError as error:
        if not (prepared.is_ours and isinstance(error.__cause__, ray.exceptions.OutOfMemoryError)):
            raise
        left = (read_progress(folder.path_of(name)) for name in folder.names())
        phase: Phase = next((_PHASES[progress.phase] for progress in left if progress), "running")
        config = prepared.variants[0].resolved
        raise explained(error, phase, config, task_of(config)) or error from error


def _restores_itself(prepared: Prepared) -> bool:
    """One trial of ours resumes from its folder alone, so its settings may change."""
    return prepared.is_ours and not prepared.is_sweep


def _was_complete(prepared: Prepared, trial: Folder) -> bool:
    stop, config = prepared.experiment.spec.stop, prepared.variants[0]
    last = _restores_itself(prepared) and finish_if_complete(trial, stop, config.export_at_end)
    if last:
        iteration = last["training_iteration"]
        print(f"{trial} met its stop criterion at iteration {iteration}. Raise it to go on.")
    return bool(last)


def _sweep_folder(trial: Trial) -> str:
    return f"trial_{trial.trial_id.rpartition('_')[2]}"


def _only_folder(trial: Trial) -> str:
    return ONLY_TRIAL
