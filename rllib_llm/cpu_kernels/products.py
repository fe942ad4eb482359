"""The three matrix products of a linear layer, each through what is fastest for its shape.

PyTorch sends fp32 products to MKL. That is the best for many rows on an Intel processor, but on an
AMD one it is slower than our kernels, and than oneDNN where there is AVX-512.
"""

from pathlib import Path

import torch
from torch import Tensor

from rllib_llm.cpu_kernels import checked
from rllib_llm.cpu_kernels.kernels import Kernels
from rllib_llm.cpu_kernels.torch_private import HAS_ONEDNN, onednn_product


def _is_intel() -> bool:
    try:
        with Path("/proc/cpuinfo").open("rb") as facts:
            return b"GenuineIntel" in facts.read(256)
    except OSError:
        return False


HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
PREFERS_MKL = torch.backends.mkl.is_available() and _is_intel()
PREFERS_ONEDNN = HAS_AVX512 and HAS_ONEDNN and not PREFERS_MKL
FEW_ROWS = 80 if PREFERS_MKL else 128
# With this many rows it is faster to treat the weights as the input, which oneDNN does not repack.
SWAPPED_ROWS = range(16, 129) if HAS_AVX512 else range(4, 65)


def kernels_for(rows: Tensor) -> Kernels | None:
    """Returns ours, if they are the fastest way to multiply this many rows."""
    return checked.built_kernels() if len(rows) <= FEW_ROWS or not PREFERS_MKL else None


def forward_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T`."""
    if kernels := kernels_for(rows):
        return kernels.multiply(rows, weight)
    if PREFERS_MKL and len(rows) > FEW_ROWS:
        return rows @ weight.T
    if len(rows) in SWAPPED_ROWS and HAS_ONEDNN:
        return onednn_product(weight, rows.contiguous()).T.contiguous()
    return large_product(rows, weight)


def rows_gradient(output_grad: Tensor, weight: Tensor) -> Tensor:
    return large_product(output_grad, weight.T)


def weight_gradient(output_grad: Tensor, rows: Tensor) -> Tensor:
    return large_product(output_grad.T, rows.contiguous().T)


def add_weight_gradient(total: Tensor, output_grad: Tensor, rows: Tensor) -> None:
    if kernels := kernels_for(rows):
        kernels.add_gradient(total, output_grad, rows)
    elif PREFERS_ONEDNN:
        total += weight_gradient(output_grad, rows)
    else:
        total.addmm_(output_grad.T, rows)


def large_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right.T`."""
    return onednn_product(left, right) if PREFERS_ONEDNN else left @ right.T
