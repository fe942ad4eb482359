"""The whole loss of a micro-batch: policy loss, KL, entropy bonus and value loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rllib_llm.errors import ConfigError
from rllib_llm.modeling.policy import TokenOutputs
from rllib_llm.training.losses import (
    MAX_LOG_RATIO,
    POLICY_LOSSES,
    LossInputs,
    LossOutputs,
    PolicyLoss,
    clipped,
    kl_penalty,
    value_loss,
)
from rllib_llm.training.samples import Sample


@dataclass(frozen=True)
class Objective:
    """The loss to minimise. Its fields are the resolved config keys of the same names."""

    policy_loss: PolicyLoss = clipped
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_dual: float | None = None
    kl_coeff: float = 0.0
    """In the loss: 0 where the penalty is in the reward."""
    kl_estimator: str = "k3"
    entropy_coeff: float = 0.0
    importance_cap: float | None = None
    vf_loss_coeff: float = 0.0
    vf_clip_param: float | None = None
    temperature: float = 1.0
    importance_mask: tuple[float, float] | None = None

    def has_gradient(self, sample: Sample) -> bool:
        if self.kl_coeff or self.entropy_coeff or self.vf_loss_coeff:
            return True
        # Nothing says that a user's loss vanishes with the advantage.
        is_custom = self.policy_loss not in POLICY_LOSSES.values()
        return is_custom or bool(sample.per_token["advantages"].any())

    def loss(
        self, outputs: TokenOutputs, batch: Mapping[str, Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of a `micro_batch`'s losses, and sums for the metrics."""
        logprobs, weights = outputs.logprobs, batch["loss_weights"]
        tokens = LossInputs(
            logprobs,
            batch["old_logprobs"],
            batch["advantages"],
            outputs.entropy.detach(),
            batch["sequence_index"],
            self.clip_low,
            self.clip_high,
            self.clip_dual,
        )
        policy_loss, is_clipped = self._policy_loss(tokens)
        importance, is_masked = self._importance(tokens.old_logprobs - batch["sampler_logprobs"])
        if self.importance_cap is not None:
            policy_loss = policy_loss * importance
        weights = weights.masked_fill(is_masked, 0)

        log_ratio = tokens.log_ratio
        sums = {"pg_loss": weights * policy_loss, "entropy": tokens.entropy, "ppo_kl": -log_ratio}
        sums |= {"masked": is_masked, "importance": importance, "importance_squared": importance**2}
        loss = policy_loss
        if is_clipped is not None:
            sums["pg_clipfrac"] = is_clipped
        if self.clip_dual is not None:
            sums["pg_clipfrac_lower"] = (tokens.advantages < 0) & (log_ratio.exp() > self.clip_dual)
        if self.kl_coeff:
            sums["reference_kl"] = kl_penalty(
                logprobs, batch["reference_logprobs"], self.kl_estimator
            )
            loss = loss + self.kl_coeff * sums["reference_kl"]
        if self.entropy_coeff:
            loss = loss - self.entropy_coeff * outputs.entropy
        if outputs.values is not None:
            errors = value_loss(
                outputs.values, batch["values"], batch["returns"], self.vf_clip_param
            )
            sums["vf_loss"] = weights * errors
            loss = loss + self.vf_loss_coeff * errors
        sums["loss"] = total = (weights * loss).sum()
        return total, {name: value.detach().sum().float() for name, value in sums.items()}

    def _importance(self, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Learner over sampler probability after the mask and the cap, and where it is masked."""
        ratio = gap.clamp(max=MAX_LOG_RATIO).exp()
        low, high = self.importance_mask or (0.0, math.inf)
        is_masked = (ratio < low) | (ratio > high)
        return ratio.clamp(max=self.importance_cap or math.inf).masked_fill(is_masked, 0), is_masked

    def _policy_loss(self, tokens: LossInputs) -> LossOutputs:
        result = self.policy_loss(tokens)
        outputs = result if isinstance(result, LossOutputs) else LossOutputs(result)
        if getattr(outputs.loss, "shape", None) != tokens.logprobs.shape:
            raise ConfigError(
                f"policy_loss {getattr(self.policy_loss, '__name__', '')} must return a tensor "
                "with one loss per token, like `logprobs`. loss_aggregation takes the mean."
            )
        return outputs
