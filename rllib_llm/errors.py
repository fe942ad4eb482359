"""Errors that a user can fix. The command line shows them without a traceback."""

import difflib
import traceback
from collections.abc import Collection, Iterable

from rllib_llm.redaction import redacted

LONGEST_MESSAGE = 500
LONGEST_TRACEBACK = 2000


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


class OutOfMemoryError(UserError, RuntimeError, MemoryError):
    """A device or a host has run out of memory. What catches Python's error catches it too."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return excerpt(lines[0]) if lines else type(error).__name__


def traceback_of(error: BaseException) -> str:
    """Each message is cut first, so that a long one cannot crowd out the frames or its own type."""
    parts = [excerpt(part) for part in traceback.format_exception(error)]
    return _cut("".join(parts).rstrip(), LONGEST_TRACEBACK)


def excerpt(text: object, secrets: Collection[str] = ()) -> str:
    """Text from an exception or a server, without secrets and short enough to keep in every row."""
    # The first cut bounds the work, and is wide so that it splits no secret in the part that stays.
    return _cut(redacted(_cut(str(text), 8 * LONGEST_MESSAGE), secrets), LONGEST_MESSAGE)


def _cut(text: str, limit: int) -> str:
    kept = (limit - len(gap := " [...] ")) // 2
    return text if len(text) <= limit else text[:kept] + gap + text[-kept:]
