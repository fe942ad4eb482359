"""Turns the many ways of running out of memory into one error, which says what to try next."""

import re
from collections.abc import Iterator
from typing import Literal

import ray
import torch

from rllib_llm.algorithms.learners import LearnerLostError
from rllib_llm.algorithms.sizing import longest_expected
from rllib_llm.config import remedies
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import ConfigError, OutOfMemoryError, UserError, excerpt
from rllib_llm.task.base import BaseTask

Phase = Literal["loading", "sampling", "scoring", "updating", "saving", "running"]
Shortage = Literal["GPU", "host", "cache"]

_WHEN: dict[Phase, str] = {
    "loading": "while loading the weights",
    "sampling": "while sampling",
    "scoring": "while scoring the samples for their advantages",
    "updating": "during the update",
    "saving": "while saving the weights",
    "running": "during the run",
}
_WHO: dict[Shortage, str] = {"GPU": "A GPU", "host": "A host", "cache": "vLLM"}
_TYPES: dict[type[BaseException], Shortage] = {
    torch.OutOfMemoryError: "GPU",
    MemoryError: "host",
    ray.exceptions.OutOfMemoryError: "host",
}
# An error that has crossed from another process is often only text.
_TEXTS: dict[Shortage, str] = {
    "cache": "No available memory for the cache blocks|than the available KV cache",
    "GPU": r"(CUDA|HIP)( [Ee]rror:)? out of memory|torch\.OutOfMemoryError|STATUS_ALLOC_FAILED"
    "|is less than desired GPU memory utilization",
    "host": "DefaultCPUAllocator: |^MemoryError|killed due to the node running low on memory",
}
# The others shrink what only a backward pass or an optimiser step holds.
_HELPS_WITHOUT_GRADIENTS = {
    "loading": {"sharding", "lora_rank", "quantization"},
    "saving": {"sharding", "offload", "lora_rank"},
    "scoring": {"max_tokens_per_micro_batch", "sharding", "sequence_parallel_size", "offload"},
}


class _GpuOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """A program may catch torch's error, to try a smaller batch."""


def explained(
    error: Exception, phase: Phase, config: ResolvedConfig, task: BaseTask
) -> Exception | None:
    """The error to raise in its place, or None if it is not for lack of memory."""
    # A reward's or an env's error may quote one of its own, for which we have no setting.
    if isinstance(error, UserError) and not isinstance(error, ConfigError):
        return None
    when = "while evaluating" if config.is_supervised and phase == "scoring" else _WHEN[phase]
    for shortage, quote in _shortages_behind(error):
        message = (
            f"{_WHO[shortage]} ran out of memory {when}. Try "
            f"{_remedy(shortage, phase, config, task)}. `rllib-llm check` estimates what the run "
            f"needs. The first error was: {excerpt(quote)}"
        )
        kind = _GpuOutOfMemoryError if shortage == "GPU" else OutOfMemoryError
        # A trial that has lost a learner is retried, whatever the cause.
        is_lost = isinstance(error, LearnerLostError)
        return LearnerLostError(f"{error} {message}") if is_lost else kind(message)
    return None


def _shortages_behind(error: BaseException | None) -> Iterator[tuple[Shortage, str]]:
    """Each comes with the line that reports it."""
    while error is not None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        for shortage, pattern in _TEXTS.items():
            yield from ((shortage, line.strip()) for line in lines if re.search(pattern, line))
        yield from ((name, lines[0]) for kind, name in _TYPES.items() if isinstance(error, kind))
        error = error.__cause__


def _remedy(shortage: Shortage, phase: Phase, config: ResolvedConfig, task: BaseTask) -> str:
    if shortage == "cache":
        return remedies.cache_remedy(config)
    if shortage == "host" and config.num_gpus_per_learner:
        return remedies.host_remedy(config, has_loaded=phase != "loading")
    if phase == "sampling":
        return remedies.sampler_remedy(config)
    changes = remedies.learner_remedies(config, task.source.config, longest_expected(task).sequence)
    helpful = _HELPS_WITHOUT_GRADIENTS.get(phase)
    texts = (remedies.as_text(each) for each in changes if not helpful or each.keys() <= helpful)
    return next(texts, remedies.last_resort(config))
