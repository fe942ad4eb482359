"""The keys of an experiment, as docs/experiments.md describes them."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from rllib_llm.config.schema import check_value
from rllib_llm.convert.keys import advice_on
from rllib_llm.errors import ConfigError, did_you_mean

T = TypeVar("T")


def _bounded(default: Any, **bounds: float) -> Any:
    return field(default=default, metadata={"bounds": bounds})


@dataclass(frozen=True)
class CheckpointSpec:
    """When trials save, and which checkpoints they keep: an experiment's `checkpoint` section."""

    interval_s: float | None = _bounded(900.0, at_least=0)
    frequency: int | None = _bounded(None, at_least=1)
    at_end: bool = True
    keep_latest: int | None = _bounded(None, at_least=1)
    keep_best: int = _bounded(1, at_least=0)


@dataclass(frozen=True)
class ExperimentSpec:
    """The keys that an experiment file has under an experiment's name."""

    run: str = ""
    env: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    stop: dict[str, Any] = field(default_factory=dict)
    pass_criteria: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None
    mode: Literal["max", "min"] = "max"
    num_samples: int = _bounded(1, at_least=1)
    max_concurrent_trials: int | None = _bounded(None, at_least=1)
    time_budget_s: float | None = _bounded(None, above=0)
    scheduler: dict[str, Any] | None = None
    search_alg: dict[str, Any] | None = None
    loggers: dict[str, Any] = field(default_factory=dict)
    checkpoint: dict[str, Any] = field(default_factory=dict)
    max_retries: int = _bounded(3, at_least=0)
    show_replies: int = _bounded(0, at_least=0)
    start_from: str | None = None

    @property
    def checkpointing(self) -> CheckpointSpec:
        return _checked(CheckpointSpec, self.checkpoint, "checkpoint")


EXPERIMENT_KEYS = [key.name for key in dataclasses.fields(ExperimentSpec)]


@dataclass(frozen=True)
class NamedExperiment:
    """An experiment with its name and the file that it comes from."""

    name: str
    file: Path
    spec: ExperimentSpec
    overridden: frozenset[str] = frozenset()
    """The config keys from the command line, whose paths are relative to the working directory."""
    has_mode: bool = True
    """Whether it says so itself if its metric is to be high or low."""

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.-]+", "_", self.name).strip("._")[:100] or "experiment"


def parse_spec(body: Mapping[str, Any]) -> ExperimentSpec:
    spec = _checked(ExperimentSpec, body, "experiment")
    if not spec.run:
        raise ConfigError("It names no algorithm. Add `run: GRPO`, for example.")
    for key, limit in spec.stop.items():
        if isinstance(limit, bool) or not isinstance(limit, int | float):
            raise ConfigError(f"stop.{key} is {limit!r}, but must be a number.")
    _checked(CheckpointSpec, spec.checkpoint, "checkpoint")
    return spec


def _checked(kind: type[T], given: Mapping[str, Any], what: str) -> T:
    fields = {key.name: key for key in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in given.items():
        if key not in fields:
            hint = advice_on(str(key), value, section="config.") or did_you_mean(str(key), fields)
            hint = hint or f" The keys are {', '.join(fields)}."
            raise ConfigError(f"There is no {what} key {key!r}.{hint}")
        if value is not None or fields[key].default_factory is not dict:  # an emptied section
            check_value(fields[key], value)
            values[key] = value
    return kind(**values)
