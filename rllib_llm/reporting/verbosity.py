"""How much the console says: 0 (errors and a summary), 1 (a line per iteration) or 2 (details)."""

import os

from rllib_llm.errors import ConfigError

_LEVELS = {"0": 0, "1": 1, "2": 2}
_DEFAULT = "1"


def resolve_verbosity(explicit: int | None) -> int:
    """An explicit level wins over the AIR_VERBOSITY environment variable."""
    given: object
    if explicit is None:
        name, given = "AIR_VERBOSITY", os.environ.get("AIR_VERBOSITY", "").strip() or _DEFAULT
    else:
        name, given = "verbosity", explicit
    if str(given) not in _LEVELS:
        raise ConfigError(
            f"{name} is {given!r}. Use 0 (errors and a summary), 1 (a line per iteration) "
            "or 2 (details)."
        )
    return _LEVELS[str(given)]
