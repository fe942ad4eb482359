"""The RLlib Algorithm that GRPO, DAPO and TextPPO are presets of. Start at `training_step`."""

import contextlib
import copy
import dataclasses
import gc
import json
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS
from ray.tune import PlacementGroupFactory

from rllib_llm.algorithms import hooks, progress_csv, ray_private, results, shipping
from rllib_llm.algorithms.config import TextAlgorithmConfig
from rllib_llm.algorithms.learners import KINDS, Learners, UpdateResult, WeightPublisher
from rllib_llm.algorithms.out_of_memory import Phase, explained
from rllib_llm.algorithms.placement import (
    bundles_for,
    check_cluster_has,
    notes_outside_tune,
    use_assigned_cpus,
)
from rllib_llm.algorithms.portable_values import DATASET_KEYS, InMemory, launch_directory
from rllib_llm.algorithms.runners import Runners
from rllib_llm.algorithms.sample_request import Requester, SampleRequest
from rllib_llm.algorithms.sizing import decide_on_checkpointing
from rllib_llm.algorithms.streaming import StreamingCollector
from rllib_llm.checkpoint.format import Checkpoint, DamagedCheckpointError, write_checkpoint
from rllib_llm.checkpoint.history import new_checkpoint_folder
from rllib_llm.checkpoint.model_folder import MODEL_FOLDER
from rllib_llm.checkpoint.renaming import named_for
from rllib_llm.checkpoint.state import Counters, RunState, changes_since, check_shapes
from rllib_llm.config.combinations import check_engine_is_installed
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import EnvError, RewardError
from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.run_log import RunLog
from rllib_llm.reporting.tune_internals import register_algorithms
from rllib_llm.rollout.collector import CollectedGroups, RolloutCollector
from rllib_llm.rollout.sampler_check import check_sampler
from rllib_llm.storage import Folder, Location
from rllib_llm.task.prompt_source import PromptSource
from rllib_llm.task.task import Task
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.host_memory import return_freed_memory
from rllib_llm.training.metrics import Metrics, episodes_of, total_tokens, total_turns
from rllib_llm.trajectory import Group

logger = logging.getLogger(__name__)
register_algorithms()


