"""What the learner trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rllib_llm.trajectory import TokenSequence

PerToken = dict[str, npt.NDArray[np.float32]]


@dataclass(eq=False)
class Sample:
    """A token sequence, with what is known about each of its sampled tokens."""

    sequence: TokenSequence
    group_id: int
    per_token: PerToken = field(default_factory=dict)
    """Any of advantages, returns, values, old_logprobs, reference_logprobs, teacher_logprobs."""
    loss_weight: float = 0.0
    """Each token's share in its optimiser step's loss. This makes micro-batching irrelevant."""

    @property
    def length(self) -> int:
        return len(self.sequence.token_ids)


def gather(samples: Sequence[Sample], name: str) -> Tensor:
    if name == "sampler_logprobs":
        return torch.from_numpy(np.concatenate([s.sequence.logprobs for s in samples]))
    return torch.from_numpy(np.concatenate([sample.per_token[name] for sample in samples]))


def scatter(samples: Sequence[Sample], name: str, values: Tensor) -> None:
    parts = values.detach().float().cpu().split([s.sequence.num_sampled for s in samples])
    for sample, part in zip(samples, parts, strict=True):
        sample.per_token[name] = part.numpy()
