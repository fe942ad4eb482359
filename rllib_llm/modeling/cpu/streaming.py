"""Builds `streaming.c` for this processor. Without gcc, torch's own products are used."""

import ctypes
import functools
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rllib_llm.errors import first_line

logger = logging.getLogger(__name__)
SOURCE = Path(__file__).with_suffix(".c")
# gcc, because its OpenMP is torch's: with two pools, the idle one would spin on the same cores.
COMMAND = ("gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
WIDEST_PANEL = 32

Product = Callable[[Tensor, Tensor], Tensor]


def is_supported() -> bool:
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return sys.platform == "linux" and has_avx and shutil.which(COMMAND[0]) is not None


@functools.cache
def streaming_product() -> Product | None:
    """`rows @ weight.T` for fp32 matrices. The build takes under a second, so it is not stored."""
    if not is_supported():
        return None
    try:
        product = build()
        rows, weight = torch.rand(2, 37, 70, generator=torch.Generator().manual_seed(0))
        if not torch.allclose(product(rows, weight), rows @ weight.T):
            raise ArithmeticError("its results differ from torch's")
    except (OSError, subprocess.SubprocessError, ArithmeticError) as error:
        # Not a warning: a model bound for a GPU comes this way too, while it is probed.
        logger.info(f"Products on the CPU are slower without our kernel: {first_line(error)}")
        return None
    return product


def build(*flags: str) -> Product:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/streaming.so"
        command = [*COMMAND, *flags, str(SOURCE), "-o", library]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        multiply = ctypes.CDLL(library).multiply
    multiply.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_long] * 3, ctypes.c_int]
    multiply.restype = None

    def product(rows: Tensor, weight: Tensor) -> Tensor:
        (count, inputs), (outputs, expected) = rows.shape, weight.shape
        is_plain = rows.dtype == weight.dtype == torch.float32 and rows.is_cpu and weight.is_cpu
        if inputs != expected or not inputs or not is_plain:  # C would read out of bounds
            return rows @ weight.T
        rows, weight = rows.contiguous(), weight.contiguous()
        out, panels = rows.new_empty(count, outputs), rows.new_empty(count + WIDEST_PANEL, inputs)
        pointers = rows.data_ptr(), weight.data_ptr(), out.data_ptr(), panels.data_ptr()
        multiply(*pointers, count, inputs, outputs, torch.get_num_threads())
        return out

    return product
