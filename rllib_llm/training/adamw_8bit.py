"""AdamW with each moment in a byte, on bitsandbytes' kernels.

The library's own optimiser cuts a flattened weight into blocks, which would straddle FSDP's shards.
Here each row has blocks of its own. The state is then sharded as the weight is, and is the same
under every layout.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rllib_llm.modeling.low_bit import bitsandbytes, require_bitsandbytes
from rllib_llm.training.sharding import local, sharded_like

BLOCK = 256
"""This many values share a scale. The kernels fix it."""
MOMENTS = ("exp_avg", "exp_avg_sq")
CODES = tuple(f"{moment}_codes" for moment in MOMENTS)
SCALES = tuple(f"{moment}_scales" for moment in MOMENTS)
# Small weights keep fp32 moments, as in the library. So do those whose rows fill little of a block.
LEAST_SIZE, LEAST_WIDTH = 4096, 64
# A weight is stepped in pieces, which bound the padded copies and the CPU kernel's fp32 tensors.
CPU_PIECE, GPU_PIECE = 2**20, 2**22
_SIGNED_ZERO = 127  # This is the code of a first moment of 0.


def moment_bytes(shape: Sequence[int], optimizer: str) -> int:
    """Of both moments of a whole weight, under either value of the `optimizer` key."""
    if optimizer != "adamw_8bit" or not _is_coded(shape):
        return 8 * math.prod(shape)
    return 2 * math.prod(shape) + 8 * math.prod(_shape_of_scales(shape))


class RowwiseAdamW8bit(torch.optim.Optimizer):
    """Each group needs `lr`, `betas`, `eps` and `weight_decay` before the first step."""

    def __init__(self, groups: list[dict[str, Any]]):
        require_bitsandbytes("optimizer: adamw_8bit")
        super().__init__(groups, defaults={})

    def reserve(self, weight: Tensor) -> None:
        """Makes the state of a weight that has none."""
        if state := self.state[weight]:
            return
        state["step"] = 0
        if not _is_coded(weight.shape):
            state |= {key: torch.zeros_like(weight) for key in MOMENTS}
            return
        for codes, scales in zip(CODES, SCALES, strict=True):
            state[codes] = torch.zeros_like(weight, dtype=torch.uint8)
            zeros = torch.zeros(_shape_of_scales(weight.shape), device=weight.device)
            state[scales] = sharded_like(zeros, weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self.reserve(weight)
                self.state[weight]["step"] += 1
                self._step(weight, self.state[weight], group)

    def _step(self, weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        values, grad = local(weight), local(weight.grad).contiguous()
        if not values.numel():  # A weight with few rows leaves some learners without a shard.
            return
        options = {key: float(group[key]) for key in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "step": state["step"]}
        options |= {"beta3": 0.0, "alpha": 0.0}  # These are another optimiser's.
        dense = values.contiguous()
        if _is_coded(weight.shape):
            tensors = dense, grad, *(local(state[key]) for key in (*CODES, *SCALES))
            rows = max((CPU_PIECE if values.is_cpu else GPU_PIECE) // values.shape[-1], 1)
            for piece in zip(*(t.view(-1, t.shape[-1]).split(rows) for t in tensors), strict=True):
                _step_rows(piece, options)
        else:
            first, second = (local(state[key]) for key in MOMENTS)
            update = bitsandbytes().functional.optimizer_update_32bit
            update("adam", grad, dense, first, state2=second, **options)
        if dense is not values:
            values.copy_(dense)


def _step_rows(piece: Sequence[Tensor], options: dict[str, Any]) -> None:
    values, grad, first, second, first_scales, second_scales = piece
    width, (signed, unsigned) = values.shape[1], _code_books(values.device)
    tensors = [grad, values, first, second]
    if spare := -width % BLOCK:
        zeros = 0, 0, _SIGNED_ZERO, 0
        tensors = [pad(t, (0, spare), value=zero) for t, zero in zip(tensors, zeros, strict=True)]
    books = {"qmap1": signed, "qmap2": unsigned}
    scales = {"absmax1": first_scales.view(-1), "absmax2": second_scales.view(-1)}
    update = bitsandbytes().functional.optimizer_update_8bit_blockwise
    update("adam", *tensors, **books, **scales, **options)
    if spare:
        for kept, padded in zip((values, first, second), tensors[1:], strict=True):
            kept.copy_(padded[:, :width])
    # A GPU can round a second moment to 0 beside a first one that it keeps. If all groups then tie,
    # no gradient restores it, and the next step would divide by epsilon alone.
    second.clamp_(min=1)


@functools.cache
def _code_books(device: torch.device) -> list[Tensor]:
    """The value of each code, for the first moment and for the second."""
    create = bitsandbytes().functional.create_dynamic_map
    return [create(signed=signed).to(device) for signed in (True, False)]


def _is_coded(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[-1] >= LEAST_WIDTH and math.prod(shape) >= LEAST_SIZE


def _shape_of_scales(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-1], math.ceil(shape[-1] / BLOCK)
