"""Advantages, losses and the update step. The exports are for your own estimator or loss."""

from rllib_llm.training.advantages import AdvantageInputs
from rllib_llm.training.losses import LossInputs, LossOutputs

__all__ = ["AdvantageInputs", "LossInputs", "LossOutputs"]
