"""Writes metrics.jsonl: one flat line of strict JSON per iteration."""

import json
import math
import posixpath
from collections.abc import Mapping
from typing import Any

import pyarrow.fs


class MetricsLog:
    def __init__(self, filesystem: pyarrow.fs.FileSystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._is_local = filesystem.type_name == "local"

    def append(self, result: Mapping[str, Any]) -> None:
        """The line is in the file when this returns."""
        line = json.dumps(_line(result), allow_nan=False).encode() + b"\n"
        if self._is_local:
            self._filesystem.create_dir(posixpath.dirname(self._path) or ".")
            with self._filesystem.open_append_stream(self._path) as stream:
                stream.write(line)
        else:  # object stores cannot append
            self._replace(self._read() + line)

    def rewind(self, episodes: int) -> None:
        """For a resume: drops the lines past that many episodes, and a half-written one."""
        content = self._read()
        lines = content.splitlines(keepends=True)
        kept = b"".join(line for line in lines if _episodes_of(line) <= episodes)
        if kept != content:
            self._replace(kept)

    def _read(self) -> bytes:
        if self._filesystem.get_file_info(self._path).type == pyarrow.fs.FileType.NotFound:
            return b""
        with self._filesystem.open_input_stream(self._path) as stream:
            return bytes(stream.read())

    def _replace(self, content: bytes) -> None:
        # An upload is atomic already; on a disk, a crash while writing must not cost the old lines.
        draft = f"{self._path}.tmp" if self._is_local else self._path
        with self._filesystem.open_output_stream(draft) as stream:
            stream.write(content)
        if draft != self._path:
            self._filesystem.move(draft, self._path)


def _line(result: Mapping[str, Any]) -> dict[str, float | None]:
    def number(key: str, divisor: float | None = 1.0) -> float | None:
        return float(result[key]) / divisor if divisor and _is_finite(result.get(key)) else None

    def count(key: str) -> int | None:
        return int(result[key]) if _is_finite(result.get(key)) else None

    steps_in_window = count("actor/optimizer_steps")
    return {
        "step": count("num_optimizer_steps_lifetime"),
        "steps": count("num_optimizer_steps_lifetime"),
        "samples": count("num_sequences_trained_lifetime"),
        "episodes": count("num_episodes_lifetime"),
        "epochs": number("epochs"),
        "loss": number("actor/loss"),
        "grad_norm": number("actor/grad_norm"),
        "lr": number("actor/lr"),
        "update_s": number("timing_s/update_actor", steps_in_window),
        "dataloading_s": number("timing_s/dataloading", steps_in_window),
        "reward": number("critic/score/mean"),
    }


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)


def _episodes_of(line: bytes) -> float:
    """Infinite for a line that was not written to its end."""
    try:
        return float(json.loads(line)["episodes"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
