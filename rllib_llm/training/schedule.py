"""The learning rate over time."""

import math
from collections.abc import Sequence

import numpy as np


def peak_rate(lr: float | Sequence[Sequence[float]], env_steps: int) -> float:
    """`lr` itself, or its value if it is an RLlib schedule of [env steps, rate] pairs."""
    if not isinstance(lr, Sequence):
        return float(lr)
    return float(np.interp(env_steps, [point[0] for point in lr], [point[1] for point in lr]))


def learning_rate(
    step: int, lr: float, warmup_steps: int = 0, decay_steps: int | None = None, lr_min: float = 0.0
) -> float:
    """The rate after `step` optimiser steps. The decay counts from the start, warm-up included."""
    if step < warmup_steps:
        return lr * (step + 1) / (warmup_steps + 1)
    if decay_steps is None:
        return lr
    return (
        lr_min + (lr - lr_min) * (1 + math.cos(math.pi * min(step, decay_steps) / decay_steps)) / 2
    )
