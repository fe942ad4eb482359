"""Builds the C files beside it for this processor. Without gcc, torch does their work."""

import ctypes
import functools
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rllib_llm.errors import first_line

logger = logging.getLogger(__name__)
SOURCES = [str(Path(__file__).with_name(name)) for name in ("products.c", "decoding.c")]
# gcc, because its OpenMP is torch's: with two pools, the idle one would spin on the same cores.
COMMAND = ("gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
WIDEST_PANEL, STRIPS_SIZE = 32, 256 * 384
HEAD_SIZE_MULTIPLE = 64


class Kernels:
    """A product that C could not read safely goes to torch, which does it or names the fault."""

    def __init__(self, *flags: str):
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernels.so"
            command = [*COMMAND, *flags, *SOURCES, "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            self._library = ctypes.CDLL(library)
        for function in (self._library.multiply, self._library.add_gradient):
            function.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_long] * 3, ctypes.c_int]
            function.restype = None
        sizes: list[Any] = [*[ctypes.c_long] * 9, ctypes.c_float, ctypes.c_int]
        self._library.attend.argtypes = [*[ctypes.c_void_p] * 9, *sizes]
        self._library.attend.restype = None

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        """`rows @ weight.T`."""
        (count, inputs), (outputs, expected) = rows.shape, weight.shape
        if inputs != expected or not are_cpu_fp32(rows, weight):
            return rows @ weight.T
        rows, weight = rows.contiguous(), weight.contiguous()
        out, panels = rows.new_empty(count, outputs), rows.new_empty(count + WIDEST_PANEL, inputs)
        pointers = rows.data_ptr(), weight.data_ptr(), out.data_ptr(), panels.data_ptr()
        self._library.multiply(*pointers, count, inputs, outputs, torch.get_num_threads())
        return out

    def add_gradient(self, total: Tensor, grad: Tensor, rows: Tensor) -> None:
        """`total += grad.T @ rows`."""
        (count, inputs), (expected, outputs) = rows.shape, grad.shape
        fits = count == expected and total.shape == (outputs, inputs) and total.is_contiguous()
        if not fits or not are_cpu_fp32(total, grad, rows):
            total.addmm_(grad.T, rows)
            return
        grad, rows, strips = grad.contiguous(), rows.contiguous(), rows.new_empty(STRIPS_SIZE)
        pointers = grad.data_ptr(), rows.data_ptr(), total.data_ptr(), strips.data_ptr()
        self._library.add_gradient(*pointers, count, inputs, outputs, torch.get_num_threads())

    def attend(
        self,
        query: Tensor,
        contexts: Sequence[Tensor],
        replies: Sequence[Tensor],
        seats: Tensor,
        context_lengths: Tensor,
        reply_length: int,
        scale: float,
    ) -> Tensor:
        """One step of a `Cohort`, in its layouts. Only for what `can_attend` has accepted."""
        query, threads = query.transpose(0, 1).contiguous(), torch.get_num_threads()
        (_, key_heads, width, capacity, size), longest = replies[0].shape, contexts[0].shape[2]
        room = longest + reply_length + WIDEST_PANEL
        out, scratch = torch.empty_like(query), query.new_empty(threads, room)
        inputs = [t.contiguous() for t in (query, *contexts, *replies, seats, context_lengths)]
        self._library.attend(
            *(tensor.data_ptr() for tensor in (*inputs, out, scratch)),
            *(room, *query.shape[:2], key_heads, size, width, longest, capacity, reply_length),
            *(scale, threads),
        )
        return out.transpose(0, 1)


def can_attend(query: Tensor, key: Tensor, value: Tensor) -> bool:
    fits = key.shape == value.shape and query.shape[2] % HEAD_SIZE_MULTIPLE == 0
    return fits and are_cpu_fp32(query, key, value)


def are_cpu_fp32(*tensors: Tensor) -> bool:
    return all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in tensors)


def is_supported() -> bool:
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return sys.platform == "linux" and has_avx and shutil.which(COMMAND[0]) is not None


@functools.cache
def built_kernels() -> Kernels | None:
    """The build takes under a second, so it is not stored."""
    if not is_supported():
        return None
    try:
        kernels = Kernels()
        left, right = torch.rand(2, 37, 70, generator=torch.Generator().manual_seed(0))
        kernels.add_gradient(total := torch.zeros(70, 70), left, right)
        product = kernels.multiply(left, right)
        if not (product.allclose(left @ right.T) and total.allclose(left.T @ right)):
            raise ArithmeticError("their results differ from torch's")
    except (OSError, subprocess.SubprocessError, ArithmeticError) as error:
        # Not a warning: a model bound for a GPU comes this way too, while it is probed.
        logger.info(f"The CPU is slower without our kernels: {first_line(error)}")
        return None
    return kernels
