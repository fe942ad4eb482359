"""The prompts that never or always succeed, over all iterations of a run."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rllib_llm.errors import DataError
from rllib_llm.reporting.logs.rollout_files import grouped, question_of, read_rows, task_score

_COLUMNS = ("group_id", "episode_id", "row_index", "row_location", "score", "length_penalty")


@dataclass
class PromptRecord:
    """The scores of one row, without the length penalty."""

    location: str
    row_index: int
    iterations: set[int] = field(default_factory=set)
    lowest: float = math.inf
    highest: float = -math.inf

    def question(self, files: Mapping[int, Path]) -> str:
        columns = ("row_index", "prompt", "messages", "turn_rewards")
        rows = read_rows(files[max(self.iterations)], columns)
        return question_of(next(row for row in rows if row["row_index"] == self.row_index))


def prompt_records(files: Mapping[int, Path]) -> list[PromptRecord]:
    """The most often drawn come first, and among those the latest."""
    records: dict[int, PromptRecord] = {}
    for iteration, file in files.items():
        with contextlib.suppress(DataError):  # A live run may be writing it.
            for index, location, score in _scores_in(file):
                record = records.setdefault(index, PromptRecord(location, index))
                record.iterations.add(iteration)
                record.lowest, record.highest = (
                    min(record.lowest, score),
                    max(record.highest, score),
                )
    return sorted(records.values(), key=lambda r: (-len(r.iterations), -max(r.iterations)))


def _scores_in(file: Path) -> Iterator[tuple[int, str, float]]:
    for episodes in grouped(read_rows(file, _COLUMNS)).values():
        for row in episodes:
            if row["score"] is not None:
                score = round(task_score(row), 9)
                yield row["row_index"], str(row["row_location"]), score
