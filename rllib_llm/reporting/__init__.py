"""The console, hints and reports. Nothing here loads torch."""

import importlib
from typing import TYPE_CHECKING, Any

from rllib_llm.reporting.profile import Column, Profile
from rllib_llm.reporting.profiles import LANGUAGE_MODEL, NEW_STACK, OLD_STACK

if TYPE_CHECKING:
    from rllib_llm.reporting.trackers.tensorboard import TensorBoardLogger
    from rllib_llm.reporting.trackers.wandb import WandbLogger

__all__ = [
    "LANGUAGE_MODEL",
    "NEW_STACK",
    "OLD_STACK",
    "Column",
    "Profile",
    "TensorBoardLogger",
    "WandbLogger",
]

# These are lazy because they import Ray, which a report does not need.
_TRACKERS = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb"}


def __getattr__(name: str) -> Any:
    if name in _TRACKERS:
        return getattr(importlib.import_module(f"{__name__}.trackers.{_TRACKERS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
