"""Linear layers through oneDNN, by the private operator that torch.compile uses for them.

PyTorch sends fp32 products to MKL, which reaches half of oneDNN's speed on an AMD processor with
AVX-512. Without AVX-512, MKL is the faster one except on the few rows of a decoding step.
"""

import functools
import platform
from typing import Any

import torch
from torch import Tensor, nn

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# With this many rows it is faster to treat the weights as the input, which oneDNN does not repack.
SWAPPED_ROWS = range(16, 129) if HAS_AVX512 else range(4, 65)
# oneDNN compiles a kernel for each new shape, which a smaller layer never earns back.
MIN_WEIGHTS = 2**16


def use_onednn(model: nn.Module) -> None:
    """The layers stay ordinary ones on any other device, and in any other precision."""
    for module in model.modules() if _is_available() else ():
        if type(module) is nn.Linear and module.weight.numel() >= MIN_WEIGHTS:
            module.__class__ = OneDnnLinear


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        applies = inputs.is_cpu and inputs.dtype == self.weight.dtype == torch.float32
        if not applies or torch.is_autocast_enabled("cpu") or not inputs.numel():
            return super().forward(inputs)
        rows = inputs.reshape(-1, self.in_features)
        if not HAS_AVX512 and (torch.is_grad_enabled() or len(rows) not in SWAPPED_ROWS):
            return super().forward(inputs)
        multiply: Any = _Product.apply if torch.is_grad_enabled() else _forward_product
        output: Tensor = multiply(rows, self.weight).view(*inputs.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, as the layers compute it."""
    if not _is_available():
        return left @ right.T
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def _forward_product(rows: Tensor, weight: Tensor) -> Tensor:
    if len(rows) in SWAPPED_ROWS:
        return product(weight, rows.contiguous()).T.contiguous()
    return product(rows, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _forward_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), grad = ctx.saved_tensors, output_grads[0].contiguous()
        rows_grad = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        weight_grad = product(grad.T, rows.contiguous().T) if rows is not None else None
        return rows_grad, weight_grad


@functools.cache
def _is_available() -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    has_onednn = is_x86 and torch.backends.mkldnn.is_available()
    return has_onednn and hasattr(torch.ops.mkldnn, "_linear_pointwise")
