"""The three matrix products of a linear layer, each through what is fastest for its shape.

PyTorch sends fp32 products to MKL, which is slower than oneDNN on an AMD processor with AVX-512.
"""

import torch
from torch import Tensor

from rllib_llm.modeling.cpu.kernels import built_kernels
from rllib_llm.modeling.cpu.torch_private import HAS_ONEDNN, onednn_product

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
PREFERS_ONEDNN = HAS_AVX512 and HAS_ONEDNN
FEW_ROWS = 128
# With this many rows it is faster to treat the weights as the input, which oneDNN does not repack.
SWAPPED_ROWS = range(16, 129) if HAS_AVX512 else range(4, 65)


def forward_product(rows: Tensor, weight: Tensor) -> Tensor:
    if (len(rows) <= FEW_ROWS or not PREFERS_ONEDNN) and (kernels := built_kernels()):
        return kernels.multiply(rows, weight)
    if len(rows) in SWAPPED_ROWS and HAS_ONEDNN:
        return onednn_product(weight, rows.contiguous()).T.contiguous()
    return large_product(rows, weight)


def rows_gradient(output_grad: Tensor, weight: Tensor) -> Tensor:
    return large_product(output_grad, weight.T)


def weight_gradient(output_grad: Tensor, rows: Tensor) -> Tensor:
    return large_product(output_grad.T, rows.contiguous().T)


def add_weight_gradient(total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
    if kernels := built_kernels():
        kernels.add_gradient(total, output_grad, rows)
    elif PREFERS_ONEDNN:
        total += weight_gradient(output_grad, rows)
    else:
        total.addmm_(output_grad.T, rows)


def large_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    return onednn_product(left, right) if PREFERS_ONEDNN else left @ right.T
