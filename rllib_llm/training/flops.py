"""Arithmetic done and arithmetic possible, for the model FLOPs utilisation."""

import functools
import math
import time
from collections.abc import Callable

import torch

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.modeling.nf4 import count_packed
from rllib_llm.modeling.packing import PackedBatch
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.shapes import attention_shapes

# Dense bf16 TFLOP/s from the makers' data sheets. The first name that matches counts.
GPU_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "MI300X": 1307,
}


class FlopCounter:
    """Counts the matrix products of a pass over packed tokens. Recomputation is not counted."""

    def __init__(self, policy: Policy):
        config = policy.model.config.get_text_config()
        head = policy.model.get_output_embeddings().weight
        embeddings = {id(m.weight) for m in policy.modules() if isinstance(m, torch.nn.Embedding)}
        experts_per_token = getattr(config, "num_experts_per_tok", None) or 0
        self._per_token = 2.0 * count_packed(policy.model)
        for weight in policy.model.parameters():
            if weight.ndim > 1 and weight is not head and id(weight) not in embeddings:
                stacked = weight.ndim == 3 and weight.shape[1] > 1 and experts_per_token
                self._per_token += (
                    2 * weight.numel() * (experts_per_token / len(weight) if stacked else 1)
                )
        self._per_prediction = 2 * head.numel()
        self._per_pair = 4 * sum(each.heads * each.head_size for each in attention_shapes(config))
        # A frozen weight needs no gradient of its own.
        self._backward_factor = 1 if policy.spec.uses_lora else 2

    def count(self, batch: PackedBatch, backward: bool) -> float:
        weights = self._per_token * batch.num_tokens
        weights += self._per_prediction * len(set(batch.predictors.tolist()))
        attention = self._per_pair * batch.num_attention_pairs
        return float(
            weights + attention + backward * (self._backward_factor * weights + 2 * attention)
        )


@functools.cache
def peak_flops(device: torch.device, precision: str, kernels: CpuKernels | None = None) -> float:
    """From the table for a known GPU in bf16; otherwise measured on a large matrix product."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision == "bf16":
        name = torch.cuda.get_device_name(device)
        for known, tflops in GPU_TFLOPS.items():
            if known in name:
                return tflops * 1e12
    size = 8192 if on_gpu else 1024
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    # In the layout of a model's layers: a CPU without bf16 takes 20 times as long for `matmul`.
    multiplies: list[Callable[..., torch.Tensor]] = [torch.nn.functional.linear]
    if kernels:
        multiplies.append(kernels.multiply)
    best = math.inf
    for multiply in multiplies * 12:  # the first few are slowed by sleeping cores and new pages
        start = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
