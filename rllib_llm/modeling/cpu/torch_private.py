"""Every use of a private part of torch. Each has a public way round it, for when it is gone."""

import platform
from typing import Any

import torch
from torch import Tensor

_aten, _FLASH = torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu"
HAS_FLASH_ATTENTION = hasattr(_aten, _FLASH) and hasattr(_aten, f"{_FLASH}_backward")
HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, by the operator that torch.compile uses for linear layers."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def flash_attention(*inputs: Tensor, mask: Tensor, scale: float) -> Any:
    """From query, key and value to the output and its log-sum-exp, which the public call drops."""
    return getattr(_aten, _FLASH)(*inputs, attn_mask=mask, scale=scale)


def flash_attention_gradients(grad: Tensor, *saved: Tensor, mask: Tensor, scale: float) -> Any:
    """`saved` is what went into `flash_attention`, then what came out."""
    backward = getattr(_aten, f"{_FLASH}_backward")
    return backward(grad, *saved, 0.0, False, attn_mask=mask, scale=scale)


def has_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind, True) for kind in kinds)
