"""Linear and embedding layers that use our products, and can add to their gradients in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rllib_llm.cpu_kernels import products
from rllib_llm.cpu_kernels.kernels import are_cpu_fp32
from rllib_llm.cpu_kernels.torch_private import has_hooks

_in_place = ContextVar("in_place", default=False)


@contextmanager
def accumulating_in_place() -> Iterator[None]:
    """Backward passes add straight to `weight.grad`, without a second tensor of its size.

    Hooks on the weights then see no gradient, so it is not for DDP or FSDP.
    """
    token = _in_place.set(True)
    try:
        yield
    finally:
        _in_place.reset(token)


def applies(*tensors: Tensor) -> bool:
    return are_cpu_fp32(*tensors) and not torch.is_autocast_enabled("cpu")


class CpuLinear(nn.Linear):
    """A linear layer whose products go to whatever is fastest for their shapes."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not applies(inputs, self.weight):
            return super().forward(inputs)
        multiply: Any = _Product.apply if torch.is_grad_enabled() else products.forward_product
        output: Tensor = multiply(inputs.reshape(-1, inputs.shape[-1]), self.weight)
        output = output.view(*inputs.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


class CpuEmbedding(nn.Embedding):
    """An embedding that can add to its gradient in place, touching only the rows that it read."""

    def forward(self, ids: Tensor) -> Tensor:
        is_plain = self.max_norm is None and not self.scale_grad_by_freq and not self.sparse
        if not (_in_place.get() and is_plain and applies(self.weight)):
            return super().forward(ids)
        output: Tensor = _Lookup.apply(ids, self.weight, self.padding_idx)
        return output


def is_bare_product(layer: nn.Module) -> bool:
    """Whether its weight may be used in place of calling it."""
    return type(layer) is CpuLinear and layer.bias is None and not has_hooks(layer)


def gradient_for(weight: Tensor, output_grad: Tensor, rows: Tensor) -> Tensor | None:
    """What a backward pass returns for a linear layer's weight: None if it is added already."""
    if _in_place.get():
        products.add_weight_gradient(_gradient_of(weight), output_grad, rows)
        return None
    return products.weight_gradient(output_grad, rows)


def gradient_sink(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns what to add a gradient's pieces to, and what the backward pass then returns."""
    if _in_place.get():
        return _gradient_of(weight), None
    total = torch.zeros_like(weight)
    return total, total


def delivered(weight: Tensor, gradient: Tensor) -> Tensor | None:
    """What a backward pass returns for a gradient that it has: None if it is added already."""
    if _in_place.get():
        _gradient_of(weight).add_(gradient)
        return None
    return gradient


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # Saved under checkpointing, it would come back without its `grad`.
        return products.forward_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows,), grad = ctx.saved_tensors, output_grads[0].contiguous()
        rows_grad = products.rows_gradient(grad, ctx.weight) if ctx.needs_input_grad[0] else None
        return rows_grad, None if rows is None else gradient_for(ctx.weight, grad, rows)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding_id = ids.flatten(), weight, padding_id
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[None, None, None]:
        grad = output_grads[0].reshape(len(ctx.ids), -1)
        if ctx.padding_id is not None:
            grad = grad.masked_fill(ctx.ids[:, None] == ctx.padding_id, 0)
        _gradient_of(ctx.weight).index_add_(0, ctx.ids, grad)
        return None, None, None
