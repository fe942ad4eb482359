"""What can be known about a model without loading its weights."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from rllib_llm.errors import ModelError, first_line
from rllib_llm.modeling.files import ADAPTER_CONFIG, folder_in_force, pretrained, with_revision
from rllib_llm.modeling.text_names import has_other_modalities


@dataclass(frozen=True)
class ModelSpec:
    """How to build a policy. Most fields are the config keys of the same names."""

    model_id: str
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_target_modules: str | tuple[str, ...] = "all-linear"
    lora_adapter: str | None = None
    precision: str = "fp32"
    prefix_tree: bool = True
    activation_checkpointing: bool = False
    chat_template: str | None = None
    has_value_head: bool = False
    seed: int = 0
    cpu_kernels: bool = True
    compile_layers: bool = False
    image_processor_kwargs: dict[str, Any] | None = None
    quantization: str | None = None

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter)


@dataclass(frozen=True)
class ModelSource:
    """A model's config, tokenizer and end-of-sequence ids, read without its weights."""

    model_id: str
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    adapter: str | None = None

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


def base_model_of(model_id: str) -> str | None:
    """The base model, if `model_id` is the folder of a LoRA adapter."""
    file = Path(model_id) / ADAPTER_CONFIG
    if not file.is_file():
        return None
    try:
        settings = json.loads(file.read_bytes())
        base = settings["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise ModelError(
            f"{file} names no base model. Give that as model_id, and this folder as lora_adapter."
        )
    # Some trainers write their own name as the revision, so only a commit is believed.
    revision = str(settings.get("revision"))
    return with_revision(base, revision if re.fullmatch("[0-9a-f]{40}", revision) else None)


def inspect_model(model_id: str, adapter: str | None = None) -> ModelSource:
    """An adapter's own tokenizer, chat template and generation config replace the model's."""
    if model_id.startswith(("/", ".", "~")) and not Path(model_id).is_dir():
        raise ModelError(f"There is no model folder {model_id}. Check model_id.")
    try:
        config = pretrained(transformers.AutoConfig.from_pretrained, model_id)
        tokenizer = _tokenizer_in(model_id, config)
    except Exception as error:  # The hub client, JSON and tokenizers each have their own kinds.
        raise ModelError(
            f"Cannot open the model {model_id!r}: {first_line(error).rstrip('.')}. Give a folder "
            "written by save_pretrained or a Hugging Face id; a gated model needs `hf auth login`."
        ) from error
    config.name_or_path = model_id  # With the revision, for whoever loads more of its files.
    auto_class_for(config)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ModelError(f"{model_id!r} has no tokenizer. Save one beside the weights.")
    source = ModelSource(model_id, config, tokenizer, _eos_ids(model_id, config, tokenizer))
    return _with_files_of(adapter, source) if adapter else source


def auto_class_for(config: Any) -> Any:
    """What builds the checkpoint's own class. The causal class may leave a vision tower out."""
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError(
            f"{config.name_or_path!r} lets text attend to later text "
            "(use_bidirectional_attention). Choose a causal language model."
        )
    packing = getattr(config, "quantization_config", None)
    if isinstance(packing, dict) and packing.get("load_in_4bit"):
        # On some CPUs, the library's layers would pass no gradient on.
        raise ModelError(
            f"{config.name_or_path!r} was saved in bitsandbytes' 4 bits. Give the model that it "
            "was made from, and set quantization: nf4."
        )
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_declared = causal is not None and causal.__name__ in (config.architectures or ())
    if not config.is_encoder_decoder:
        if not is_declared and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if causal is not None:
            return transformers.AutoModelForCausalLM
    raise ModelError(
        f"{config.name_or_path!r} is a {config.model_type} model. "
        "Choose a decoder-only language model."
    )


def _with_files_of(adapter: str, source: ModelSource) -> ModelSource:
    try:
        with folder_in_force(source.model_id, adapter) as folder:
            tokenizer = _tokenizer_in(folder, source.config)
            eos_ids = _eos_ids(folder, source.config, tokenizer)
    except Exception as error:  # As for a model, there are many kinds.
        raise ModelError(f"Cannot open the adapter {adapter!r}: {first_line(error)}") from error
    if len(tokenizer) > max(len(source.tokenizer), source.config.get_text_config().vocab_size):
        raise ModelError(
            f"The adapter {adapter!r} has more tokens than {source.model_id!r} has embeddings. "
            "Merge it with peft, and give the result as model_id."
        )
    return replace(source, tokenizer=tokenizer, eos_ids=eos_ids, adapter=adapter)


def _tokenizer_in(folder: str, config: Any) -> Any:
    tokenizer = pretrained(transformers.AutoTokenizer.from_pretrained, folder)
    if has_other_modalities(config):  # Only a processor reads chat_template.json.
        settings, _ = pretrained(transformers.ProcessorMixin.get_processor_dict, folder)
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    return tokenizer


def _eos_ids(model_id: str, config: Any, tokenizer: Any) -> frozenset[int]:
    listed = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    try:
        listed.append(
            pretrained(transformers.GenerationConfig.from_pretrained, model_id).eos_token_id
        )
    except OSError:
        listed.append(None)  # A model need not have a generation config.
    lists = (ids if isinstance(ids, list) else [ids] for ids in listed if ids is not None)
    return frozenset(token_id for ids in lists for token_id in ids)
