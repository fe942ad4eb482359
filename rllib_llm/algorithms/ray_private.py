"""Every use of a private part of Ray. Check this file when the pinned version changes."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray import tune
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.framework import get_device
from ray.train._internal.checkpoint_manager import _TrainingResult
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from rllib_llm.algorithms.colocation import runner_options
from rllib_llm.algorithms.nodes import own_layout
from rllib_llm.algorithms.placement import bundles_for
from rllib_llm.algorithms.rl_module import text_spaces
from rllib_llm.checkpoint.format import Checkpoint
from rllib_llm.storage import Folder

KILL_TIMEOUT_S = 30
LEARNER_CLASS_KEY = "_learner_class"
TRIAL_KEYS = (TRIAL_INFO, STDOUT_FILE, STDERR_FILE)
"""What Tune adds to a trial's config."""
KEYS_SET_BY_RLLIB = (
    "_is_atari",
    "_is_frozen",
    "_per_module_overrides",
    "_prior_exploration_config",
    "algo_class",
    "batch_mode",
    "class",
    "in_evaluation",
    "policies",
    "rollout_fragment_length",
    "tf_session_args",
)
# An override of one of these private methods takes effect, because RLlib still calls it for us.
WORKING_LEARNER_METHODS = (
    *("_check_is_built", "_check_registered_optimizer", "_set_optimizer_lr"),
    *("_get_tensor_variable", "_set_learner_index_and_placement_group"),
    "_make_modules_ddp_if_necessary",
)
WORKING_ALGORITHM_METHODS = (
    *("_run_one_training_iteration", "_run_one_evaluation", "_compile_iteration_results"),
    *("_set_up_metrics", "_make_on_env_runners_recreated_callbacks"),
)


class AlgorithmOverrides:
    """The private methods of `Algorithm` that we replace. It goes first among a class's bases."""

    @staticmethod
    def _get_env_id_and_creator(
        env_specifier: Any, config: Any
    ) -> tuple[None, Callable[..., None]]:
        return None, lambda env_config: None  # Our runners make one env per episode themselves.


class LearnerOverrides(TorchLearner):
    """A `TorchLearner` that places its module by the parallel layout, and does not compile it."""

    def build(self) -> None:
        gpus = self.config.num_gpus_per_learner
        if gpus and not ray.is_initialized():  # RLlib would start Ray to ask for the device.
            self._device = torch.device("cuda", self.config.local_gpu_idx)
        else:
            self._device = get_device(self.config, gpus)
        if self._device.type == "cuda":
            # RLlib leaves it unset, yet FSDP, CUDA graphs and vLLM's senders use the current one.
            torch.cuda.set_device(self._device)
        super(TorchLearner, self).build()
        if not self.layout.is_sharded:
            self._make_modules_ddp_if_necessary()

    def _make_module(self) -> Any:
        self.layout = own_layout(self.config.resolved, self.device)
        bounds = {"bound_for": self.device, "mesh": self.layout.shard_mesh(self.device)}
        self._module_spec.rl_module_specs[DEFAULT_MODULE_ID].model_config |= bounds
        module = self._module_spec.build()
        self.layout.place(module[DEFAULT_MODULE_ID].policy, self.device)
        return module

    def _log_trainable_parameters(self) -> None:
        """RLlib logs them once, so they would be NaN in every result but the first."""


class _LocalEnvRunnerGroup(EnvRunnerGroup):
    """A group without actors. RLlib's own puts its config into the object store, starting Ray."""

    def __init__(self, *, env_creator: Any, config: Any, logdir: str, tune_trial_id: str):
        self._env_creator, self._remote_config, self._logdir = env_creator, config, logdir
        self._tune_trial_id, self._policy_class = tune_trial_id, None
        self._pg_offset = self._num_env_runners_dropped_lifetime = 0
        self._ignore_ray_errors_on_env_runners = False
        self._worker_manager = FaultTolerantActorManager(init_id=1)
        self.env_runner_cls = config.env_runner_cls
        self._setup(config=config)


class _ColocatedEnvRunnerGroup(EnvRunnerGroup):
    """A group whose actors each have options of their own, which Ray keeps for a restart."""

    def __init__(self, options: list[dict[str, Any]], reserved: Any, **kwargs: Any):
        self._options, self._reserved = options, reserved
        super().__init__(**kwargs)

    def _make_worker(self, *, worker_index: int, **kwargs: Any) -> Any:
        if worker_index:
            self._remote_args.update(self._options[worker_index - 1])
        return super()._make_worker(worker_index=worker_index, **kwargs)

    def stop(self) -> None:
        super().stop()
        if self._reserved:  # The learners have stopped already.
            ray.util.remove_placement_group(self._reserved)


