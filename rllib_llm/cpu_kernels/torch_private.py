"""Every use of a private part of torch. Each has a public way round it, for when it is gone."""

import itertools
import operator
import platform

import torch
from torch import Tensor

HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
GROUPED_PRODUCT = getattr(torch, "_grouped_mm", None)
"""What `torch.nn.functional.grouped_mm` calls, and so what a function mode sees of it."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = operator.attrgetter(*_HOOKS)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right.T`, by the operator that torch.compile uses for linear layers."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def has_hooks(*modules: torch.nn.Module) -> bool:
    on_all = any(getattr(torch.nn.modules.module, f"_global{kind}", True) for kind in _HOOKS)
    try:
        return on_all or any(itertools.chain.from_iterable(map(_hooks_of, modules)))
    except AttributeError:
        return True
