"""How many tokens a micro-batch holds, unless the user says.

The budget decides the order of sums, and so their rounding. It therefore follows from the device's
size and the model's shapes, which a resumed run shares, and from the free memory only in need.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rllib_llm.modeling.policy import Policy
from rllib_llm.slowdowns import SLOWDOWNS, note_slowdown
from rllib_llm.training.memory import MOMENT_BYTES, LearnerMemory, ModelSizes
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.passes import TrunkCosts
from rllib_llm.training.sharding import local

# A learner's tokens beside the longest sequence, beyond which a micro-batch is no faster.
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


def default_budget(
    memory: LearnerMemory, longest: int, keeps_trunks: bool = True, gpu_fraction: float = 1.0
) -> int:
    """For a whole micro-batch, which the learners of a sequence group share."""
    on_gpu, learners = memory.gpu_bytes is not None, memory.layout.sequence_size
    if keeps_trunks:
        wanted = longest + learners * (GPU_ROOM if on_gpu else CPU_ROOM)
    else:
        room = min(max(2 * longest, LEAST_UNSHARED_ROOM), MOST_UNSHARED_ROOM)
        wanted = max(longest + learners * room, learners * UNSHARED_GPU_BUDGET * on_gpu)
    if memory.gpu_bytes is None:
        return wanted
    fitting = memory.tokens_within(gpu_fraction * memory.gpu_bytes - sum(memory.state().values()))
    return max(longest, min(wanted, int(ACTIVATION_SHARE * fitting)))


def trunk_costs(memory: LearnerMemory) -> TrunkCosts:
    per_token = memory.activations_per_token / memory.layout.sequence_size
    return TrunkCosts(
        time=CPU_PASS_TOKENS if memory.gpu_bytes is None else GPU_PASS_TOKENS,
        memory=memory.copies_per_pass / per_token,
        memory_per_token=memory.trunk_per_token / memory.activations_per_token,
    )


def gpu_bytes_of(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None


def weight_bytes(model: nn.Module) -> int:
    """On this learner."""
    return sum(map(_own_bytes, model.parameters()))


@dataclass(frozen=True)
class DeviceShare:
    """The part of a GPU that is the policy's, and what else the learner keeps there."""

    fraction: float = 1.0
    frozen_bytes: int = 0
    """Of the other models that stay there."""
    moment_bytes: float = MOMENT_BYTES["adamw"]
    """For each trained weight."""


class TokenBudget:
    """The default budget of one learner's policy, and what trunks take from any budget."""

    def __init__(self, policy: Policy, layout: ParallelLayout, share: DeviceShare):
        self._policy, self._layout, self._share = policy, layout, share
        self._sizes = ModelSizes.of(policy.model)

    @property
    def trunk_costs(self) -> TrunkCosts:
        return trunk_costs(self._memory)

    def default(self, model: Policy, longest: int, backward: bool) -> int:
        """`model` is the policy, or one that only scores and so needs less."""
        memory, device = self._memory, model.device
        if memory.gpu_bytes is None:
            return default_budget(memory, longest, model.keeps_trunks)
        # What a recurrent layer keeps depends on its kernels, so hybrids get the cautious budget.
        is_known = model.keeps_trunks and not model.mixers
        budget = default_budget(memory, longest, is_known, self._share.fraction)
        free = torch.cuda.mem_get_info(device)[0]
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        fitting = memory.tokens_within(free - memory.state()["gradients"])
        while backward and budget > max(longest, fitting):
            budget = max(budget // 2, longest)
            if _CROWDED not in SLOWDOWNS:
                note_slowdown(_CROWDED)
        return budget

    @property
    def _memory(self) -> LearnerMemory:
        """Made anew each time, since activation checkpointing may be turned on after the build."""
        policy, share = self._policy, self._share
        held = share.moment_bytes, share.frozen_bytes
        gpu_bytes = gpu_bytes_of(policy.device)
        return LearnerMemory(self._sizes, policy.spec, self._layout, gpu_bytes, *held)


def _own_bytes(weight: Tensor) -> int:
    return local(weight).nbytes
