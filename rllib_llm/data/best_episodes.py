"""Makes rows for SFT of the best episodes in a run's rollout files."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rllib_llm.data.block_store import BlockStore
from rllib_llm.data.record_table import RecordTable
from rllib_llm.data.rollout_folders import files_in
from rllib_llm.data.table import Record, Table
from rllib_llm.errors import DataError, first_line
from rllib_llm.trajectory import Message, is_reply

RECORDED = "recorded tokens"
"""The column that holds an episode's first prompt as text, and its sequences."""
_COLUMNS = (
    *("group_id", "episode_id", "score", "finish_reason", "error", "source"),
    *("messages", "prompt", "completion", "token_ids", "loss_mask"),
)


@dataclass(frozen=True)
class Selection:
    """Which of a group's finished episodes are learnt from."""

    min_score: float | None = None
    per_group: int = 1

    def accepts(self, score: float) -> bool:
        return score > 0 if self.min_score is None else score >= self.min_score

    def __str__(self) -> str:
        return "above 0" if self.min_score is None else f"of at least {self.min_score:g}"


def is_rollout_file(table: Table) -> bool:
    return {column[0] for column in table.columns} >= set(_COLUMNS)


def read_best_episodes(
    folders: Sequence[Path], selection: Selection, store: BlockStore
) -> Iterator[Table]:
    files = [file for folder in folders for file in files_in(folder).values()]
    chooser, root = _Chooser(selection), Path(os.path.commonpath(folders))
    read = (RecordTable(str(f.relative_to(root)), "row", chooser.rows(f), store) for f in files)
    tables = [table for table in read if len(table)]
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in chooser.left_out.items())
    if not tables:
        best = f" The best score is {chooser.best:g}." if math.isfinite(chooser.best) else ""
        raise DataError(
            f"{root} has no episode to learn from: {left_out or 'its files are empty'}.{best} "
            "Lower min_episode_score, or give another run."
        )
    taken = sum(map(len, tables))
    tables[0].notes.append(
        f"Of {taken + chooser.left_out.total():,} episodes in {root}, {taken:,} are learnt from."
        + f" Left out: {left_out}." * bool(left_out)
    )
    yield from tables


class _Chooser:
    """Goes through the files in order, and remembers the conversations that it has taken."""

    def __init__(self, selection: Selection):
        self._selection = selection
        self._taken: set[bytes] = set()
        self.left_out: Counter[str] = Counter()
        self.best = -math.inf

    def rows(self, file: Path) -> Iterator[tuple[int, Record]]:
        try:
            table = pq.read_table(file, columns=list(_COLUMNS))
            tokens = table.select(["token_ids", "loss_mask"])
            groups: dict[int, dict[str, list[Record]]] = {}
            for number, row in enumerate(table.drop_columns(tokens.column_names).to_pylist()):
                episodes = groups.setdefault(row["group_id"], {})
                episodes.setdefault(row["episode_id"], []).append(row | {"number": number})
            for episodes in groups.values():
                for rows in self._best_of(list(episodes.values())):
                    sequences = [tokens.slice(row["number"], 1).to_pylist()[0] for row in rows]
                    yield rows[0]["number"] + 1, _record(rows[0], sequences)
        except (OSError, pa.ArrowException, ValueError, TypeError, KeyError) as error:
            raise DataError(f"{file} is no sound rollout file: {first_line(error)}") from error

    def _best_of(self, episodes: list[list[Record]]) -> Iterator[list[Record]]:
        """An episode is its rows, one for each sequence."""
        rivals: set[bytes] = set()
        for rows in sorted(episodes, key=lambda rows: -(rows[0]["score"] or 0.0)):
            key = hashlib.sha256(f"{rows[0]['prompt']}{rows[0]['messages']}".encode()).digest()
            reason = self._fault_of(rows[0]) or (key in self._taken and "duplicates")
            if not reason and len(rivals) >= self._selection.per_group:
                reason = "not among the best of their group"
            if reason:
                self.left_out[reason] += 1
            else:
                self._taken.add(key)
                yield rows
            # A duplicate keeps its place, or every repeat of a prompt would admit a worse reply.
            if key in self._taken:
                rivals.add(key)

    def _fault_of(self, episode: Record) -> str | None:
        if episode["error"] or episode["score"] is None:
            return "failed or without a score"
        if episode["finish_reason"] != "stop":
            return "cut off"
        self.best = max(self.best, episode["score"])
        if not self._selection.accepts(episode["score"]):
            return f"without a score {self._selection}"
        if any(message.get("images") for message in json.loads(episode["messages"])):
            return "with pictures, of which the files have only thumbnails"
        return None


def _record(episode: Record, sequences: list[Record]) -> Record:
    messages: list[Message] = json.loads(episode["messages"])
    # The files do not say where the prompt ends, and it may hold examples of replies.
    remaining = len(episode["completion"]) + 1
    for message in reversed(messages):
        if is_reply(message) and remaining > 0:
            remaining -= len(message["content"]) + 1
        elif message["role"] == "assistant":
            message["weight"] = 0
    recorded = {"prompt": episode["prompt"], "sequences": sequences}
    return {"messages": messages, "data_source": episode["source"], RECORDED: recorded}
