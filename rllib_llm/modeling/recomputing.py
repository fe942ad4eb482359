"""Activation checkpointing. transformers' own switch needs training mode, and so dropout."""

import functools
from collections.abc import Iterable
from typing import Any

from torch.utils.checkpoint import checkpoint


def set_recomputing(layers: Iterable[Any], is_on: bool) -> None:
    """It may be changed between any two updates, also on layers that are sharded."""
    for layer in layers:
        was_on = getattr(layer.forward, "func", None) is checkpoint
        if is_on and not was_on:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        elif was_on and not is_on:
            layer.forward = layer.forward.args[0]
