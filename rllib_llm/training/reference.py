"""The frozen models that a policy is compared with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from rllib_llm.modeling.policy import Policy

Frozen = Callable[[], AbstractContextManager[Policy]]
"""Lends a frozen model for the length of a `with` block."""


def separate_model(model: Policy, device: torch.device, offload: bool) -> Frozen:
    model.requires_grad_(False)

    @contextmanager
    def lend() -> Iterator[Policy]:
        try:
            yield model.to(device) if offload else model
        finally:
            if offload:
                model.cpu()

    return lend


def initial_adapter(policy: Policy) -> Frozen:
    """The policy as it is now, at the cost of one more adapter instead of one more model."""
    other = {name: weight.detach().clone() for name, weight in policy.trainable_weights().items()}

    @torch.no_grad()
    def swap() -> None:
        for name, weight in policy.trainable_weights().items():
            held = weight.clone()
            weight.copy_(other[name])
            other[name] = held

    @contextmanager
    def lend() -> Iterator[Policy]:
        swap()
        try:
            yield policy
        finally:
            swap()

    return lend
