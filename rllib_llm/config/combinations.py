"""Refuses settings that are each in range, but make no sense together."""

import itertools
from collections.abc import Iterator

from rllib_llm.config.resolved import ResolvedConfig, has_vllm, narrowing_keys
from rllib_llm.config.settings import DEFAULTS, Settings
from rllib_llm.config.supervised import SELECTION_KEYS
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.low_bit import require_bitsandbytes
from rllib_llm.training.advantages import GROUP_ESTIMATORS

VLLM_OPTIONS_WE_SET = (
    "model",
    "dtype",
    "tensor_parallel_size",
    "logprobs_mode",
    "generation_config",
    "skip_tokenizer_init",
    "weight_transfer_config",
    "worker_extension_cls",
)


def check_combinations(given: Settings, resolved: ResolvedConfig) -> None:
    """Each check yields its problems, and the first one is raised."""
    objective = _supervised if resolved.is_supervised else _objective
    checks = [_task, _quantization, objective, _optimiser, _schedule]
    checks += [_scale, _native_transfer, _engine]
    for problem in itertools.chain.from_iterable(check(given, resolved) for check in checks):
        raise ConfigError(problem)


def check_engine_is_installed(resolved: ResolvedConfig) -> None:
    """Apart from the other checks, which also hold for a config that will run elsewhere."""
    if resolved.engine == "vllm" and not has_vllm():
        raise ConfigError("vLLM is not installed. Install the vllm extra, or use engine: torch.")
    if resolved.quantization:
        require_bitsandbytes(f"quantization: {resolved.quantization}")
    if resolved.optimizer == "adamw_8bit":
        require_bitsandbytes("optimizer: adamw_8bit")


