"""torch.compile, as this package uses it. It holds the only use of dynamo's private settings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

# One function serves every model, window and gradient mode in the process, which is more variants
# than dynamo's default of 8. Past its limit, dynamo runs the function uncompiled.
RECOMPILE_LIMIT = 256


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiled at its first call, for inputs of any length."""
    inner = torch.compile(function, dynamic=True, **options)

    def call(*arguments: Any, **named: Any) -> Any:
        with (
            # Floats such as a norm's epsilon never change, so they are better taken as constants.
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, specialize_float=True),
            # Sizes that are equal by chance, such as tiles and heads, must not be tied together.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return inner(*arguments, **named)

    return call


def compiled_where_it_pays(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """A decoder layer's `forward`. Small trees and prefills would not earn back a compilation."""
    pays = getattr(named.get("tree_attention"), "is_worth_compiling", False)
    return (_compiled_call() if pays else _call)(forward, *arguments, **named)


def _call(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return forward(*arguments, **named)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    return compiled(_call)
