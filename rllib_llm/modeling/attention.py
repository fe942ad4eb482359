"""The hook through which a stock transformers model runs our attention instead of its own."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from rllib_llm.cpu_kernels import CpuKernels

IMPLEMENTATION = "rllib_llm"


class UnsupportedAttention(Exception):
    """The model asks its attention for something that ours does not do."""


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer asks of its attention."""

    scale: float
    window: int | None
    softcap: float | None
    kernels: CpuKernels | None = None
    """Those that are installed in the layer's model."""
    layer: object = field(default=None, compare=False, repr=False)
    """The module that asks."""

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Attention(Protocol):
    """Called once per layer, in order. Tensors are [heads, tokens, head size]."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor: ...


def _dispatch(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise UnsupportedAttention("it makes its own attention mask")
    for name, other in others.items():
        if isinstance(other, Tensor) and other.is_floating_point():
            raise UnsupportedAttention(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast the rotary embedding leaves queries and keys wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    kernels = vars(module).get("cpu_kernels")
    options = AttentionOptions(scale, sliding_window, softcap, kernels, module)
    # Indexing would do the same, but its backward pass fills and copies a tensor for each.
    output = tree_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), options)
    return output.transpose(0, 1).contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
