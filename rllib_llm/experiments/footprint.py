"""Estimates a run's memory and disk from the model's shapes. docs/scaling.md has the arithmetic."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from rllib_llm.algorithms.colocation import vllm_share
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.modeling.files import pretrained
from rllib_llm.modeling.loading import empty_model
from rllib_llm.modeling.logprobs import CPU_LOGITS_PER_CHUNK, FUSED_MEMORY_SHARE
from rllib_llm.modeling.lora import add_lora
from rllib_llm.task.task import Task
from rllib_llm.training.budget import activation_bytes, default_budget, tokens_that_fit

ROWS_MEASURED = 100
ASSUMED_GPU_BYTES = 80 * 10**9


@dataclass(frozen=True)
class Footprint:
    """The memory and the disk that a run is expected to need."""

    memory: dict[str, float]
    """Bytes on one learner's device, by use."""
    tokens: int
    """In the largest micro-batch."""
    checkpoint_bytes: float
    model_bytes: float
    vllm_weights: float
    """Bytes on each of vLLM's GPUs."""
    vllm_room: float
    """What a learner leaves to a vLLM that shares its GPU."""


def estimate_footprint(config: ResolvedConfig, task: Task) -> Footprint:
    spec, shape = config.model_spec, task.source.config.get_text_config()
    model = empty_model(task.source.config)
    size = _count(model, only_trained=False)
    if spec.lora_rank:
        with torch.device("meta"):
            add_lora(model, spec)
    trained = 0 if spec.lora_adapter else _count(model, only_trained=True)
    item = 2 if config.precision == "bf16" else 4
    shards = config.layout.shard_size

    memory = {
        "weights": (4 * trained + item * size * spec.uses_lora) / shards,
        "gradients": 4 * trained / shards,
        "optimiser": 8 * trained / shards,
    }
    if item == 2 and not spec.uses_lora and not spec.activation_checkpointing:
        memory["bf16 copies"] = 2 * size
    if config.num_learners > 1 and shards == 1:
        memory["DDP's buckets"] = 4 * trained
    offloads_models = config.offload and shards == 1
    if not offloads_models and config.kl_coeff and not spec.uses_lora:
        memory["reference"] = item * size / shards
    if not offloads_models and config.teacher_model_id:
        teacher = empty_model(
            pretrained(transformers.AutoConfig.from_pretrained, config.teacher_model_id)
        )
        memory["teacher"] = item * _count(teacher, only_trained=False) / shards
    tokens = _tokens_in_a_micro_batch(config, task, other_bytes=sum(memory.values()))
    memory["activations"] = tokens * activation_bytes(task.source.config, spec)
    memory["logits"] = 3 * 4 * min(CPU_LOGITS_PER_CHUNK, tokens * shape.vocab_size)
    if config.num_gpus_per_learner:  # The logits and their gradient are kept, up to a limit.
        limit = FUSED_MEMORY_SHARE * _gpu_bytes()
        memory["logits"] = min(2 * item * tokens * shape.vocab_size, limit)
    freed = ["gradients", "activations", "logits", "bf16 copies", *["optimiser"] * config.offload]
    kept = sum(amount for use, amount in memory.items() if use not in freed)
    return Footprint(
        memory,
        tokens,
        checkpoint_bytes=12 * trained,
        model_bytes=4 * size,
        vllm_weights=item * size / config.tensor_parallel_size,
        vllm_room=vllm_share(_gpu_bytes() - kept, _gpu_bytes()) * _gpu_bytes(),
    )


def _tokens_in_a_micro_batch(config: ResolvedConfig, task: Task, other_bytes: float) -> int:
    longest, share = _longest_sequence(task), config.num_gpus_per_learner
    left, model = share * _gpu_bytes() - other_bytes, (task.source.config, config.model_spec)
    gpu_tokens = tokens_that_fit(left, _gpu_bytes(), *model) if share else None
    default = default_budget(longest, gpu_tokens, config.prefix_tree)
    return max(config.max_tokens_per_micro_batch or default, longest)


def _gpu_bytes() -> int:
    has_gpu = torch.cuda.is_available()
    return torch.cuda.get_device_properties(0).total_memory if has_gpu else ASSUMED_GPU_BYTES


def _count(model: Any, only_trained: bool) -> int:
    return sum(w.numel() for w in model.parameters() if w.requires_grad or not only_trained)


def _longest_sequence(task: Task) -> int:
    limits = task.spec.limits
    if limits.max_turns > 1 or "train" not in task.lengths:
        return limits.max_episode_tokens
    prompt = min(task.lengths["train"].longest(ROWS_MEASURED), limits.max_prompt_tokens)
    return min(prompt + limits.max_response_tokens, limits.max_episode_tokens)
