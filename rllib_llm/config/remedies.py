"""The settings that save memory, in the order in which to try them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rllib_llm.config.combinations import check_combinations
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import UserError
from rllib_llm.modeling.shapes import attention_shapes

Change = dict[str, Any]
USUAL_LORA_RANK = 16


def last_resort(config: ResolvedConfig) -> str:
    limit = "max_episode_tokens" if config.is_supervised else "max_response_tokens"
    return f"more learners under sharding: fsdp, a lower {limit}, or a smaller model"


def learner_remedies(config: ResolvedConfig, model: Any, longest: int) -> Iterator[Change]:
    """Those that keep the gradient come first. `model` is the model's config."""
    budget, spec = config.max_tokens_per_micro_batch, config.model_spec
    split = 2 * config.sequence_parallel_size
    heads = [shape.heads for shape in attention_shapes(model)]
    can_split = config.prefix_tree and heads and not any(count % split for count in heads)
    candidates = [
        ("max_tokens_per_micro_batch", max((budget or 0) // 2, longest), (budget or 0) > longest),
        ("activation_checkpointing", True, not spec.activation_checkpointing),
        ("max_tokens_per_micro_batch", longest, budget is None),
        ("sharding", "fsdp", config.sharding != "fsdp"),
        ("sequence_parallel_size", split, can_split),
        ("offload", True, config.num_gpus_per_learner and not config.offload),
        ("optimizer", "adamw_8bit", config.optimizer == "adamw" and not spec.uses_lora),
        ("lora_rank", USUAL_LORA_RANK, not spec.uses_lora),
        ("quantization", "nf4", spec.uses_lora and not spec.quantization),
    ]
    changes = ({key: value} for key, value, applies in candidates if applies)
    return (change for change in changes if _is_allowed(config.changed(**change)))


def sampler_remedy(config: ResolvedConfig) -> str:
    """For a sampler that runs out of memory beside its cache."""
    options = config.engine_kwargs or {}
    key = "max_num_seqs" if config.engine == "vllm" else "max_sequences"
    fewer = f"engine_kwargs: {{{key}: {max(options.get(key, 256) // 2, 1)}}}"
    if config.engine == "vllm":
        return f"a lower gpu_memory_utilization in engine_kwargs, or {fewer}"
    return f"{fewer}, and then a lower max_cached_tokens there"


def cache_remedy(config: ResolvedConfig) -> str:
    """For a vLLM that has too little room for its weights and one sequence."""
    options = config.engine_kwargs or {}
    if own := sorted(options.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}):
        return f"a higher {own[-1]} in engine_kwargs, or none"
    ways = [f"tensor_parallel_size: {2 * config.tensor_parallel_size}"]
    if config.shares_gpus:
        ways = ways if config.layout.world_size % (2 * config.tensor_parallel_size) == 0 else []
        ways += ["sharding: fsdp"] * (config.num_learners > 1 and config.sharding != "fsdp")
        ways += ["offload: true"] * (not config.offload and not config.model_spec.uses_lora)
    return ", ".join([*ways, "a lower max_episode_tokens, or a smaller model"])


def host_remedy(config: ResolvedConfig, has_loaded: bool) -> str:
    """For the host of learners that compute on GPUs."""
    if config.offload and has_loaded:
        return "offload: false" + ", or optimizer: adamw_8bit" * (config.optimizer == "adamw")
    if config.num_learners > 1 and config.sharding != "fsdp" and not has_loaded:
        return "sharding: fsdp, under which each learner loads only its shard"
    if not has_loaded or config.is_supervised:
        return "fewer learners and runners on each node, or a smaller model"
    fewer = max(config.num_unique_prompts_per_iter // 2, 1)
    return f"num_unique_prompts_per_iter: {fewer}, or fewer learners and runners on each node"


def as_text(change: Mapping[str, Any]) -> str:
    """As an experiment file has it."""
    return ", ".join(f"{key}: {json.dumps(value)}" for key, value in change.items()).replace(
        '"', ""
    )


def _is_allowed(config: ResolvedConfig) -> bool:
    try:
        check_combinations(config, config)
    except UserError:
        return False
    return True
