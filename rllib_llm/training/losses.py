"""Policy losses: pure functions that return one loss per sampled token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """The sampled tokens of some whole sequences. Only `logprobs` carries a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    sequence_index: Tensor
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_dual: float | None = None

    @property
    def log_ratio(self) -> Tensor:
        """Clamped, so that its exponential is finite."""
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def sequence_mean(self, per_token: Tensor) -> Tensor:
        """For each token, the mean over its sequence."""
        means = torch.zeros_like(per_token).scatter_reduce(
            0, self.sequence_index, per_token, "mean", include_self=False
        )
        return means[self.sequence_index]


class LossOutputs(NamedTuple):
    """What a policy loss returns if it also reports its clipping. Both are per token."""

    loss: Tensor
    clipped: Tensor | None = None
    """Where a clip binds, for `actor/pg_clipfrac`."""


PolicyLoss = Callable[[LossInputs], LossOutputs | Tensor]


def clipped(tokens: LossInputs) -> LossOutputs:
    return _clip(tokens, tokens.log_ratio.exp())


def gspo(tokens: LossInputs) -> LossOutputs:
    """Clips on the sequence's mean log-ratio, in the form that allows per-token advantages."""
    log_ratio = tokens.sequence_mean(tokens.log_ratio).detach()
    return _clip(tokens, (log_ratio + (tokens.logprobs - tokens.logprobs.detach())).exp())


def cispo(tokens: LossInputs) -> LossOutputs:
    """Clips the importance weight instead of the update, so every token keeps a gradient."""
    ratio = tokens.log_ratio.exp().detach()
    weight = ratio.clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    return LossOutputs(-weight * tokens.advantages * tokens.logprobs, weight != ratio)


def cross_entropy(tokens: LossInputs) -> Tensor:
    """SFT's loss."""
    return -tokens.logprobs


def _clip(tokens: LossInputs, ratio: Tensor) -> LossOutputs:
    free = -tokens.advantages * ratio
    bounded = -tokens.advantages * ratio.clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    loss = torch.maximum(free, bounded)
    if tokens.clip_dual is not None:
        ceiling = -tokens.advantages * tokens.clip_dual
        loss = torch.where(tokens.advantages < 0, torch.minimum(loss, ceiling), loss)
    return LossOutputs(loss, bounded > free)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    log_ratio = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio**2 / 2
    return torch.expm1(-log_ratio) + log_ratio


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    errors = (values - returns) ** 2
    if clip is not None:
        bounded = old_values + (values - old_values).clamp(-clip, clip)
        errors = torch.maximum(errors, (bounded - returns) ** 2)
    return errors / 2


POLICY_LOSSES: dict[str, PolicyLoss] = {"clipped": clipped, "gspo": gspo, "cispo": cispo}
