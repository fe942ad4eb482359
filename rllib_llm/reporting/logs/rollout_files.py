"""Reads the rollout files of a run, also those that an earlier release wrote."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rllib_llm.data.rollout_folders import moved_rollouts
from rllib_llm.errors import DataError, first_line
from rllib_llm.reporting.logs.run import Run
from rllib_llm.trajectory import is_reply

Row = dict[str, Any]


def rollouts_of(run: Run) -> Path | None:
    """The folder of its training files. Those of its evaluations are in `evaluation` there."""
    if run.folder is None:
        return None
    own, moved = run.folder / "rollouts", run.config.get("rollout_dir")
    if own.is_dir() or not isinstance(moved, str):
        return own
    return moved_rollouts(run.folder, moved)


def read_rows(file: Path, columns: Sequence[str]) -> list[Row]:
    """A column that the file lacks is None."""
    try:
        with pq.ParquetFile(file) as parquet:
            names = parquet.schema_arrow.names
            rows = parquet.read([name for name in columns if name in names]).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{file} cannot be read: {first_line(error)}") from error
    return [dict.fromkeys(columns) | row for row in rows]


def grouped(rows: Sequence[Row]) -> dict[Any, list[Row]]:
    """By `group_id`, with one row for each episode, though it may have several contexts."""
    groups: dict[Any, dict[Any, Row]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(row["group_id"], {})[row["episode_id"] or number] = row
    return {group_id: list(episodes.values()) for group_id, episodes in groups.items()}


def messages_of(row: Row) -> list[Row]:
    return [message for message in from_json(row["messages"], list) if isinstance(message, dict)]


def question_of(row: Row) -> str:
    """The prompt's last words from the user, without the template and any examples."""
    messages = messages_of(row)
    asked = [m for m in messages[: first_reply(row, messages)] if m.get("role") == "user"]
    return str(asked[-1].get("content") if asked else row["prompt"] or "")


def first_reply(row: Row, messages: Sequence[Row]) -> int:
    """Where the prompt ends. Few-shot answers are assistant messages too, but are part of it."""
    replies = [n for n, message in enumerate(messages) if is_reply(message)]
    if turns := len(row["turn_rewards"] or ()):  # A short reply may be in the prompt too.
        sampled = replies[-turns:]
    else:
        prompt = str(row["prompt"] or "")
        sampled = [n for n in replies if str(messages[n].get("content") or "\0") not in prompt]
    return sampled[0] if sampled else len(messages)


def task_score(row: Row) -> float:
    """The score of an episode that has one, without the length penalty."""
    return float(row["score"] - (row["length_penalty"] or 0.0))


def from_json(text: Any, kind: type) -> Any:
    """The value of a JSON cell, or an empty `kind` if the cell holds anything else."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError):
        return kind()
    return value if isinstance(value, kind) else kind()
