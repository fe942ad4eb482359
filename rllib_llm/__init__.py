"""Reinforcement learning for language models as an RLlib algorithm."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rllib_llm.algorithms.dapo import DAPO, DAPOConfig
    from rllib_llm.algorithms.grpo import GRPO, GRPOConfig
    from rllib_llm.algorithms.learner import TextLearner
    from rllib_llm.algorithms.ppo import TextPPO, TextPPOConfig
    from rllib_llm.algorithms.sft import SFT, SFTConfig
    from rllib_llm.reporting.curation import curate
    from rllib_llm.reporting.reporter import CuratedReporter
    from rllib_llm.reporting.startup import init

__all__ = [
    "DAPO",
    "GRPO",
    "SFT",
    "CuratedReporter",
    "DAPOConfig",
    "GRPOConfig",
    "SFTConfig",
    "TextLearner",
    "TextPPO",
    "TextPPOConfig",
    "curate",
    "init",
]

# Exports are lazy because importing Ray and torch takes seconds.
_MODULES = {
    "DAPO": "algorithms.dapo",
    "DAPOConfig": "algorithms.dapo",
    "GRPO": "algorithms.grpo",
    "GRPOConfig": "algorithms.grpo",
    "SFT": "algorithms.sft",
    "SFTConfig": "algorithms.sft",
    "TextLearner": "algorithms.learner",
    "TextPPO": "algorithms.ppo",
    "TextPPOConfig": "algorithms.ppo",
    "curate": "reporting.curation",
    "CuratedReporter": "reporting.reporter",
    "init": "reporting.startup",
}
_SUBPACKAGES = ("data", "envs", "errors", "reporting", "rewards", "training")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
