"""Errors that a user can fix. The command line shows them without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Its message names the cause and the remedy."""


class ConfigError(UserError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(UserError):
    """A dataset is missing, broken or ambiguous."""


class ModelError(UserError):
    """A model cannot be found or used."""


class RewardError(UserError):
    """A reward function breaks its contract, or fails too often to train on."""


class EnvError(UserError):
    """An environment breaks its contract, or fails too often to train on."""


class CheckpointError(UserError):
    """A checkpoint cannot be written or read."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
