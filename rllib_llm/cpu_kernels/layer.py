"""Runs a whole decoder layer on our kernels, with or without LoRA, where they compute the same.

With the few rows of a decoding step, the stock layer spends a third of its time in Python.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rllib_llm.cpu_kernels import checked
from rllib_llm.cpu_kernels.kernels import LayerWeights
from rllib_llm.cpu_kernels.layer_gradients import differentiable_layer, tensors_of
from rllib_llm.cpu_kernels.linear import CpuLinear, applies
from rllib_llm.cpu_kernels.products import FEW_ROWS
from rllib_llm.cpu_kernels.projections import projection_of
from rllib_llm.cpu_kernels.self_check import mix
from rllib_llm.cpu_kernels.torch_private import has_hooks

# Layers are chosen by name: a probe would miss a clamp, such as OLMo's, that its inputs stay under.
KINDS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_inspected: ContextVar[dict[nn.Module, Any] | None] = ContextVar("inspected", default=None)


class _Probed(NamedTuple):
    """The layer as it was when the kernels matched it. Once changed, it is left to transformers."""

    parts: list[tuple[nn.Module, Any]]
    shapes: list[torch.Size]
    options: object


@contextmanager
def layers_unchanged() -> Iterator[None]:
    """Only the values of weights change meanwhile, so each layer is inspected once."""
    outer = _inspected.get()
    _inspected.set({})
    try:
        yield
    finally:
        _inspected.set(outer)


def fuse_if_equal(layer: Any) -> None:
    """Lets the kernels run `layer`, if they give its own output on a few random rows."""
    if type(layer).__name__ not in KINDS or CpuLinear not in map(type, layer.mlp.modules()):
        return
    asked: list[object] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, options: object) -> Tensor:
        asked.append(options)
        return mix(query, key, value)

    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([1e-3, 1.0, 100.0])[:, None]
    hidden = sizes * torch.randn(1, 3, layer.hidden_size, generator=generator)
    rotation = tuple(torch.randn(2, 1, 3, layer.self_attn.head_dim, generator=generator))
    try:
        with torch.no_grad():
            # Small MLP weights would hide another activation in the layer's output.
            is_silu = layer.mlp.act_fn(hidden).allclose(nn.functional.silu(hidden))
            if not (is_silu and (weights := _usable_weights(layer))):
                return
            expected = layer(hidden, position_embeddings=rotation, tree_attention=attend)
            found = _run(weights, hidden, rotation, attend, asked[0])
    except Exception:  # Any surprise means that the layer is not built the way we assume.
        return
    if ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-4:
        probed = _Probed(_parts_of(layer), _shapes_of(weights), asked[0])
        layer.forward = functools.partial(_forward, layer, probed)


def _forward(layer: Any, probed: _Probed, hidden: Tensor, *others: Any, **named: Any) -> Any:
    attention, rotation = named.get("tree_attention"), named.get("position_embeddings")
    is_bare = named.get("attention_mask") is None and named.get("past_key_values") is None
    if attention and rotation and is_bare and not others and _fits(layer, hidden, rotation):
        inspected = {} if (held := _inspected.get()) is None else held
        if layer not in inspected:
            inspected[layer] = _weights_if_as_probed(layer, probed)
        if weights := inspected[layer]:
            return _run(weights, hidden, rotation, attention, probed.options)
    return type(layer).forward(layer, hidden, *others, **named)


def _fits(layer: Any, hidden: Tensor, rotation: tuple[Tensor, ...]) -> bool:
    rows, size = hidden.shape[1], layer.self_attn.head_dim
    fits = hidden.shape == (1, rows, layer.hidden_size) and hidden.is_contiguous() and size % 2 == 0
    return (
        fits
        and applies(hidden, *rotation)
        and all(each.shape == (1, rows, size) and each.is_contiguous() for each in rotation)
        and not any(each.requires_grad for each in rotation)
    )


def _parts_of(layer: nn.Module) -> list[tuple[nn.Module, Any]]:
    """The modules that the kernels stand in for, each with any `forward` of its own."""
    return [(part, vars(part).get("forward")) for part in layer.modules() if part is not layer]


def _weights_if_as_probed(layer: nn.Module, probed: _Probed) -> LayerWeights | None:
    parts = _parts_of(layer)
    if parts != probed.parts or has_hooks(*(part for part, _ in parts)):
        return None
    weights = _usable_weights(layer)
    return weights if weights and _shapes_of(weights) == probed.shapes else None


def _shapes_of(weights: LayerWeights) -> list[torch.Size]:
    return [weight.shape for weight in tensors_of(weights)]


def _usable_weights(layer: Any) -> LayerWeights | None:
    attention, mlp = layer.self_attn, layer.mlp
    linears = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    projections = [found for each in linears if (found := projection_of(each))]
    if len(projections) < len(linears) or not checked.built_kernels():
        return None
    children = dict(attention.named_children())
    weights = LayerWeights(
        first_norm=layer.input_layernorm.weight,
        head_norms=[(norm := children.get(name)) and norm.weight for name in ("q_norm", "k_norm")],
        entries=projections[:3],
        second_norm=layer.post_attention_layernorm.weight,
        exits=projections[3:],
        epsilon=float(layer.input_layernorm.variance_epsilon),
    )
    read = tensors_of(weights)
    are_apart = len(set(read)) == len(read)  # Each weight gets one gradient, from one product.
    fits = are_apart and applies(*read) and all(each.is_contiguous() for each in read)
    return weights if fits else None


def _run(
    weights: LayerWeights, hidden: Tensor, rotation: Any, attention: Any, options: object
) -> Tensor:
    def attend(*inputs: Tensor) -> Any:
        return attention(*inputs, options)

    kernels = checked.built_kernels()
    assert kernels, "no weights are usable without them"
    if torch.is_grad_enabled() or hidden.shape[1] > FEW_ROWS:
        return differentiable_layer(kernels, weights, hidden, rotation, attend)
    return kernels.decoder_layer(weights, hidden, rotation, attend)
