"""Writes trained weights as a folder that `from_pretrained` and vLLM load."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import transformers
from torch import Tensor

from rllib_llm.errors import ConfigError
from rllib_llm.modeling.loading import add_lora, load_model
from rllib_llm.modeling.source import ModelSpec


def export_model(
    spec: ModelSpec, weights: Iterable[Mapping[str, Tensor]], folder: Path, merge_lora: bool
) -> None:
    """Applies chunks of a policy's trainable weights to a fresh copy of the model.

    The copy keeps merging away from the model in training, whose base weights must not drift.
    """
    if not merge_lora and not spec.uses_lora:
        raise ConfigError("There is no adapter to export: this run trains all weights.")
    model = load_model(spec.model_id)
    wrapper = add_lora(model, spec) if spec.uses_lora else None
    parameters = dict(model.named_parameters(prefix="model"))
    with torch.no_grad():
        for chunk in weights:
            for name, weight in chunk.items():
                if not name.startswith("value_head."):
                    parameters[name].copy_(weight)
    if wrapper is not None:
        model = wrapper.merge_and_unload() if merge_lora else wrapper
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(spec.model_id).save_pretrained(folder)
