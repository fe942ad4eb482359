"""What the algorithm sends to a runner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import ray

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.engines.interface import Sampling
from rllib_llm.rewards.trainer_state import TrainerState
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.task.spec import TaskSpec


@dataclass(frozen=True)
class Weights:
    """One state of the policy. Every request names one, so no runner can sample from another."""

    version: int = 0
    """The number of updates behind it."""
    serial: int = 0
    """Tells two states apart after a restore. 0 is the model as loaded."""
    chunks: tuple[ray.ObjectRef, ...] = ()


@dataclass(frozen=True)
class SampleRequest:
    """The prompts that a runner is to play, with all that it needs for that."""

    task: TaskSpec
    split: str
    groups: list[GroupRequest]
    sampling: Sampling
    weights: Weights
    trainer_state: TrainerState

    @classmethod
    def of(
        cls,
        config: ResolvedConfig,
        task: TaskSpec,
        split: str,
        groups: list[GroupRequest],
        weights: Weights,
        trainer_state: TrainerState,
    ) -> Self:
        return cls(task, split, groups, config.sampling(split), weights, trainer_state)


Requester = Callable[[str, list[GroupRequest]], SampleRequest]
"""Makes requests for prompts of a split, always with the same weights."""
