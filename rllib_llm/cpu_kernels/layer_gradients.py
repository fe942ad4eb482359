"""A decoder layer as two steps of autograd around its attention, where the stock one has fifty.

What lies between two products takes one pass over memory, and is computed again rather than kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rllib_llm.cpu_kernels.kernels import Kernels, LayerWeights, Projection
from rllib_llm.cpu_kernels.linear import delivered
from rllib_llm.cpu_kernels.projections import Gradients, project, project_back


def differentiable_layer(
    kernels: Kernels,
    weights: LayerWeights,
    hidden: Tensor,
    rotation: Sequence[Tensor],
    attend: Callable[..., Tensor],
) -> Tensor:
    before, after = _halves_of(weights)
    attended = attend(*_BeforeAttention.apply(kernels, weights, rotation, hidden, *before))
    out: Tensor = _AfterAttention.apply(kernels, weights, attended.float(), hidden, *after)
    return out


def tensors_of(weights: LayerWeights) -> list[Tensor]:
    return [tensor for half in _halves_of(weights) for tensor in half]


def _halves_of(weights: LayerWeights) -> tuple[list[Tensor], list[Tensor]]:
    def listed(layers: Sequence[Projection], *norms: Tensor | None) -> list[Tensor]:
        tensors = *norms, *(tensor for layer in layers for tensor in layer[:4])
        return [tensor for tensor in tensors if tensor is not None]

    before = listed(weights.entries, weights.first_norm, *weights.head_norms)
    return before, listed(weights.exits, weights.second_norm)


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        kernels, weights, ctx.rotation, hidden, *ctx.tensors = arguments
        ctx.kernels, ctx.weights = kernels, weights
        normalised = kernels.normalise(hidden[0], weights.first_norm, weights.epsilon)
        shape, unnormalised = (len(normalised), -1, ctx.rotation[0].shape[2]), []
        heads = [each.view(shape) for each in project(normalised, weights.entries)]
        for part, norm in enumerate(weights.head_norms):
            unnormalised.append(None if norm is None else heads[part])
            if norm is not None:
                heads[part] = kernels.normalise(heads[part], norm, weights.epsilon)
            heads[part] = kernels.rotate(heads[part], ctx.rotation)
        heads[2] = heads[2].clone()  # A view would keep the unrotated queries and keys in memory.
        ctx.save_for_backward(hidden, *unnormalised)
        return tuple(each.transpose(0, 1) for each in heads)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, *unnormalised), kernels, weights = ctx.saved_tensors, ctx.kernels, ctx.weights
        grads = [grad.transpose(0, 1).contiguous() for grad in output_grads]
        found: Gradients = {}
        for part, norm in enumerate(weights.head_norms):
            grads[part] = kernels.rotate(grads[part], ctx.rotation, backward=True)
            if norm is not None:
                grads[part] = _through_norm(ctx, unnormalised[part], norm, grads[part], found)
        normalised = kernels.normalise(hidden[0], weights.first_norm, weights.epsilon)
        grad = project_back(normalised, weights.entries, [g.flatten(1) for g in grads], found)
        grad = _through_norm(ctx, hidden, weights.first_norm, grad, found)
        return None, None, None, grad, *map(found.get, ctx.tensors)


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        kernels, weights, attended, hidden, *ctx.tensors = arguments
        ctx.kernels, ctx.weights, ctx.heads, exits = kernels, weights, len(attended), weights.exits
        attended = attended.transpose(0, 1).contiguous().view(hidden.shape[1], -1)
        if attended.shape[1] != exits[0].weight.shape[1]:
            raise ValueError("The attention's output does not have the shape of its queries.")
        middle = project(attended, exits[:1])[0].add_(hidden[0])
        normalised = kernels.normalise(middle, weights.second_norm, weights.epsilon)
        gates, ups = project(normalised, exits[1:3])
        ctx.save_for_backward(attended, middle, gates, ups)
        return project(kernels.gate(gates, ups), exits[3:])[0] + middle[None]

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (attended, middle, gates, ups), grad = ctx.saved_tensors, output_grads[0][0].contiguous()
        kernels, weights, exits = ctx.kernels, ctx.weights, ctx.weights.exits
        found: Gradients = {}
        gated_grad = project_back(kernels.gate(gates, ups), exits[3:], [grad], found)
        wide_grads = kernels.gate_gradients(gates, ups, gated_grad)
        normalised = kernels.normalise(middle, weights.second_norm, weights.epsilon)
        normalised_grad = project_back(normalised, exits[1:3], wide_grads, found)
        grad = _through_norm(ctx, middle, weights.second_norm, normalised_grad, found).add_(grad)
        by_head = project_back(attended, exits[:1], [grad], found).unflatten(1, (ctx.heads, -1))
        return None, None, by_head.transpose(0, 1), grad[None], *map(found.get, ctx.tensors)


def _through_norm(ctx: Any, rows: Tensor, norm: Tensor, grad: Tensor, found: Gradients) -> Tensor:
    kernels: Kernels = ctx.kernels
    rows_grad, norm_grad = kernels.normalise_gradients(rows, norm, ctx.weights.epsilon, grad)
    if norm.requires_grad:
        found[norm] = delivered(norm, norm_grad)
    return rows_grad
