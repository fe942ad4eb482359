"""Resolves the settings, once, into the frozen object that all the code below RLlib receives."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rllib_llm.config.batch_sizes import NAMES, BatchSizes, derive_batch_sizes
from rllib_llm.config.settings import DEFAULTS, Settings
from rllib_llm.engines.interface import Sampling
from rllib_llm.errors import ConfigError, did_you_mean
from rllib_llm.modeling.files import with_revision
from rllib_llm.modeling.source import ModelSpec, base_model_of
from rllib_llm.training.advantages import ESTIMATORS, Estimator
from rllib_llm.training.losses import POLICY_LOSSES, cross_entropy
from rllib_llm.training.memory import MOMENT_BYTES
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import StepSettings
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.schedule import learning_rate, peak_rate
from rllib_llm.user_code import is_reference, load_object

STALE_IMPORTANCE_CAP = 2.0
NARROWING_KEYS = ("top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ResolvedConfig(Settings):
    """Every setting under its own name, with each "auto" decided and each batch size derived.

    Users' functions stay as they were named, and properties look them up, because a process has
    to unpickle this object before it can unpack the files that define them.
    """

    # These keys have narrower types here than in `Settings`.
    engine: Literal["torch", "vllm"]
    precision: Literal["fp32", "bf16"]
    kl_estimator: Literal["k1", "k2", "k3"]
    overlong_buffer_tokens: int
    num_gpus_per_env_runner: float
    num_gpus_per_learner: float
    num_unique_prompts_per_iter: int
    generations_per_prompt: int
    global_train_batch_size: int
    num_batches_per_update: int

    model_spec: ModelSpec
    has_custom_estimator: bool
    can_evaluate: bool
    is_supervised: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # RLlib copies its config often, and this may hold a user's rows.

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(*(getattr(self, name) for name in NAMES))

    @property
    def has_critic(self) -> bool:
        return self.model_spec.has_value_head

    @property
    def sampler_is_exact(self) -> bool:
        """Whether the sampler's log-probs can stand in for a forward pass of the learner."""
        return not self.max_staleness and self.engine == "torch" and self.precision == "fp32"

    @property
    def shares_gpus(self) -> bool:
        """Whether the runners' GPUs are the learners' own."""
        return self.colocate and bool(self.num_gpus_per_learner and self.num_gpus_per_env_runner)

    @property
    def layout(self) -> ParallelLayout:
        is_sharded = self.sharding == "fsdp"
        return ParallelLayout(max(self.num_learners, 1), is_sharded, self.sequence_parallel_size)

    @property
    def leaves_checkpointing_open(self) -> bool:
        return self.activation_checkpointing is not False and not self.activation_checkpointing

    @property
    def moment_bytes_on_device(self) -> int:
        """For each trained weight, between steps. On a CPU there is nowhere to offload them."""
        return 0 if self.offload and self.num_gpus_per_learner else MOMENT_BYTES[self.optimizer]

    def changed(self, **values: Any) -> Self:
        """For keys from which nothing but the model's spec is derived."""
        in_spec = {key: values[key] for key in values.keys() & vars(self.model_spec).keys()}
        return replace(self, **values, model_spec=replace(self.model_spec, **in_spec))

    @property
    def estimator(self) -> Estimator:
        return _function("advantage", self.advantage, ESTIMATORS)

    @property
    def objective(self) -> Objective:
        if self.is_supervised:
            return Objective(policy_loss=cross_entropy)
        mask = self.importance_mask
        return Objective(
            policy_loss=_function("policy_loss", self.policy_loss, POLICY_LOSSES),
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            clip_dual=self.clip_dual,
            kl_coeff=0.0 if self.kl_in_reward else self.kl_coeff,
            kl_estimator=self.kl_estimator,
            entropy_coeff=self.entropy_coeff,
            importance_cap=self.importance_cap,
            importance_mask=(float(mask[0]), float(mask[1])) if mask else None,
            vf_loss_coeff=self.vf_loss_coeff if self.has_critic else 0.0,
            vf_clip_param=self.vf_clip_param,
            temperature=self.temperature,
        )

    def sampling(self, split: str) -> Sampling:
        prefix = "" if split == "train" else "eval_"
        keys = ("temperature", *NARROWING_KEYS)
        return Sampling(**{key: getattr(self, prefix + key) for key in keys})

    def planned_steps(self, num_rows: int | None) -> int | None:
        """`total_steps`, or else the optimiser steps up to the nearest limit on the run."""
        limits = self.eval_on_reaching or {}
        iterations = [limits["training_iteration"]] if "training_iteration" in limits else []
        if "epochs" in limits and num_rows:
            iterations.append(limits["epochs"] * num_rows / self.num_unique_prompts_per_iter)
        if self.total_steps or not iterations:
            return self.total_steps
        return max(math.ceil(min(iterations)), 1) * self.num_batches_per_update * self.num_epochs

    def step_settings(
        self, step: int, env_steps: int, total_steps: int | None = None
    ) -> StepSettings:
        """For the optimiser step that follows `step` earlier ones, and `env_steps` turns."""
        peak = peak_rate(self.lr, env_steps)
        floor = self.lr_min / peak if peak else 0.0
        warmup = self.lr_warmup_steps or math.ceil(self.lr_warmup_ratio * (total_steps or 0))
        end = total_steps if self.lr_decay_steps == "auto" else self.lr_decay_steps
        scale = learning_rate(step, 1.0, warmup, end, floor, self.lr_decay)
        betas = (float(self.adam_betas[0]), float(self.adam_betas[1]))
        return StepSettings(
            peak, self.vf_lr, self.weight_decay, self.grad_clip, betas, scale, self.adam_epsilon
        )


