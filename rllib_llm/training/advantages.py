"""Advantage estimators: pure functions that return one value per episode, or one per token."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_llm.trajectory import scores_tie

EPSILON = 1e-6
_BLOCK = 16


@dataclass(frozen=True)
class AdvantageInputs:
    """An iteration's scored episodes. Per-token tensors hold sampled tokens only, in order."""

    token_rewards: Tensor
    """Each turn's reward on its last token, less any KL penalty."""
    lengths: Tensor
    """Sampled tokens per episode."""
    group_index: Tensor
    """Each episode's group, counted from 0."""
    logprobs: Tensor
    values: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    gamma: float = 1.0
    lambda_: float = 1.0

    @property
    def rewards(self) -> Tensor:
        """The total per episode."""
        return torch.segment_reduce(self.token_rewards, "sum", lengths=self.lengths)

    @property
    def group_size(self) -> Tensor:
        return self.group_index.bincount()[self.group_index]

    def by_episode(self, per_token: Tensor) -> tuple[Tensor, ...]:
        return per_token.split(self.lengths.tolist())

    def over_group(self, per_episode: Tensor, reduction: str) -> Tensor:
        """For each episode, the "sum", "mean", "amin" or "amax" of its group."""
        reduced = torch.zeros_like(per_episode).scatter_reduce(
            0, self.group_index, per_episode, reduction, include_self=False
        )
        return reduced[self.group_index]

    def centred_rewards(self) -> Tensor:
        """Less the group's mean. Exactly 0 where only rounding tells the two apart."""
        rewards = self.rewards
        mean = self.over_group(rewards, "mean")
        residue = scores_tie(torch.minimum(rewards, mean), torch.maximum(rewards, mean))
        return (rewards - mean).masked_fill(residue, 0)


Estimator = Callable[[AdvantageInputs], Tensor]


def grpo(batch: AdvantageInputs) -> Tensor:
    centred = batch.centred_rewards()
    variance = batch.over_group(centred**2, "sum") / (batch.group_size - 1).clamp(min=1)
    return centred / (variance.sqrt() + EPSILON)


def dr_grpo(batch: AdvantageInputs) -> Tensor:
    return batch.centred_rewards()


def rloo(batch: AdvantageInputs) -> Tensor:
    """The reward less the mean of the others in its group."""
    return batch.centred_rewards() * batch.group_size / (batch.group_size - 1).clamp(min=1)


def reinforce_plus_plus(batch: AdvantageInputs) -> Tensor:
    return whiten_in_place(discounted_returns(batch))


def gae(batch: AdvantageInputs) -> Tensor:
    assert batch.values is not None
    return whiten_in_place(lambda_returns(batch) - batch.values)


def distillation(batch: AdvantageInputs) -> Tensor:
    """Its policy gradient lowers the reverse KL to the teacher at each token."""
    assert batch.teacher_logprobs is not None
    return batch.teacher_logprobs - batch.logprobs


def lambda_returns(batch: AdvantageInputs) -> Tensor:
    """The critic's targets. Nothing follows an episode's last token, even if it was cut off."""
    assert batch.values is not None
    next_values = batch.values.roll(-1)
    next_values[batch.lengths.cumsum(0) - 1] = 0
    errors = batch.token_rewards + batch.gamma * next_values - batch.values
    return _discounted_sums(errors, batch.lengths, batch.gamma * batch.lambda_) + batch.values


def discounted_returns(batch: AdvantageInputs) -> Tensor:
    return _discounted_sums(batch.token_rewards, batch.lengths, batch.gamma)


def whiten_in_place(values: Tensor) -> Tensor:
    if scores_tie(*values.aminmax()):
        return values.zero_()
    values -= values.mean()
    return values.div_(values.norm() / math.sqrt(len(values) - 1) + EPSILON)


def _discounted_sums(values: Tensor, lengths: Tensor, discount: float) -> Tensor:
    """From each value to its episode's end.

    Episodes are padded to whole blocks, and one product gives the sums within every block. What
    follows a block is the same problem on the blocks' first sums.
    """
    if len(values) == len(lengths):
        return values.clone()
    blocks = (lengths + _BLOCK - 1) // _BLOCK
    runs = torch.stack([lengths, blocks * _BLOCK - lengths], 1).numpy().ravel()
    is_real = np.tile([True, False], len(lengths)).repeat(runs)
    padded = values.new_zeros(len(is_real))
    padded.numpy()[is_real] = values.numpy()
    places = torch.arange(_BLOCK, dtype=values.dtype)
    sums = padded.view(-1, _BLOCK) @ (discount ** (places[:, None] - places)).tril()
    following = _discounted_sums(sums[:, 0], blocks, discount**_BLOCK).roll(-1)
    following[blocks.cumsum(0) - 1] = 0
    sums.addr_(following, discount ** (_BLOCK - places))
    return torch.from_numpy(sums.numpy().ravel()[is_real])


ESTIMATORS: dict[str, Estimator] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "gae": gae,
    "distillation": distillation,
}
GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo")
