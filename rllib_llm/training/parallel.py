"""How the learners divide the work. All logic that depends on a rank is here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rllib_llm.modeling.loading import beyond_the_text, decoder_layers
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.policy import Policy
from rllib_llm.training.passes import BACKWARD, FORWARD, Pass, directions_of

T = TypeVar("T")


@dataclass(frozen=True)
class ParallelLayout:
    """One learner's place among all of them, along the data, shard and sequence dimensions.

    Learners of one data rank get the same samples, and those of one shard rank hold the same part
    of the weights. No config key sets `sequence_size`, so each learner has samples of its own.
    """

    world_size: int = 1
    is_sharded: bool = False
    """Whether the weights are split over all learners (FSDP), or copied to each (DDP)."""
    sequence_size: int = 1
    rank: int = 0

    def of_this_process(self) -> Self:
        return dataclasses.replace(self, rank=dist.get_rank() if self.world_size > 1 else 0)

    @property
    def data_size(self) -> int:
        return self.world_size // self.sequence_size

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_size

    @property
    def sequence_rank(self) -> int:
        return self.rank % self.sequence_size

    @property
    def shard_size(self) -> int:
        return self.world_size if self.is_sharded else 1

    @property
    def shard_rank(self) -> int:
        return self.rank % self.shard_size

    @property
    def is_first(self) -> bool:
        """The first learner returns what all of them have gathered."""
        return self.rank == 0

    def own_share(self, shares: Sequence[T]) -> T:
        """Takes one share for each data rank, and returns this learner's."""
        return shares[self.data_rank]

    def deal(self, shares: Sequence[T]) -> list[T]:
        """Takes one share for each data rank, and returns one for each learner."""
        return [shares[rank // self.sequence_size] for rank in range(self.world_size)]

    def summed(self, loss: Tensor) -> Tensor:
        """Scales a loss so that the mean which DDP and FSDP take over learners is a sum."""
        return loss * self.world_size

    def with_fillers(
        self, schedule: list[Pass], backward: bool, device: torch.device
    ) -> list[Pass]:
        """Every learner must join each collective, even with nothing of its own to compute."""
        if self.is_sharded:
            most = torch.tensor(len(schedule), device=device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            if not backward:
                return schedule + [p for _ in range(len(schedule), most, 2) for p in [Pass()] * 2]
            moves = torch.zeros(self.world_size, int(most) + 1, dtype=torch.int32)
            moves[self.rank, : len(schedule)] = torch.tensor(directions_of(schedule))
            dist.all_reduce(moves := moves.to(device))
            return in_lockstep(schedule, moves.cpu().numpy(), self.rank)
        # DDP averages in the backward pass that directly follows a forward one.
        if self.world_size > 1 and backward and (not schedule or schedule[-1].stop):
            return schedule + [Pass()] * 2
        return schedule

    def place(self, policy: Policy, device: torch.device) -> None:
        """Moves a model to the device. FSDP2 shards it layer by layer as it goes."""
        if not self.is_sharded:
            policy.to(device)
            return
        mesh = init_device_mesh(device.type, (self.shard_size,))
        for layer in decoder_layers(policy.model):
            fully_shard(layer, mesh=mesh)
        # Each learner runs the tower on pictures of its own, so each holds all of it.
        tower = beyond_the_text(policy.model) if has_vision_tower(policy.model.config) else set()
        for weight in tower:
            weight.data = weight.data.to(device)
        fully_shard(policy, mesh=mesh, reshard_after_forward=True, ignored_params=tower)


def in_lockstep(schedule: list[Pass], directions: npt.NDArray[np.int32], rank: int) -> list[Pass]:
    """Adds fillers, so that all learners go forward together and backward together.

    `directions` has a row for each learner's schedule, which ends in at least one 0.
    """
    learners, merged, fillers = np.arange(len(directions)), [], []
    done, spare_fillers = np.zeros((2, len(directions)), int)
    while (wanted := directions[learners, done]).any():
        # To fill a backward pass, a learner needs a filler that has gone forward.
        can_go_back = (wanted == BACKWARD) | (spare_fillers > 0)
        direction = BACKWARD if BACKWARD in wanted and can_go_back.all() else FORWARD
        if wanted[rank] == direction:
            merged.append(schedule[done[rank]])
        elif direction == FORWARD:
            fillers.append(Pass())
            merged.append(fillers[-1])
        else:
            merged.append(fillers.pop())
        done += wanted == direction
        spare_fillers += (wanted != direction) * direction
    return merged


def whole(tensor: Tensor) -> Tensor:
    """Under FSDP every learner must call it for the same tensors in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, model: Tensor) -> Tensor:
    """This learner's shard of a whole tensor if `model` is sharded, and else the tensor itself."""
    if not isinstance(model, DTensor):
        return tensor
    tensor = tensor.to(model.device)
    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