def resolve(
    given: Settings, *, has_gpu: bool, preset_advantage: Any, is_supervised: bool = False
) -> ResolvedConfig:
    """`preset_advantage` is the algorithm's default: a user's estimator gets values if it does."""
    _function("policy_loss", given.policy_loss, POLICY_LOSSES)
    is_custom = _function("advantage", given.advantage, ESTIMATORS) not in ESTIMATORS.values()
    has_critic = (preset_advantage if is_custom else given.advantage) in ("gae", ESTIMATORS["gae"])
    has_held_out_seeds = given.dataset is None and bool(given.eval_num_prompts)
    can_evaluate = given.eval_dataset is not None or has_held_out_seeds

    values = vars(given) | _placement(given, has_gpu)
    if is_supervised:  # A row is a group of one.
        values["generations_per_prompt"] = 1
    values |= derive_batch_sizes(*(values[name] for name in NAMES))._asdict()
    automatic = {
        "precision": "bf16" if values["num_gpus_per_learner"] else "fp32",
        "kl_estimator": "k1" if given.kl_in_reward else "k3",
        "overlong_buffer_tokens": given.max_response_tokens // 5,
    }
    values |= {key: value for key, value in automatic.items() if values[key] == "auto"}
    values["seed"] = int(given.seed)
    if given.max_staleness and not given.importance_cap:
        values["importance_cap"] = STALE_IMPORTANCE_CAP
    if given.quantization and given.activation_checkpointing is not False:
        values["activation_checkpointing"] = True  # Activations would dwarf the packed weights.
    if not can_evaluate:
        values["evaluation_interval"] = None
    return ResolvedConfig(
        **values,
        model_spec=_model_spec(given, values, has_critic),
        has_custom_estimator=is_custom,
        can_evaluate=can_evaluate,
        is_supervised=is_supervised,
    )


def narrowing_keys(given: Settings) -> list[str]:
    """Those in use by which training samples from something else than the tempered policy."""
    return [key for key in NARROWING_KEYS if getattr(given, key) != DEFAULTS[key]]


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def _placement(given: Settings, has_gpu: bool) -> dict[str, Any]:
    """The engine, the number of runners, and the GPUs of each runner and learner."""
    learner_gpus, runner_gpus = given.num_gpus_per_learner, given.num_gpus_per_env_runner
    if learner_gpus == "auto":
        learner_gpus = int(has_gpu)
    if runner_gpus == "auto":
        runner_gpus = int(has_gpu) * given.tensor_parallel_size
    engine = given.engine
    if engine == "auto":
        needs_torch = narrowing_keys(given) or given.quantization
        engine = "vllm" if runner_gpus and not needs_torch and has_vllm() else "torch"
    # vLLM needs a process of its own, so by default it gets one beside each learner.
    is_paired = not given.num_env_runners and (engine == "vllm" or given.colocate)
    colocate = given.colocate or bool(is_paired and learner_gpus)
    learners_per_runner = given.tensor_parallel_size if colocate else 1
    paired_runners = max(given.num_learners // learners_per_runner, 1)
    if colocate and learner_gpus and runner_gpus:
        learner_gpus, runner_gpus = 1, given.tensor_parallel_size
    return {
        "engine": engine,
        "colocate": colocate,
        "num_env_runners": paired_runners if is_paired else given.num_env_runners,
        "num_gpus_per_learner": learner_gpus,
        "num_gpus_per_env_runner": runner_gpus,
    }


def _model_spec(given: Settings, decided: Mapping[str, Any], has_value_head: bool) -> ModelSpec:
    base, targets = base_model_of(given.model_id), given.lora_target_modules
    return ModelSpec(
        with_revision(base or given.model_id, given.model_revision),
        lora_rank=given.lora_rank,
        lora_alpha=given.lora_alpha,
        lora_target_modules=targets if isinstance(targets, str) else tuple(targets),
        lora_adapter=given.model_id if base else given.lora_adapter,
        precision=decided["precision"],
        prefix_tree=given.prefix_tree,
        activation_checkpointing=bool(decided["activation_checkpointing"]),
        chat_template=given.chat_template,
        has_value_head=has_value_head,
        seed=int(given.seed),
        cpu_kernels=given.cpu_kernels,
        compile_layers=given.torch_compile_learner,
        image_processor_kwargs=given.image_processor_kwargs,
        quantization=given.quantization,
    )


def _function(key: str, value: Any, named: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    found = load_object(value) if is_reference(value) else value
    if callable(found):
        return found
    if not isinstance(found, str) or found not in named:
        raise ConfigError(
            f"There is no {key} {value!r}.{did_you_mean(value, named)} "
            f"Use one of {', '.join(named)}, a function, or file.py:function."
        )
    return named[found]
