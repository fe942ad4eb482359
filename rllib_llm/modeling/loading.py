"""Builds a policy from a model on disk or on the hub."""

import copy
import functools
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from transformers.modeling_layers import GradientCheckpointingLayer

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.errors import ModelError, UserError, first_line
from rllib_llm.modeling.compiling import compiled_where_it_pays
from rllib_llm.modeling.experts import autocast_experts
from rllib_llm.modeling.files import pretrained
from rllib_llm.modeling.long_rope import encode_row_by_row
from rllib_llm.modeling.lora import add_lora, base_weights_in
from rllib_llm.modeling.nf4_loading import load_in_nf4
from rllib_llm.modeling.picture_probe import PictureProbe
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.piecewise import Keep, keeping, own_shard, swap_in_stand_ins
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.probe import head_is_separable, switch_to_tree_attention
from rllib_llm.modeling.recomputing import set_recomputing
from rllib_llm.modeling.source import ModelSpec, auto_class_for
from rllib_llm.modeling.text_names import has_other_modalities
from rllib_llm.modeling.vision import Vision


def load_policy(
    spec: ModelSpec,
    *,
    trainable: bool = True,
    bound_for: torch.device | str = "cpu",
    mesh: DeviceMesh | None = None,
) -> Policy:
    """Loads onto the CPU, with dropout off. The caller moves or shards it to `bound_for`.

    With the `mesh` that it will be sharded over, only this learner's part is kept. What is trained
    stays in fp32, so that small updates count.
    """
    is_halved = spec.precision == "bf16" and (spec.uses_lora or not trainable)
    model = _load_base(spec, mesh, is_halved)
    shards = swap_in_stand_ins(model)
    separable = head_is_separable(model)
    vision = Vision(model, spec)
    if not spec.prefix_tree:
        plain_reason: str | None = "prefix_tree is off"
    elif not separable:
        plain_reason = "its output head cannot be run apart"
    else:
        pictures = PictureProbe(model, vision)
        plain_reason = switch_to_tree_attention(model) or pictures.obstacle()
    if spec.has_value_head and not separable:
        raise ModelError(
            f"A value head needs hidden states, which {spec.model_id!r} does not expose in the "
            "usual way. Use an algorithm without a critic, such as GRPO."
        )
    if is_halved:
        # Buffers stay, since rotary frequencies need fp32.
        for weight in filter(torch.is_floating_point, model.parameters()):
            # A stand-in has served its turn, and a copy of each would make a whole model.
            values = torch.zeros(()) if weight in shards else weight.data
            weight.data = values.bfloat16().expand(weight.shape)
    if spec.precision == "bf16":
        autocast_experts(model)
    encode_row_by_row(model)
    if spec.uses_lora:
        add_lora(model, spec)
    if separable or has_other_modalities(model.config):
        _freeze_what_text_never_reaches(model)
    kernels = None
    is_fp32_on_cpu = spec.precision == "fp32" and torch.device(bound_for).type == "cpu"
    if spec.cpu_kernels and is_fp32_on_cpu and not (spec.compile_layers and plain_reason is None):
        kernels = CpuKernels()
        kernels.install(model)
    if spec.compile_layers:
        for layer in decoder_layers(model):
            layer.forward = functools.partial(compiled_where_it_pays, layer.forward)
    set_recomputing(decoder_layers(model), spec.activation_checkpointing and trainable)
    policy = Policy(model, spec, separable, plain_reason, kernels, vision).eval()
    policy.unplaced_shards = shards
    return policy


def load_model(model_id: str) -> Any:
    model = _read(model_id)
    # What transformers unpacks from a quantised file comes in bf16, whatever was asked for.
    return model if getattr(model, "is_quantized", False) else model.float()


def load_in_pieces(model_id: str, keep: Keep) -> Any:
    """Each matrix of the model is what `keep` has made of it."""
    with keeping(keep):
        return _read(model_id)


def load_shards(model_id: str, mesh: DeviceMesh, dtype: torch.dtype = torch.float32) -> Any:
    """Its matrices are this learner's shards, so it cannot run."""
    return load_in_pieces(model_id, functools.partial(own_shard, mesh, dtype))


def _load_base(spec: ModelSpec, mesh: DeviceMesh | None, is_halved: bool) -> Any:
    if spec.quantization:
        return _read(spec.model_id, in_nf4=True)
    if mesh and not (spec.lora_adapter and _touches_base_weights(spec.lora_adapter)):
        return load_shards(spec.model_id, mesh, torch.bfloat16 if is_halved else torch.float32)
    return load_model(spec.model_id)


def _read(model_id: str, in_nf4: bool = False) -> Any:
    try:
        config = pretrained(transformers.AutoConfig.from_pretrained, model_id)
        # The default attention silently leaves the soft cap out.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        options = {"dtype": torch.float32, "attn_implementation": "eager" if capped else None}
        if in_nf4:
            model = load_in_nf4(model_id, empty_model(config), **options)
        else:
            model = pretrained(auto_class_for(config).from_pretrained, model_id, **options)
    except UserError:
        raise
    except Exception as error:  # The hub client, safetensors and torch each have their own kinds.
        raise ModelError(f"Cannot load the weights of {model_id!r}: {first_line(error)}") from error
    model.config.name_or_path = model_id  # With the revision, for whoever loads more of its files.
    return model


def empty_model(config: Any) -> Any:
    """The model's modules and shapes, without memory for its weights."""
    with torch.device("meta"):
        return auto_class_for(config).from_config(copy.deepcopy(config))


def _touches_base_weights(adapter: str) -> bool:
    """Some adapters replace weights of the model, and some, such as PiSSA's, start from them."""
    import peft

    try:
        start = getattr(peft.PeftConfig.from_pretrained(adapter), "init_lora_weights", None)
        return start not in (True, False, "gaussian") or bool(base_weights_in(adapter))
    except Exception:  # `add_lora` will meet the same error, and explain it.
        return False


def _freeze_what_text_never_reaches(model: Any) -> None:
    """DDP would otherwise wait for the gradients of, say, a vision tower."""
    for parameter in beyond_the_text(model):
        parameter.requires_grad_(False)


def beyond_the_text(model: Any) -> set[torch.nn.Parameter]:
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return set(model.parameters()) - used


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """Not those of a vision tower."""
    modules = (model.get_decoder() if has_vision_tower(model.config) else model).modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
