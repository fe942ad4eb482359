"""Advantage estimators: pure functions that return one value per episode, or one per token."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_llm.trajectory import scores_tie

EPSILON = 1e-6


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
        return torch.stack([part.sum() for part in self.by_episode(self.token_rewards)])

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
    return _whiten(_discounted_sums(batch, batch.token_rewards, batch.gamma))


def gae(batch: AdvantageInputs) -> Tensor:
    assert batch.values is not None
    return _whiten(lambda_returns(batch) - batch.values)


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
    return _discounted_sums(batch, errors, batch.gamma * batch.lambda_) + batch.values


def _discounted_sums(batch: AdvantageInputs, per_token: Tensor, discount: float) -> Tensor:
    sums: list[float] = []
    for episode in batch.by_episode(per_token):
        backwards = itertools.accumulate(episode.flip(0).tolist(), lambda a, b: discount * a + b)
        sums += reversed(list(backwards))
    return torch.tensor(sums, dtype=per_token.dtype)


def _whiten(values: Tensor) -> Tensor:
    if scores_tie(values.min(), values.max()):
        return torch.zeros_like(values)
    return (values - values.mean()) / (values.std() + EPSILON)


ESTIMATORS: dict[str, Estimator] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "gae": gae,
    "distillation": distillation,
}
GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo")
