"""How many tokens a micro-batch holds, unless the user says.

The budget decides the order of sums, and so their rounding. It therefore follows from the device's
size and the model's shapes, which a resumed run shares, and from the free memory only in need.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rllib_llm.modeling.logprobs import FUSED_MEMORY_SHARE
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.shapes import attention_shapes
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.slowdowns import SLOWDOWNS, note_slowdown
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.passes import TrunkCosts

# Tokens beside the longest sequence, beyond which a micro-batch is no faster.
CPU_ROOM, GPU_ROOM = 256, 32_768
# A pass of any length takes as long as this many tokens: to read the weights, or launch kernels.
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 64, 1024
# Activations get this share of what the rest leaves. It allows for fragments and for the estimate.
ACTIVATION_SHARE = 0.5
# A model that cannot keep a trunk computes the prefix again in each micro-batch.
LEAST_UNSHARED_ROOM, MOST_UNSHARED_ROOM, UNSHARED_GPU_BUDGET = 512, 1536, 8192
_CROWDED = (
    "The GPU has less free memory than its size suggests, so micro-batches are smaller, and a "
    "resumed run may round differently. Set max_tokens_per_micro_batch to fix their size."
)


def activation_bytes(config: Any, spec: ModelSpec) -> int:
    """What a token keeps for the backward pass. docs/scaling.md has the arithmetic."""
    shape, item = config.get_text_config(), _item_bytes(spec)
    hidden, layers = shape.hidden_size, shape.num_hidden_layers
    inner = int(np.max(getattr(shape, "intermediate_size", None) or 4 * hidden))
    if active := getattr(shape, "num_experts_per_tok", None):
        inner = max(
            inner, active * (hidden + (getattr(shape, "moe_intermediate_size", 0) or inner))
        )
    # Two norms and the residual stream stay in fp32; attention and the MLP follow the precision.
    per_layer = 4 * 4 * hidden + item * (6 * hidden + 4 * inner)
    kept = 4 * hidden * layers + per_layer if spec.activation_checkpointing else layers * per_layer
    return int(kept)


def tokens_that_fit(room: float, gpu_bytes: int, config: Any, spec: ModelSpec) -> float:
    """Each has activations, and logits with a gradient. Those take a share of the GPU at most."""
    per_token = activation_bytes(config, spec)
    logits = 2 * _item_bytes(spec) * int(config.get_text_config().vocab_size)
    return max(room / (per_token + logits), (room - FUSED_MEMORY_SHARE * gpu_bytes) / per_token)


def default_budget(longest: int, gpu_tokens: float | None, keeps_trunks: bool = True) -> int:
    """`gpu_tokens` is how many have room for their activations on a GPU, or None on a CPU."""
    if not keeps_trunks:
        room = min(max(2 * longest, LEAST_UNSHARED_ROOM), MOST_UNSHARED_ROOM)
        wanted = max(longest + room, 0 if gpu_tokens is None else UNSHARED_GPU_BUDGET)
    else:
        wanted = longest + (CPU_ROOM if gpu_tokens is None else GPU_ROOM)
    if gpu_tokens is None:
        return wanted
    return max(longest, min(wanted, int(ACTIVATION_SHARE * gpu_tokens)))


def weight_bytes(model: nn.Module) -> int:
    """On this learner."""
    return sum(map(_own_bytes, model.parameters()))


@dataclass(frozen=True)
class DeviceShare:
    """The part of a GPU that is the policy's."""

    fraction: float = 1.0
    frozen_bytes: int = 0
    """Of the other models that stay there."""


class TokenBudget:
    """The default budget of one learner's policy, and what trunks take from any budget."""

    def __init__(self, policy: Policy, layout: ParallelLayout, share: DeviceShare):
        config, spec = policy.model.config, policy.spec
        self._config, self._spec, self._share = config, spec, share
        per_token = activation_bytes(config, spec)
        gradients = sum(map(_own_bytes, policy.trainable_weights().values()))
        has_buckets = layout.world_size > 1 and not layout.is_sharded
        self._lasting = weight_bytes(policy) + (2 + has_buckets) * gradients
        # Each pass keeps autocast's copy of every matrix, unless its layers are computed again.
        keeps_copies = not (spec.uses_lora or spec.activation_checkpointing)
        size = sum(weight.numel() for weight in policy.parameters())
        copies = 2 * size if keeps_copies and spec.precision == "bf16" else 0
        self._passing = gradients + copies
        # A trunk's keys and values get a gradient in fp32, and a copy in each pass.
        keys = sum(2 * s.key_heads * s.head_size for s in attention_shapes(config))
        self.trunk_costs = TrunkCosts(
            time=GPU_PASS_TOKENS if policy.device.type == "cuda" else CPU_PASS_TOKENS,
            memory=copies / per_token,
            memory_per_token=keys * (4 + _item_bytes(spec)) / per_token,
        )

    def default(self, model: Policy, longest: int, backward: bool) -> int:
        """`model` is the policy, or one that only scores and so needs less."""
        if (device := model.device).type != "cuda":
            return default_budget(longest, None, model.keeps_trunks)
        free, total = torch.cuda.mem_get_info(device)
        left = self._share.fraction * total - self._share.frozen_bytes - self._lasting
        # What a recurrent layer keeps depends on its kernels, so hybrids get the cautious budget.
        is_known = model.keeps_trunks and not model.mixers
        budget = default_budget(longest, self._tokens_in(left, total), is_known)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        while backward and budget > longest and budget > self._tokens_in(free, total):
            budget = max(budget // 2, longest)
            if _CROWDED not in SLOWDOWNS:
                note_slowdown(_CROWDED)
        return budget

    def _tokens_in(self, room: float, gpu_bytes: int) -> float:
        return tokens_that_fit(room - self._passing, gpu_bytes, self._config, self._spec)


def _item_bytes(spec: ModelSpec) -> int:
    return 2 if spec.precision == "bf16" else 4


def _own_bytes(weight: Tensor) -> int:
    return (weight.to_local() if isinstance(weight, DTensor) else weight).nbytes
