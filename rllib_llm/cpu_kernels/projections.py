"""A linear layer together with its LoRA adapter, forward and backward.

The adapter is never merged: that would need a second copy of the weights, or change the first.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rllib_llm.cpu_kernels import products
from rllib_llm.cpu_kernels.kernels import Projection
from rllib_llm.cpu_kernels.linear import CpuLinear, delivered, gradient_for, gradient_sink

Gradients = dict[Tensor, Tensor | None]
"""What a backward pass is to return for each weight."""
# It is named, since importing peft takes seconds.
_LORA_LAYER = "peft.tuners.lora.layer", "Linear"


def projection_of(layer: Any) -> Projection | None:
    """None for any layer but a plain one, or one with a single plain adapter."""
    if _is_plain(layer):
        return Projection(layer.weight, layer.bias)
    if (type(layer).__module__, type(layer).__name__) != _LORA_LAYER:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1:
        return None
    base, down, up = layer.base_layer, layer.lora_A[names[0]], layer.lora_B[names[0]]
    dropout = layer.lora_dropout[names[0]]
    drops = dropout.training and not isinstance(dropout, nn.Identity)
    if drops or not _is_plain(base, down, up) or down.bias is not None or up.bias is not None:
        return None
    scale = float(layer.scaling[names[0]])
    return Projection(base.weight, base.bias, down.weight, up.weight, scale)


def project(rows: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
    if kernels := products.kernels_for(rows):
        return kernels.project(rows, layers)
    outputs = [products.forward_product(rows, layer.weight) for layer in layers]
    for output, (_, bias, down, up, scale) in zip(outputs, layers, strict=True):
        if bias is not None:
            output += bias
        if down is not None and up is not None:
            output.addmm_(rows @ down.T, up.T, alpha=scale)
    return outputs


def project_back(
    rows: Tensor, layers: Sequence[Projection], grads: Sequence[Tensor], found: Gradients
) -> Tensor:
    """Returns the gradient of `rows`, and leaves those of the weights in `found`."""
    rows_grad = products.rows_gradient(grads[0], layers[0].weight)
    for layer, grad in zip(layers[1:], grads[1:], strict=True):
        rows_grad += products.rows_gradient(grad, layer.weight)
    for (weight, bias, down, up, scale), grad in zip(layers, grads, strict=True):
        if weight.requires_grad:
            found[weight] = gradient_for(weight, grad, rows)
        if bias is not None and bias.requires_grad:
            found[bias] = delivered(bias, grad.sum(0))
        if down is not None and up is not None:
            low_grad = grad @ up
            rows_grad.addmm_(low_grad, down, alpha=scale)
            if down.requires_grad:
                total, found[down] = gradient_sink(down)
                total.addmm_(low_grad.T, rows, alpha=scale)
            if up.requires_grad:
                total, found[up] = gradient_sink(up)
                total.addmm_(grad.T, rows @ down.T, alpha=scale)
    return rows_grad


def _is_plain(*layers: nn.Module) -> bool:
    return all(type(layer) in (CpuLinear, nn.Linear) for layer in layers)
