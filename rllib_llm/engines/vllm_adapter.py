"""A policy's adapter in the form that vLLM takes, which is a folder."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rllib_llm.errors import ConfigError, ModelError
from rllib_llm.modeling.files import stored_shards
from rllib_llm.modeling.loading import beyond_the_text, empty_model
from rllib_llm.modeling.lora import PLAIN_INITS, add_lora, base_weights_in, expert_stacks
from rllib_llm.modeling.picture_processor import PictureProcessor
from rllib_llm.modeling.source import ModelSpec

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmAdapter:
    """What vLLM must know of an adapter before it starts, and the folder for each version."""

    def __init__(self, spec: ModelSpec, model_config: Any, with_pictures: bool = True):
        if adapter := spec.lora_adapter:
            _refuse_variants(adapter)
            _refuse_other_base_weights(adapter, spec.model_id)
        model = empty_model(model_config)
        with torch.device("meta"):
            # Only now does peft settle the targets, and double the rank of fused experts.
            self._config = add_lora(model, spec).active_peft_config
        if adapter and with_pictures:
            _refuse_other_vision(adapter, model, spec)
        adapted = {name.rpartition(".")[2] for name in expert_stacks(model) if "base_layer" in name}
        self.is_on_experts = bool(adapted)
        if adapted and adapted != {"gate_up_proj", "down_proj"}:
            raise ConfigError(
                "vLLM takes an adapter on stacked experts only for gate_up_proj and down_proj "
                f"together, and this one is on {' and '.join(sorted(adapted))}. "
                "Leave the experts out of lora_target_modules, or use engine: torch."
            )

    def engine_options(self) -> dict[str, Any]:
        largest = max([self._config.r, *self._config.rank_pattern.values()])
        rank = next((rank for rank in RANKS if rank >= largest), largest)
        options = {"enable_lora": True, "max_lora_rank": rank}
        return options | ({"enable_mixed_moe_lora_format": True} if self.is_on_experts else {})

    def write(self, chunks: Iterable[Mapping[str, Tensor]], folder: Path) -> None:
        weights = {
            f"base_model.{name.replace('.default.', '.').removesuffix('.default')}": weight
            for chunk in chunks
            for name, weight in chunk.items()
            if name.startswith("model.")
        }
        layers = {name.rpartition(".lora_")[0].rpartition(".")[2] for name in weights}
        self._config.target_modules = sorted(layers)
        self._config.save_pretrained(folder)
        safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")


def _refuse_variants(adapter: str) -> None:
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if type(config) is not peft.LoraConfig:
        raise _refusal(adapter, f"is a {type(config).__name__}")
    if config.init_lora_weights not in PLAIN_INITS:
        raise _refusal(adapter, f"has init_lora_weights: {config.init_lora_weights}")
    for field in dataclasses.fields(config):
        if field.metadata.get("is_lora_variant") and getattr(config, field.name):
            raise _refusal(adapter, f"has {field.name}")


def _refuse_other_vision(adapter: str, model: Any, spec: ModelSpec) -> None:
    """vLLM would read pictures with the base model's tower and processor."""
    others = beyond_the_text(model)
    for name, weight in model.named_parameters():
        if ".lora_" in name and weight in others:
            raise _refusal(adapter, f"is also on {name.partition('.lora_')[0]}")
    with contextlib.suppress(ModelError):  # The first picture raises it again.
        base, own = (
            PictureProcessor(model.config, spec.image_processor_kwargs, folder).image_settings
            for folder in (None, adapter)
        )
        if own != base:
            raise _refusal(adapter, "brings its own image processor")


def _refuse_other_base_weights(adapter: str, model_id: str) -> None:
    """vLLM would go on with the base model's. peft also saves embeddings that did not change."""
    for name, weight in base_weights_in(adapter).items():
        stored = (tensor for shard in stored_shards(model_id) for tensor in shard.values())
        alike = (tensor for tensor in stored if tensor.shape == weight.shape)
        if not any(torch.equal(tensor.to(weight.dtype), weight) for tensor in alike):
            raise _refusal(adapter, f"brings its own {name}")


def _refusal(adapter: str, cause: str) -> ConfigError:
    return ConfigError(
        f"The adapter {adapter!r} {cause}, which vLLM cannot take. "
        "Use engine: torch, or merge it with peft and give the result as model_id."
    )