def build_groups(algorithm: Any) -> None:
    """The part of `Algorithm.setup` that we need. The training runners also evaluate."""
    config = algorithm.config
    if config.log_level:
        logging.getLogger("ray.rllib").setLevel(config.log_level)
    arguments = {
        "env_creator": algorithm.env_creator,
        "config": config,
        "logdir": algorithm.logdir,
        "tune_trial_id": algorithm.trial_id,
    }
    algorithm.spaces = text_spaces()
    if config.resolved.is_supervised:
        algorithm.env_runner_group = None
        algorithm.learner_group = config.build_learner_group(spaces=algorithm.spaces)
    elif config.resolved.shares_gpus:
        _build_colocated_groups(algorithm, arguments)
    else:  # The runners go first, since their bundles come before the learners'.
        kind = EnvRunnerGroup if config.num_env_runners else _LocalEnvRunnerGroup
        algorithm.env_runner_group = kind(**arguments)
        algorithm.learner_group = config.build_learner_group(spaces=algorithm.spaces)
    algorithm._set_up_metrics()


def _build_colocated_groups(algorithm: Any, arguments: dict[str, Any]) -> None:
    config, reserved = algorithm.config, None
    if not ray.is_initialized():
        ray.init()
    if config.num_learners and not ray.util.get_current_placement_group():  # Tune has its own.
        reserved = ray.util.placement_group(bundles_for(config)[1:], config.placement_strategy)
    try:
        learners = config.build_learner_group(spaces=algorithm.spaces, placement_group=reserved)
        sites = learners._get_results(learners.foreach_learner(lambda it: it.site()))
        options = runner_options(sites, config.tensor_parallel_size)
        algorithm.env_runner_group = _ColocatedEnvRunnerGroup(options, reserved, **arguments)
        algorithm.learner_group = learners
    except BaseException:
        if reserved:
            ray.util.remove_placement_group(reserved)
        raise


def learner_actors(group: Any) -> list[Any]:
    """RLlib's own calls wait for all of them, even for those that wait for a failed one."""
    return list(group._workers)


def stop_learners(group: Any) -> None:
    """RLlib allows for a dead learner, but not for one that Ray has killed for its memory."""
    try:
        group.shutdown()
    except ray.exceptions.OutOfMemoryError:
        group._backend_executor.shutdown(graceful_termination=False)


def runner_actors(group: Any) -> dict[int, Any]:
    return dict(group._worker_manager.actors())


def call(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Unlike RLlib's `apply`, it passes an error on to the caller, and does not end a runner."""
    return actor.__ray_call__.remote(function, *arguments)


def follow_lr_schedules(learner: Any, env_steps: int) -> None:
    """For optimisers that were registered with a schedule as `lr_or_lr_schedule`."""
    for optimizer, scheduler in learner._optimizer_lr_schedules.items():
        if scheduler.use_schedule:
            learner._set_optimizer_lr(optimizer, scheduler.update(timestep=env_steps))


def as_written(kind: Any) -> Any:
    """The user's own class. An actor's class is a subclass in which Ray has wrapped each method."""
    return getattr(kind, "__ray_actor_class__", kind)


def stop_syncing_runner_states(config: Any) -> None:
    """RLlib would otherwise call every runner after each iteration, for connectors we lack."""
    config._dont_auto_sync_env_runner_states = True
    config.merge_env_runner_states = config.broadcast_env_runner_states = False


def registered_env(name: Any) -> Any:
    """The creator that `tune.register_env` holds under `name`, or else `name` itself."""
    if isinstance(name, str) and _global_registry.contains(ENV_CREATOR, name):
        return _global_registry.get(ENV_CREATOR, name)
    return name


def trial_folder(trainable: Any) -> Folder | None:
    """Where Tune keeps the trial's results; None outside Tune."""
    storage = trainable._storage
    return Folder(storage.storage_filesystem, storage.trial_fs_path) if storage else None


def check_storage_is_shared(trainable: Any) -> None:
    """Otherwise a checkpoint would land on one node's own disk."""
    trainable._storage._check_validation_file()


def saved_for_tune(trainable: Any, folder: Folder) -> _TrainingResult:
    """What `Trainable.save` returns."""
    checkpoint = tune.Checkpoint(folder.path, folder.filesystem)
    return _TrainingResult(checkpoint, dict(trainable._last_result or {}))


def start_trial_from(trial: Any, checkpoint: Checkpoint | None) -> None:
    start = None
    if checkpoint:
        folder, seconds = checkpoint.folder, checkpoint.manifest["counters"]["seconds"]
        metrics = {"training_iteration": checkpoint.iteration, "time_total_s": seconds}
        start = _TrainingResult(tune.Checkpoint(folder.path, folder.filesystem), metrics)
    trial.run_metadata.checkpoint_manager._latest_checkpoint_result = start


def set_iteration(trainable: Any, iteration: int) -> None:
    trainable._iteration = iteration


def restart_runner(group: Any, worker_id: int) -> None:
    actor = runner_actors(group)[worker_id]
    # A kill takes a moment, in which the old process would still pass a health check.
    cut_short = actor.apply.remote(lambda runner: time.sleep(KILL_TIMEOUT_S))
    ray.kill(actor, no_restart=False)
    ray.wait([cut_short], timeout=KILL_TIMEOUT_S)
    mark_unhealthy(group, worker_id)


def mark_unhealthy(group: Any, worker_id: int) -> None:
    group._worker_manager.set_actor_state(worker_id, healthy=False)
