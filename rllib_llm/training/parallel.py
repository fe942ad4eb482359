"""How the learners divide the work. All logic that depends on a rank is here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.sequence_parallel import check_split
from rllib_llm.training.passes import BACKWARD, FORWARD, Pass, directions_of
from rllib_llm.training.sharding import shard

T = TypeVar("T")
# The rest of a device is needed for activations, or for vLLM's cache.
STATE_SHARE = 0.25


@dataclass(frozen=True)
class ParallelLayout:
    """One learner's place among all of them, along the data, shard and sequence dimensions.

    Learners of one data rank get the same samples, and each takes a part of their tokens. Those of
    one shard rank hold the same part of the weights.
    """

    world_size: int = 1
    is_sharded: bool = False
    """Whether the weights are split between learners (FSDP), or copied to each (DDP)."""
    sequence_size: int = 1
    rank: int = 0
    num_copies: int = 1
    """Of the sharded weights. Each lies on learners of consecutive ranks."""
    _meshes: dict[tuple[str, ...], DeviceMesh] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def of_this_process(self) -> Self:
        return dataclasses.replace(self, rank=dist.get_rank() if self.world_size > 1 else 0)

    def within_nodes(self, learners_per_node: int, state_bytes: float, device_bytes: float) -> Self:
        """Shards over the fewest nodes that have room, since gathers between nodes are slow."""
        for size in range(learners_per_node, self.world_size, learners_per_node):
            fits = state_bytes / size <= STATE_SHARE * device_bytes
            if self.is_sharded and size > 1 and self.world_size % size == 0 and fits:
                return dataclasses.replace(self, num_copies=self.world_size // size)
        return self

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
        return self.world_size // self.num_copies if self.is_sharded else 1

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
        """Scales a loss so that the mean which DDP and FSDP take is a sum over data ranks."""
        return loss * self.data_size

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

    def agreed(self, budget: int, device: torch.device) -> int:
        """Learners that share micro-batches must cut them alike, whatever memory each has free."""
        if self.sequence_size == 1:
            return budget
        least = torch.tensor(budget, device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN, self._sequence_group(device))
        return int(least)

    def shard_mesh(self, device: torch.device) -> DeviceMesh | None:
        """Under FSDP. If a copy of the weights takes only some learners, it has two dimensions."""
        if not self.is_sharded:
            return None
        sizes = {"copy": self.num_copies} if self.num_copies > 1 else {}
        return self._mesh(device, **sizes, shard=self.shard_size)

    def place(self, policy: Policy, device: torch.device) -> None:
        """Moves a model to the device, as a whole or as this learner's shard."""
        self.share_tokens(policy, device)
        if mesh := self.shard_mesh(device):
            shard(policy, mesh, device)
        else:
            policy.to(device)

    def share_tokens(self, policy: Policy, device: torch.device) -> None:
        if self.sequence_size > 1:
            config = policy.model.config
            check_split(config, self.sequence_size, self.world_size, policy.plain_reason)
            policy.sequence_group = self._sequence_group(device)

    def _sequence_group(self, device: torch.device) -> dist.ProcessGroup:
        mesh = self._mesh(device, data=self.data_size, sequence=self.sequence_size)
        return mesh.get_group("sequence")

    def _mesh(self, device: torch.device, **sizes: int) -> DeviceMesh:
        """Each is made once, since its process groups take memory on a GPU."""
        if (names := tuple(sizes)) not in self._meshes:
            shape = tuple(sizes.values())
            self._meshes[names] = init_device_mesh(device.type, shape, mesh_dim_names=names)
        return self._meshes[names]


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