def _task(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if not given.model_id:
        yield "No model is set. Set model_id to a Hugging Face id or a folder."
    if given.dataset is None and given.env is None:
        remedy = "dataset, or env" if given.agent is None else "dataset to the agent's rows"
        remedy = "dataset" if resolved.is_supervised else remedy
        yield f"There is nothing to train on. Set {remedy}."
    if given.lora_adapter and given.lora_rank:
        yield "lora_adapter brings its own rank. Remove lora_rank."
    if given.lora_adapter and given.lora_adapter != resolved.model_spec.lora_adapter:
        yield "model_id is an adapter already. Give its base model, or remove lora_adapter."
    if given.stop_strings and not all(given.stop_strings):
        yield "An empty stop string would end every reply at once. Remove it from stop_strings."
    if given.eval_generations_per_prompt > 1 and given.eval_temperature == 0:
        yield (
            "Greedy evaluation would give the same reply eval_generations_per_prompt times. "
            "Set eval_temperature above 0."
        )


def _quantization(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if not given.quantization:
        return
    name = f"quantization {given.quantization}"
    if not resolved.model_spec.uses_lora:
        yield f"{name} freezes the model's weights, so only an adapter can learn. Set lora_rank."
    if given.sharding == "fsdp":
        yield f"{name} keeps the packed model whole on each learner. Use sharding: ddp."
    if resolved.engine == "vllm":
        yield f"Under {name}, vLLM would sample from other weights. Use engine: torch."


def _supervised(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if given.loss_aggregation == "constant":
        yield "Under SFT, loss_aggregation must be token_mean or sequence_mean."


def _objective(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    for key in SELECTION_KEYS:
        if getattr(given, key) != DEFAULTS[key]:
            yield f"{key} chooses the episodes that SFT learns from. Remove it, or use run: SFT."
    if resolved.generations_per_prompt == 1:
        if given.advantage in GROUP_ESTIMATORS:
            yield (
                f"advantage {given.advantage} compares the samples of a prompt, and needs two. "
                "Raise generations_per_prompt, or use reinforce_plus_plus or TextPPO."
            )
        if given.dynamic_sampling:
            yield "A group of one always ties. For dynamic_sampling, raise generations_per_prompt."
    if given.kl_estimator == "k1" and not given.kl_in_reward:
        yield "k1 has no expected gradient in the loss. Use k2 or k3, or set kl_in_reward."
    if given.advantage in (*GROUP_ESTIMATORS, "distillation") and given.gamma != 1:
        yield f"advantage {given.advantage} does not discount. Remove gamma."
    if given.lambda_ != 1 and not resolved.has_critic:
        yield "lambda is GAE's, and this advantage has no critic. Remove it, or use TextPPO."
    if given.clip_dual is not None and given.policy_loss == "cispo":
        yield "cispo bounds its weights by clip_high alone. Set clip_dual to null."
    mask = given.importance_mask
    if mask is not None and not (len(mask) == 2 and 0 <= mask[0] < 1 < mask[1]):
        yield (
            f"importance_mask is {list(mask)}, but must be [low, high] with low from 0 to below 1 "
            "and high above 1, such as [0.5, 5]."
        )
    if given.advantage == "distillation":
        if not given.teacher_model_id:
            yield "advantage distillation needs a teacher. Set teacher_model_id."
        if given.dynamic_sampling or resolved.overlong_buffer_tokens or given.kl_in_reward:
            yield (
                "advantage distillation reads no reward, so dynamic_sampling, kl_in_reward and "
                "overlong_buffer_tokens have nothing to act on. Turn them off."
            )
    elif given.teacher_model_id and not resolved.has_custom_estimator:
        yield (
            f"advantage {given.advantage} would ignore the teacher. Set advantage to distillation."
        )
    if resolved.overlong_buffer_tokens > given.max_response_tokens:
        yield "overlong_buffer_tokens is a part of max_response_tokens, and must not exceed it."


def _optimiser(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if len(given.adam_betas) != 2 or not all(0 <= beta < 1 for beta in given.adam_betas):
        yield "adam_betas must be two numbers from 0 to below 1, such as [0.9, 0.999]."
    if not isinstance(given.lr, list | tuple):
        if given.lr_min > given.lr:
            yield f"lr_min ({given.lr_min}) is above lr ({given.lr}). Lower it."
    elif given.lr_warmup_steps or given.lr_warmup_ratio or given.lr_decay_steps:
        yield "lr is a schedule already. Remove the warm-up and lr_decay_steps."
    elif (
        not given.lr
        or any(len(point) != 2 or point[1] < 0 for point in given.lr)
        or given.lr[0][0] != 0
        or any(a[0] >= b[0] for a, b in itertools.pairwise(given.lr))
    ):
        yield "A schedule for lr is [env steps, rate] pairs that start at step 0 and go up."


def _schedule(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if isinstance(given.lr_decay_steps, int) and given.lr_decay_steps <= given.lr_warmup_steps:
        yield "lr_decay_steps counts from the start, so it must exceed lr_warmup_steps."
    if given.lr_min and given.lr_decay_steps is None:
        yield "lr_min is the floor of the decay. Set lr_decay_steps, or remove lr_min."
    if given.lr_decay != "cosine" and given.lr_decay_steps is None:
        yield "lr_decay is only the decay's shape. Set lr_decay_steps to a step, or to auto."
    if given.lr_warmup_steps and given.lr_warmup_ratio:
        yield "lr_warmup_steps and lr_warmup_ratio both set the warm-up. Remove one."
    needs_length = given.lr_warmup_ratio or given.lr_decay_steps == "auto"
    if needs_length and not resolved.planned_steps(num_rows=int(given.dataset is not None)):
        yield (
            "lr_warmup_ratio and lr_decay_steps: auto need the run's length. Set total_steps, "
            "or give the experiment a stop on training_iteration or epochs."
        )


def _scale(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if given.streaming and not (given.max_staleness and given.num_env_runners):
        yield (
            "Under streaming, runners go on sampling while the weights change. "
            "Set max_staleness and num_env_runners to 1 or more."
        )
    if given.max_staleness and not given.num_env_runners:
        yield "Generation can overlap with training only in an actor. Set num_env_runners."
    if given.sharding == "fsdp" and given.num_learners < 2:
        yield "sharding fsdp splits the model between learners. Set num_learners to 2 or more."
    learners = max(given.num_learners, 1)
    if learners % given.sequence_parallel_size:
        sizes = ", ".join(str(size) for size in range(1, learners + 1) if learners % size == 0)
        yield (
            f"sequence_parallel_size is {given.sequence_parallel_size}, but must divide the number "
            f"of learners, which is {learners}. Change num_learners, or use one of: {sizes}."
        )
    samples_here = not (resolved.num_env_runners or resolved.is_supervised)
    if given.num_learners and resolved.num_gpus_per_learner and samples_here:
        yield "With learners on GPUs, this process would sample on a CPU. Set num_env_runners."
    if resolved.colocate:
        size = given.tensor_parallel_size
        if learners % size:
            yield (
                f"Under colocate, each vLLM shares the GPUs of {size} learners. Set num_learners "
                "to a multiple of tensor_parallel_size, or give vLLM its own with num_env_runners."
            )
        if resolved.num_env_runners != learners // size:
            yield "colocate pairs each learner with one runner. Remove num_env_runners."
        if given.max_staleness:
            yield "Under colocate, sampling and training take turns. Remove it or max_staleness."


def _native_transfer(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if given.weight_transfer != "native":
        return
    gpus = min(resolved.num_gpus_per_learner, resolved.num_gpus_per_env_runner)
    obstacles = {
        "is vLLM's own, and the engine is torch": resolved.engine != "vllm",
        "cannot carry a LoRA adapter": resolved.model_spec.uses_lora,
        "needs idle runners, which max_staleness keeps busy": given.max_staleness,
        "needs a whole GPU for each learner and each runner": gpus < 1,
        "needs colocate or num_learners, or Ray may put vLLM on this process's GPU": not (
            resolved.colocate or given.num_learners
        ),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            yield f"weight_transfer native {obstacle}. Use object_store."


def _engine(given: Settings, resolved: ResolvedConfig) -> Iterator[str]:
    if resolved.engine == "vllm":
        for key in narrowing_keys(given) if given.temperature != 1 else ():
            yield (
                f"{key} changes vLLM's log-probs unless temperature is 1. "
                "Remove either, or use engine: torch."
            )
        if taken := set(given.engine_kwargs or ()) & set(VLLM_OPTIONS_WE_SET):
            yield f"vLLM's {min(taken)} follows from other settings. Remove it from engine_kwargs."
        return
    if given.tensor_parallel_size > 1:
        yield "Only vLLM has tensor parallelism. Set engine to vllm."
    if unknown := set(given.engine_kwargs or ()) - {"max_sequences", "max_cached_tokens"}:
        yield (
            f"The torch engine has no option {min(unknown)!r}. "
            "Its engine_kwargs are max_sequences and max_cached_tokens."
        )
    if not all(isinstance(v, int) and v > 0 for v in (given.engine_kwargs or {}).values()):
        yield "The torch engine's engine_kwargs must be whole numbers above 0."
