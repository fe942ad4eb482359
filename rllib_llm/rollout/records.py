"""The rollout files: one Parquet row per token sequence."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_llm.data.message_parts import pictures_in
from rllib_llm.data.pictures import thumbnail
from rllib_llm.storage import Folder
from rllib_llm.trajectory import Group, Picture

SCHEMA = pa.schema(
    {
        "iteration": pa.int64(),
        "group_id": pa.int64(),
        "episode_id": pa.string(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "logprobs": pa.list_(pa.float32()),
        "score": pa.float64(),
        "advantage": pa.float64(),
        "finish_reason": pa.string(),
        "weight_version": pa.int64(),
        "row_index": pa.int64(),
        "row_location": pa.string(),
        "source": pa.string(),
        "messages": pa.string(),
        "reward_parts": pa.string(),
        "reward_logs": pa.string(),
        "turn_rewards": pa.list_(pa.float64()),
        "error": pa.string(),
        "thumbnails": pa.list_(pa.struct({"name": pa.string(), "jpeg": pa.binary()})),
        # Older files lack these two.
        "reference": pa.string(),
        "length_penalty": pa.float64(),
    },
    metadata={"rllib_llm_format_version": "1"},
)
# Only under streaming can the weights change within an episode.
STREAMING_SCHEMA = SCHEMA.append(pa.field("weight_versions", pa.list_(pa.int32())))

# Only so much is held twice while a file is made.
ROW_GROUP_TOKENS = 2**20
# An answer may be a whole test suite, and every episode would repeat it.
MAX_REFERENCE_CHARS = 10_000
_NO_TOKENS = {
    "token_ids": np.empty(0, np.int32),
    "loss_mask": np.empty(0, np.bool_),
    "logprobs": np.empty(0, np.float32),
    "weight_versions": np.empty(0, np.int32),
}
EpisodeKey = tuple[int, int]


def file_name(iteration: int) -> str:
    return f"iteration_{iteration:06d}.parquet"


def encode_rollouts(
    schema: pa.Schema,
    iteration: int,
    groups: Sequence[Group],
    advantages: Mapping[EpisodeKey, float],
) -> pa.Buffer:
    """`advantages` is by group id and sample index, for the episodes that were trained on."""
    sink, rows, tokens = pa.BufferOutputStream(), list[dict[str, Any]](), 0
    # A dictionary for the other columns would double the time, and make the file larger.
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=["prompt"]) as writer:
        for row in (row for group in groups for row in _rows(group, iteration, advantages)):
            if tokens >= ROW_GROUP_TOKENS:
                writer.write_table(_table(schema, rows))
                rows, tokens = [], 0
            rows.append(row)
            tokens += len(row["token_ids"])
        writer.write_table(_table(schema, rows))
    return sink.getvalue()


def reference_text(answer: Any) -> str | None:
    """A row's answer as text, or as JSON if it is a list or a mapping."""
    if isinstance(answer, list | tuple | dict):
        with contextlib.suppress(TypeError):  # JSON cannot hold every kind of key.
            answer = json.dumps(answer, default=str, ensure_ascii=False)
    return None if answer is None else _valid_utf8(str(answer)[:MAX_REFERENCE_CHARS])


def read_rollouts(folder: Folder, name: str) -> list[dict[str, Any]]:
    return list(pq.read_table(pa.BufferReader(folder.read(name))).to_pylist())


def _table(schema: pa.Schema, rows: Sequence[dict[str, Any]]) -> pa.Table:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        values = [row[name] for row in rows]
        if name not in _NO_TOKENS or not rows:
            return pa.array(values, kind)
        # Given a list of arrays, pyarrow would convert their numbers one at a time.
        flat = np.concatenate(values, dtype=_NO_TOKENS[name].dtype, casting="unsafe")
        return pa.ListArray.from_arrays(np.cumsum([0, *map(len, values)]), flat, kind)

    return pa.table([column(field.name, field.type) for field in schema], schema=schema)


def _rows(
    group: Group, iteration: int, advantages: Mapping[EpisodeKey, float]
) -> Iterator[dict[str, Any]]:
    shown: set[Picture] = set()
    reference = reference_text(group.row.answer)
    for episode in group.episodes:
        grade = episode.grade
        error = episode.error
        shared = {
            "iteration": iteration,
            "group_id": group.group_id,
            "episode_id": f"{group.group_id}-{episode.sample_index}",
            "prompt": _valid_utf8(episode.prompt_text),
            "completion": "\n".join(episode.replies),
            "score": episode.score,
            "advantage": advantages.get((group.group_id, episode.sample_index)),
            "finish_reason": episode.finish_reason,
            "weight_version": episode.weight_version,
            "row_index": group.row.index,
            "row_location": _valid_utf8(group.row.location),
            "source": group.row.source,
            "messages": json.dumps(episode.messages, default=str),
            "reward_parts": json.dumps(grade.parts if grade else {}),
            "reward_logs": json.dumps(grade.logged if grade else {}, default=str),
            "turn_rewards": episode.turn_rewards,
            "error": error and _valid_utf8(error),
            "reference": reference,
            "length_penalty": episode.length_penalty,
        }
        # Only the first row of a group to show a picture has its thumbnail.
        new = [p for p in dict.fromkeys(pictures_in(episode.messages)) if p not in shown]
        shown.update(new)
        thumbnails = [{"name": picture.name, "jpeg": thumbnail(picture)} for picture in new]
        # The file should also show an episode that failed before its first turn.
        for tokens in list(map(vars, episode.sequences)) or [_NO_TOKENS]:
            yield shared | tokens | {"thumbnails": thumbnails}
            thumbnails = []


def _valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
