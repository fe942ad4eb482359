"""Scores a model or a run on held-out prompts."""

from collections.abc import Sequence
from typing import Any

import safetensors.torch

from rllib_llm.algorithms.config import TextAlgorithmConfig
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.grpo import GRPO
from rllib_llm.algorithms.sample_request import SampleRequest, Weights
from rllib_llm.checkpoint.format import MANIFEST, Checkpoint
from rllib_llm.checkpoint.history import PREFIX, find_checkpoint
from rllib_llm.checkpoint.model_folder import has_model
from rllib_llm.checkpoint.renaming import named_for
from rllib_llm.checkpoint.state import saved_config
from rllib_llm.config.combinations import check_engine_is_installed
from rllib_llm.config.settings import SETTINGS
from rllib_llm.config.supervised import SELECTION_KEYS
from rllib_llm.errors import ConfigError
from rllib_llm.experiments.files import load_experiments, parse_assignment
from rllib_llm.experiments.folders import RECORD
from rllib_llm.experiments.prepared import prepare
from rllib_llm.rewards.trainer_state import TrainerState
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.storage import Folder
from rllib_llm.task.task import Task
from rllib_llm.training.metrics import Metrics
from rllib_llm.trajectory import Group

_KEPT = [
    key
    for key, field in SETTINGS.items()
    if field.metadata["group"] in ("policy", "task", "generation", "evaluation")
    and key not in ("engine", "engine_kwargs", "teacher_model_id", "model_revision")
]
_KEYS_OF_ROWS = ("dataset", "eval_dataset", "prompt_key", "answer_key", *SELECTION_KEYS)
_MODEL_KEYS = ("model_id", "lora_rank", "lora_alpha", "lora_target_modules", "lora_adapter")


def score_model(
    model: str, task_file: str | None, assignments: Sequence[str]
) -> tuple[Metrics, list[str]]:
    """The metrics, and what a person should know about them."""
    checkpoint = _checkpoint_of(model)
    values = saved_config(checkpoint) if checkpoint else {}
    given = dict(map(parse_assignment, assignments))
    is_supervised = bool(checkpoint and checkpoint.manifest.get("is_supervised"))
    if is_supervised:  # Its rows hold replies, and it has no reward.
        values = {key: value for key, value in values.items() if key not in _KEYS_OF_ROWS}
        if not task_file and not given.keys() & {"dataset", "eval_dataset", "env"}:
            raise ConfigError(
                "An SFT run has no task to be scored on; its results have evaluation/loss. "
                "Give --dataset and --reward, or --task."
            )
    if task_file:
        prepared = prepare(load_experiments(task_file)[0])
        if not prepared.is_ours:
            raise ConfigError(f"{task_file} is not a task for a language model.")
        if prepared.variants[0].is_supervised:
            raise ConfigError(f"{task_file} is for SFT, which has no reward to score a model by.")
        values = prepared.variants[0].to_dict()
    values = {key: values[key] for key in [*_KEPT, "seed"] if key in values}
    defaults = {key: SETTINGS[key].default for key in _MODEL_KEYS} | {"model_id": model}
    own = checkpoint.manifest["model"] if checkpoint else defaults
    values |= {key: own[key] for key in _MODEL_KEYS}
    if checkpoint and not task_file and not is_supervised:
        _check_task_is_whole(checkpoint, given)
    config = _evaluation_config(values, given)
    check_engine_is_installed(config.resolved)
    task = Task(config.resolved)
    groups = play_here(config, task, "evaluation", task.held_out_prompts(), checkpoint)
    remarks = [f"note: {note}" for note in task.notes]
    failures = (
        f"warning: {group.row.location} failed: {episode.error}"
        for group in groups
        for episode in group.episodes
        if episode.error
    )
    remarks += list(failures)[:1]
    return task.held_out_metrics(groups), remarks


def sampling_config(config: TextAlgorithmConfig) -> TextAlgorithmConfig:
    """The part of a run's config that plays its episodes, for the torch engine in this process."""
    values = config.to_dict()
    kept = {key: values[key] for key in [*_KEPT, "seed", "model_revision"] if key in values}
    return TextAlgorithmConfig.for_algorithm(GRPO, kept | {"engine": "torch"})


def play_here(
    config: TextAlgorithmConfig,
    task: Task,
    split: str,
    prompts: list[GroupRequest],
    checkpoint: Checkpoint | None = None,
) -> list[Group]:
    """In this process alone, without a cluster or a learner."""
    state = TrainerState(max_steps=1)  # There is no run, but a grader may divide by its length.
    request = SampleRequest.of(config.resolved, task.spec, split, prompts, Weights(), state)
    runner = TextEnvRunner(config=config)
    try:
        runner.open_task(task.spec)
        runner.make_module(on_gpu=bool(config.resolved.num_gpus_per_env_runner))
        if checkpoint:
            chunks = named_for(task.source.config, checkpoint).chunks("weights")
            runner.load_weights(map(safetensors.torch.load, chunks))
        return runner.sample(request)
    finally:
        runner.stop()


def _check_task_is_whole(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    lost = set(checkpoint.manifest["python_only_keys"]) & set(_KEPT) - {"dataset", *given}
    if "eval_reward" in given or checkpoint.manifest["config"].get("eval_reward"):
        lost.discard("reward")
    lost -= {f"eval_{key}" for key in given}
    if lost:
        raise ConfigError(
            f"This run's {', '.join(sorted(lost))} came from Python, and was not saved as text. "
            "Give --task, or name each with --set KEY=file.py:name."
        )


def _checkpoint_of(model: str) -> Checkpoint | None:
    folder = Folder.at(model)
    if not folder.is_folder or has_model(folder):
        return None
    is_run = any(n in (MANIFEST, RECORD) or n.startswith(PREFIX) for n in folder.names())
    is_tune_folder = any(name.startswith("experiment_state") for name in folder.names())
    return find_checkpoint(model) if is_run or is_tune_folder else None


def _evaluation_config(values: dict[str, Any], given: dict[str, Any]) -> TextAlgorithmConfig:
    if "dataset" in given:
        given.setdefault("eval_dataset", given["dataset"])
    if "reward" in given:
        values |= {"eval_reward": None, "reward_weights": None}
    values |= given
    if values.get("eval_generations_per_prompt", 1) != 1 and not values.get("eval_temperature"):
        values["eval_temperature"] = given.get("eval_temperature", 1.0)
    if values.get("eval_reward") is not None:
        values |= {"reward": values["eval_reward"], "reward_weights": None}
    if values.get("eval_dataset") is None and values.get("env") is None:
        raise ConfigError("There is nothing to score it on. Give --dataset, or --task.")
    values["dataset"] = values.get("eval_dataset")  # The training data need not be at hand.
    return TextAlgorithmConfig.for_algorithm(GRPO, values | {"engine": "torch"})