class TextAlgorithm(ray_private.AlgorithmOverrides, Algorithm):
    """Trains a language model: plays groups of episodes, and updates on their advantages."""

    config: TextAlgorithmConfig
    rollouts: RolloutCollector | StreamingCollector
    runners: Runners
    learners: Learners
    weights: WeightPublisher
    learner_group: Any
    _stopwatch: results.Stopwatch
    _evaluation: Metrics
    _needs_rewind: bool
    _keeps_actors = _actors_are_sound = False

    # One iteration.

    def training_step(self) -> None:
        prompts = self.prompts.draw()
        groups = self.rollouts.collect(prompts)
        batch = self.estimate_advantages(groups)
        report = self.learners.update(batch, self.counters)
        self.weights.publish(version=self.counters.iterations + 1)
        self.prompts.observe(groups.sampled)
        self.record(groups, batch, report)

    def estimate_advantages(self, groups: CollectedGroups) -> TrainBatch:
        self._stopwatch.lap("dataloading")
        config, played = self.resolved, groups.sampled
        # Where dynamic sampling kept nothing, the batch still feeds the metrics.
        batch = TrainBatch(groups.kept or played, bool(groups.kept), total_turns(played))
        self.learners.annotate(batch)
        batch.compute_advantages(
            config.estimator,
            gamma=config.gamma,
            lambda_=config.lambda_,
            kl_coeff=config.kl_coeff if config.kl_in_reward else 0.0,
            kl_estimator=config.kl_estimator,
        )
        self.run_log.prepare_training(self.counters.iterations + 1, played, batch.mean_advantages())
        self._stopwatch.lap("adv")
        return batch

    def record(self, groups: CollectedGroups, batch: TrainBatch, report: UpdateResult) -> None:
        """Counts the iteration, writes its rollouts and gathers its metrics."""
        self._stopwatch.lap("update_actor")
        check_sampler(self.resolved, groups.sampled, report.metrics, self.counters.iterations)
        counters, played, order = self.counters, groups.sampled, self.task.order
        num_drawn = self.prompts.position - counters.position
        counters.iterations += 1
        counters.position = self.prompts.position
        counters.prompts += len(played)
        counters.episodes += len(episodes_of(played))
        counters.turns += batch.env_steps
        counters.tokens += total_tokens(played)
        counters.optimizer_steps += report.optimizer_steps
        counters.sequences_trained += report.sequences_trained

        self.run_log.record_training(counters.iterations, played, batch.mean_advantages())
        for note in [*groups.notes, *report.notes]:
            self.run_log.note(note)
        self.metrics.aggregate(groups.logged, key=ENV_RUNNER_RESULTS)
        self.metrics.aggregate(report.logged, key=LEARNER_RESULTS)
        self._latest = {
            **results.batch_metrics(groups, batch, self.task, counters.iterations - 1),
            **results.speed_metrics(groups, report, self._stopwatch.laps, self.resolved),
            **report.metrics,
            **self.prompts.metrics,
            "rollout/dropped_prompts": num_drawn - len(played),
            "rollout/runners_replaced": self.runners.num_replaced,
            "epochs": order.epochs_at(counters.position) if order else 0.0,
        }

    def train(self) -> dict[str, Any]:
        result: dict[str, Any] = super().train()
        if self._trial and result["iterations_since_restore"] == 1:
            return progress_csv.line_up(result, self._trial)
        return result

    def step(self) -> dict[str, Any]:
        """A flat result, with every key from the first iteration on, as progress.csv needs."""
        start, self._evaluation_seconds = time.perf_counter(), 0.0
        if self._needs_rewind:
            self.run_log.rewind(self.counters.iterations, self.counters.episodes)
        if not self._actors_are_sound:  # The last iteration broke off, and its prompts are unused.
            self._draw_again_from(self.prompts.get_state())
        # After an iteration that breaks off, the model is neither exported nor used again.
        self._needs_rewind = self._needs_export = self._actors_are_sound = False
        if self.resolved.evaluation_interval and not self._evaluation:
            self.evaluate()
        self._stopwatch = results.Stopwatch()
        with self._explaining_memory_errors():
            from_rllib = super().step()  # It runs `training_step`, and `evaluate` if that is due.
        from_rllib.pop("evaluation", None)
        result: dict[str, Any] = flatten(from_rllib) | self._latest
        if self._needs_last_evaluation(result, self.counters.seconds + time.perf_counter() - start):
            self.evaluate()
        self.counters.seconds += time.perf_counter() - start
        result |= {
            **results.lifetime_metrics(self.counters),
            **self._evaluation,
            "timing_s/evaluation": self._evaluation_seconds,
            "setup": results.describe_setup(self.resolved, self.learners.info),
            "notes": self.run_log.take_notes(),
        }
        self.run_log.record_result(result)
        if self._trial is None:  # Under Tune the reporter shows the notes.
            for note in json.loads(result["notes"]):
                logger.warning(note)
        self._needs_export = self._actors_are_sound = True
        return result

    def evaluate(self, parallel_train_future: Any = None) -> Metrics:
        """Plays every held-out prompt. The keys are those of `train()`'s results."""
        start = time.perf_counter()
        self._fire("on_evaluate_start")
        with self._explaining_memory_errors("sampling"):
            groups = self.rollouts.evaluate(self.task.held_out_prompts())
        self.run_log.note_failures(groups.sampled)
        measured = self.task.held_out_metrics(groups.sampled) | results.logged_numbers(groups)
        initial = self._evaluation.get("evaluation/initial_score/mean", measured["score/mean"])
        measured |= {"iteration": self.counters.iterations, "initial_score/mean": initial}
        self._evaluation = {f"evaluation/{name}": value for name, value in measured.items()}
        self.run_log.record_evaluation(self.counters.iterations, groups.sampled)
        self._fire("on_evaluate_end", evaluation_metrics=self._evaluation)
        self._evaluation_seconds += time.perf_counter() - start
        return dict(self._evaluation)

    def _needs_last_evaluation(self, result: dict[str, Any], seconds: float) -> bool:
        iteration = self.counters.iterations
        known = result | results.lifetime_metrics(self.counters) | self._evaluation
        known |= dict.fromkeys(("time_total_s", "relative_seconds"), seconds)
        known["training_iteration"] = iteration
        has_reached = results.reaches(known, self.resolved.eval_on_reaching or {})
        is_fresh = self._evaluation.get("evaluation/iteration") == iteration
        return has_reached and bool(self.resolved.evaluation_interval) and not is_fresh

    def _stop_if_mostly_failed(self, groups: Sequence[Group]) -> None:
        env, grader = self.run_log.note_failures(groups)
        failed, total = len(env) + len(grader), len(episodes_of(groups))
        if failed <= self.resolved.max_failure_ratio * total:
            return
        self.rollouts.discard_ahead()
        kind, errors = (EnvError, env) if len(env) > len(grader) else (RewardError, grader)
        has_trained = self.counters.iterations > 0
        saved = f" The run so far is saved in {self._save_beside_results()}." if has_trained else ""
        raise kind(
            f"{failed} of {total} episodes failed, which is above max_failure_ratio, so training "
            f"stops.{saved} The first failure was on {errors[0]}"
        )

    @contextlib.contextmanager
    def _explaining_memory_errors(self, phase: Phase | None = None) -> Iterator[None]:
        """Without a phase, it is the one that the iteration has reached."""
        try:
            yield
        except Exception as error:
            laps = self._stopwatch.laps
            if phase is None:
                phase = "updating" if "adv" in laps else "scoring" if laps else "sampling"
            if clearer := explained(error, phase, self.resolved, self.task):
                raise clearer from error
            raise

    def _fire(self, callback: str, **arguments: Any) -> None:
        make_callback(
            callback,
            callbacks_objects=self.callbacks,
            callbacks_functions=getattr(self.config, f"callbacks_{callback}"),
            kwargs={"algorithm": self, "metrics_logger": self.metrics, **arguments},
        )

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """`Runners` restores them within an iteration. RLlib fires the callback for these ids."""
        return self.runners.take_restored_ids()

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every result carries the config, but should not carry users' rows and code with it."""
        filled: dict[str, Any] = super().get_auto_filled_metrics(*args, **kwargs)
        config = filled.get("config", {})
        config.pop(shipping.KEY, None)
        config |= {k: repr(config[k]) for k in DATASET_KEYS if isinstance(config.get(k), InMemory)}
        return filled

    # The start and the end of a trial.

    def __init__(self, config: Any = None, **kwargs: Any):
        super().__init__(config=TextAlgorithmConfig.for_algorithm(type(self), config), **kwargs)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        if isinstance(config, dict):  # This is the only call that we get in Tune's driver.
            shipping.renew_if_restored(config.get(shipping.KEY))
        config = TextAlgorithmConfig.for_algorithm(cls, config)
        bundles = bundles_for(config)
        if not config.wait_for_resources:
            check_cluster_has(bundles)
        return PlacementGroupFactory(bundles, strategy=config.placement_strategy)

    def setup(self, config: TextAlgorithmConfig) -> None:
        """Replaces RLlib's, which would start Ray even for a run in one process."""
        use_assigned_cpus()
        if launch_directory().is_dir():  # Tune has moved away from where users' own code looks.
            os.chdir(launch_directory())
        self.resolved: ResolvedConfig = config.resolved
        self._trial_config = config  # Tune replaces `self.config` before it calls `reset_config`.
        self._trial = ray_private.trial_folder(self)
        check_engine_is_installed(self.resolved)
        self.task = Task(self.resolved)
        if self._trial is None and not self.resolved.wait_for_resources:
            check_cluster_has(bundles_for(config)[1:])
        update_global_seed_if_necessary("torch", self.resolved.seed)
        self.callbacks = [make() for make in force_list(config.callbacks_class)]
        self.run_log = RunLog(self.resolved, self._trial)
        self.prompts = PromptSource(self.task, self.resolved)
        self.counters = Counters()
        self._evaluation = {}
        self._evaluation_seconds, self._stopwatch = 0.0, results.Stopwatch()
        self._latest = {}
        self._needs_rewind, self._needs_export = True, False

        with self._explaining_memory_errors("loading"):
            self._start_actors(config)
        if note := decide_on_checkpointing(self.resolved, self.task, self.learners):
            self.resolved = self.resolved.changed(activation_checkpointing=True)
            self.run_log.note(note)
        self.rollouts = self._new_collector()
        notes = [*self.task.notes, *self.learners.info.notes, *self.runners.notes()]
        for note in notes if self._trial else [*notes, *notes_outside_tune(config)]:
            self.run_log.note(note)
        for warning in hooks.warnings_for(self):
            # Under Tune nobody sees this process's output, but the reporter shows the notes.
            self.run_log.note(warning) if self._trial else warnings.warn(warning, stacklevel=2)
        self._initial_serial, self._actors_are_sound = self.weights.current.serial, True
        self._fire("on_algorithm_init")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """For Tune's `reuse_actors`. Actors and their models are kept where the new config fits."""
        config = TextAlgorithmConfig.for_algorithm(type(self), new_config)
        self._keeps_actors = self._actors_are_sound and config.fits_actors_of(self._trial_config)
        if self._keeps_actors:
            self.rollouts.discard_ahead()
            self._end_trial()
        else:
            self.cleanup()
            # The old model must be gone before the new one loads, and reference cycles hold it.
            del self.learners, self.runners, self.weights, self.rollouts
            self.learner_group = self.env_runner_group = None
            gc.collect()
            return_freed_memory()
        self.config = config
        self.config.freeze()
        self.metrics.reset()
        self.setup(self.config)
        return True

    def cleanup(self) -> None:
        self._actors_are_sound = False
        try:
            self._end_trial()
        finally:
            if self.learner_group and self.learner_group.is_remote:
                ray_private.stop_learners(self.learner_group)
            super().cleanup()
            return_freed_memory()

    def _start_actors(self, config: TextAlgorithmConfig) -> None:
        self.evaluation_config = config.get_evaluation_config_object()
        if not self._keeps_actors:
            ray_private.build_groups(self)
        progress = self.run_log.progress
        self.learners = Learners(
            self.learner_group, self.resolved, self.task.total_steps, progress("updating")
        )
        self.runners = Runners(
            self.env_runner_group, config, self.task.spec, progress, self.learners
        )
        if self._keeps_actors:
            self.learners.start_over(config)
            self.runners.start_over()
        elif self.runners.local:
            self.runners.local.make_module(self.learners.local and self.learners.local.text_module)
        is_shared = bool(self.learners.local and self.runners.local)
        self.weights = WeightPublisher(self.learners, self.resolved, is_shared)
        # vLLM starts from the base model, without the adapter.
        lacks_adapter = self.resolved.engine == "vllm" and self.resolved.model_spec.lora_adapter
        if self._keeps_actors or lacks_adapter:
            self.weights.publish(version=0)

    def _new_collector(self) -> RolloutCollector | StreamingCollector:
        config, runners, check = self.resolved, self.runners, self._stop_if_mostly_failed

        def newest() -> Requester:
            weights, state = self.weights.current, self.task.trainer_state(self.counters)
            return lambda split, prompts: SampleRequest.of(
                config, self.task.spec, split, prompts, weights, state
            )

        if config.streaming:
            return StreamingCollector(config, runners, newest, check)
        return RolloutCollector(config, lambda: runners.player(newest()), check)

    def _end_trial(self) -> None:
        try:
            if self._trial and self._needs_export:
                self.export_model("model")
        finally:
            self.runners.close()
            self.rollouts.close()
            self.run_log.close()

    # Checkpoints and exports.

    def save_to_path(
        self, path: Location | None = None, *, filesystem: Any = None, **_: Any
    ) -> str:
        self.run_log.flush()  # A resume must find the rollouts of every iteration that it skips.
        folder = Folder.at(tempfile.mkdtemp() if path is None else path, filesystem)
        description = {
            **self._run_state().for_manifest(),
            **self.config.for_manifest(),
            "data_fingerprint": self.task.fingerprint,
            "shapes": self.learners.info.shapes,
            "optimizers": self.learners.info.optimizers,
        }
        tensors = {str(kind): self.learners.read_state(kind) for kind in KINDS}
        for_rllib = self.config.rllib_checkpoint_files(ray_private.as_written(type(self)))
        with self._explaining_memory_errors("saving"):
            write_checkpoint(folder, description, tensors, for_rllib)
        return folder.path if folder.is_local else str(path)

    def restore_from_path(self, path: Location, *, filesystem: Any = None, **_: Any) -> None:
        """Takes the weights, the optimiser and the counters. The settings stay this algorithm's."""
        checkpoint, info = Checkpoint.open(Folder.at(path, filesystem)), self.learners.info
        checkpoint = named_for(self.task.source.config, checkpoint)
        check_shapes(checkpoint, info.shapes)
        changes = changes_since(checkpoint, self.config.serialize(), self.task.fingerprint)
        tensors = {kind: checkpoint.chunks(kind) for kind in KINDS}
        if checkpoint.manifest.get("optimizers", ["AdamW"]) != info.optimizers:
            tensors["optimizer"] = iter(())
            changes.append("the optimiser, which starts afresh")
        # Damage must not leave half a checkpoint loaded. An untrained model can go back to its
        # initial weights, so a resume reads each file once. A trained one checks the files first.
        is_untrained = self.weights.current.serial == self._initial_serial
        if not is_untrained:
            checkpoint.verify()
        state = RunState.from_manifest(checkpoint.manifest)
        try:
            with self._explaining_memory_errors("loading"):
                self.learners.load(tensors, state.counters.turns)
        except DamagedCheckpointError:
            if is_untrained:
                self.learners.restore_initial_state()
            raise
        self._continue_from(state)
        if changes:
            self.run_log.note(f"Changed since the checkpoint: {'; '.join(changes)}.")

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Tune calls this. Its own would copy from a temporary folder, and in no safe order."""
        if checkpoint_dir is None and self._trial:
            ray_private.check_storage_is_shared(self)
            return ray_private.saved_for_tune(self, self._save_beside_results())
        return super().save(checkpoint_dir)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.save_to_path(checkpoint_dir)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """In memory, so for small models only; `save_to_path` has no such limit."""
        state = vars(copy.deepcopy(self._run_state()))
        state["totals"] = state.pop("counters")
        return state | {kind: list(self.learners.read_state(kind)) for kind in KINDS}

    def set_state(self, state: dict[str, Any]) -> None:
        run = RunState(state["totals"], state["evaluation"], state.get("prompt_source", {}))
        self.learners.load({kind: state[kind] for kind in KINDS}, run.counters.turns)
        self._continue_from(copy.deepcopy(run))

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.learner_group.set_weights(weights)
        self.weights.publish(version=self.counters.iterations)

    def export_pretrained(self, directory: Location, *, merge_lora: bool = True) -> str:
        """Writes the model and its tokenizer to a folder or URI, for `from_pretrained` or vLLM.

        With `merge_lora=False`, a LoRA run writes only its adapter.
        """
        folder = Folder.at(directory)
        self._export(folder, merge_lora)
        return folder.path if folder.is_local else str(directory)

    def export_model(self, export_formats: Any, export_dir: str | None = None) -> dict[str, str]:
        """Tune calls this for `export_formats`. By default it writes the trial's `model/`."""
        if export_dir:
            return {"model": self.export_pretrained(export_dir)}
        folder = (self._trial or Folder.at(self.logdir)) / MODEL_FOLDER
        if self.resolved.export_at_end or not self._trial:
            self._needs_export = False
            self._export(folder, merge_lora=True)
        return {"model": folder.path}

    def _export(self, folder: Folder, merge_lora: bool) -> None:
        with self._explaining_memory_errors("saving"):
            self.learners.export(folder, merge_lora, dataclasses.asdict(self.counters))

    def _run_state(self) -> RunState:
        return RunState(self.counters, self._evaluation, self.prompts.get_state())

    def _continue_from(self, state: RunState) -> None:
        self.counters, self._evaluation = state.counters, state.evaluation
        ray_private.set_iteration(self, self.counters.iterations)
        self._draw_again_from(state.prompt_source)
        self.weights.publish(version=self.counters.iterations)
        self._needs_rewind = True

    def _draw_again_from(self, prompt_source: dict[str, Any]) -> None:
        self.rollouts.discard_ahead()
        self.prompts.set_state(prompt_source)

    def _save_beside_results(self) -> Folder:
        trial = self._trial or Folder.at(self.logdir)
        folder = new_checkpoint_folder(trial, self.counters.iterations)
        self.save_to_path(folder.path, filesystem=folder.filesystem)
        return folder
