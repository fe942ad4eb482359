"""What the learner trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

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
    step_tokens: int = 0
    """The sampled tokens of that whole step, over all learners."""

    @property
    def length(self) -> int:
        return len(self.sequence.token_ids)


def gather(samples: Sequence[Sample], name: str, dtype: type | None = None) -> Tensor:
    is_sampled = name == "sampler_logprobs"
    parts = [s.sequence.logprobs if is_sampled else s.per_token[name] for s in samples]
    return torch.from_numpy(np.concatenate(parts, dtype=dtype))


def micro_batch(samples: Sequence[Sample], logprobs: Tensor) -> dict[str, Any]:
    """What a loss knows of `samples`: one value per sampled token, on the device of `logprobs`."""
    counts = torch.tensor([sample.sequence.num_sampled for sample in samples])
    index = torch.arange(len(samples)).repeat_interleave(counts)
    columns = {name: gather(samples, name) for name in (*samples[0].per_token, "sampler_logprobs")}
    columns["sequence_index"] = index
    columns["loss_weights"] = torch.tensor([sample.loss_weight for sample in samples])[index]
    return {
        "samples": samples,
        "old_logprobs": logprobs.detach(),  # They are the same until the weights have moved.
        **{name: values.to(logprobs.device, non_blocking=True) for name, values in columns.items()},
    }


def scatter(samples: Sequence[Sample], name: str, values: Tensor) -> None:
    flat, start = values.detach().float().cpu().numpy(), 0
    if len(flat) != sum(sample.sequence.num_sampled for sample in samples):
        raise ValueError(f"{len(flat)} {name} are not one for each sampled token.")
    for sample in samples:
        sample.per_token[name] = flat[start : (start := start + sample.sequence.num_sampled)]
