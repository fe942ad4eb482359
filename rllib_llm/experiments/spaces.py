"""Search spaces as an experiment file writes them, such as `{loguniform: [1e-6, 1e-4]}`."""

from typing import Any

from ray import tune

from rllib_llm.errors import ConfigError

_OPTIONS = ("grid_search", "choice")
_RANGES = {
    "uniform": "[low, high]",
    "loguniform": "[low, high]",
    "randint": "[low, high]",
    "lograndint": "[low, high]",
    "quniform": "[low, high, step]",
    "qloguniform": "[low, high, step]",
    "qrandint": "[low, high, step]",
}


def with_spaces(key: str, value: Any) -> Any:
    """`value` with Tune's objects in place of the spaces in it, at any depth of mappings."""
    if not isinstance(value, dict):
        return value
    kind = next(iter(value), None)
    if len(value) != 1 or kind not in (*_OPTIONS, *_RANGES):
        return {name: with_spaces(f"{key}.{name}", item) for name, item in value.items()}
    arguments = value[kind]
    if kind in _OPTIONS:
        if not isinstance(arguments, list) or not arguments:
            raise ConfigError(f"{key}: {kind} takes a list of values, not {arguments!r}.")
        return getattr(tune, kind)(arguments)
    try:
        numbers = int if "int" in kind else int | float
        if not all(isinstance(a, numbers) for a in arguments) or arguments[0] >= arguments[1]:
            raise ValueError("low must be a number below high")
        if len(arguments) != len(_RANGES[kind].split(",")):
            raise ValueError(f"it has {len(arguments)} values")
        return getattr(tune, kind)(*arguments)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ConfigError(
            f"{key}: {kind} takes {_RANGES[kind]}, not {arguments!r} ({str(error).rstrip('.')})."
        ) from error
