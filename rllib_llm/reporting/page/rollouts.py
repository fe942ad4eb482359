"""Chooses the rollouts that fit on the page, spread over runs, splits and iterations."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rllib_llm.data.rollout_folders import files_in
from rllib_llm.errors import DataError
from rllib_llm.reporting.formats import counted
from rllib_llm.reporting.logs.rollout_files import Row, grouped, read_rows, rollouts_of
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.page.embedding import size_of
from rllib_llm.reporting.page.transcripts import COLUMNS, transcript

# The budget is first shared among this many files, or more if there are many runs.
_FILES = 40
_FILES_PER_SPLIT = 3
_MAX_UNREADABLE = 5
# A group's texts are cut to the first of these with which it takes at most a tenth of the budget.
_TEXT_LIMITS = (20_000, 4_000, 800, 160)


@dataclass
class _File:
    """A rollout file, and the groups that have been taken from it."""

    run: int
    split: str
    iteration: int
    path: Path
    num_groups: int = 0
    held: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return len(self.held) == self.num_groups

    def data(self) -> dict[str, Any]:
        place = {"run": self.run, "split": self.split, "iteration": self.iteration}
        return place | {"groups": [self.held[position] for position in sorted(self.held)]}


def rollout_data(runs: Sequence[Run], names: Sequence[str], budget: int) -> dict[str, Any] | None:
    """It takes at most `budget` bytes, besides a few sentences."""
    splits = [files for number, run in enumerate(runs) for files in _splits(number, run) if files]
    if not splits:
        return None
    spread = ([files[position] for position in _spread(len(files))] for files in splits)
    files = [file for turn in itertools.zip_longest(*spread) for file in turn if file]
    packer = _Packer(names, budget)
    packer.pack(files, min(len(files), max(_FILES, _FILES_PER_SPLIT * len(splits))))
    held = [file for file in files if file.held]
    return {
        "runs": [[number, names[number]] for number in sorted({file.run for file in held})],
        "files": [file.data() for file in held],
        "coverage": _coverage(files, packer),
        "problems": packer.problems[:_MAX_UNREADABLE],
    }


class _Packer:
    """Takes whole groups from files until the budget is spent."""

    def __init__(self, names: Sequence[str], budget: int):
        self._names = names
        self._room = budget
        self._group_limit = budget // 10
        self._is_full = False
        self._named: set[int] = set()
        self.read: list[_File] = []
        self.problems: list[str] = []

    def pack(self, files: Sequence[_File], at_least: int) -> None:
        for number, file in enumerate(files):
            if not self._is_full and self._take(file, self._room // max(at_least - number, 1)):
                self.read.append(file)
        # Small files leave room for the rest of those that exceeded their share.
        for file in self.read:
            if not self._is_full and not file.is_whole:
                self._take(file, self._room)

    def _take(self, file: _File, share: int) -> bool:
        try:
            rows = read_rows(file.path, COLUMNS)
        except DataError:  # Its message has a path, and pages get passed around.
            where = f"{self._names[file.run]}, {file.split} iteration {file.iteration}"
            self.problems.append(f"The file of {where} cannot be read.")
            return False
        thumbnails = {t["name"]: t["jpeg"] for row in rows for t in row["thumbnails"] or ()}
        groups = list(grouped(rows).values())
        file.num_groups = len(groups)
        for position in (each for each in _spread(len(groups)) if each not in file.held):
            group, size = self._fitted(groups[position], thumbnails)
            size += 0 if file.held else size_of(file.data())
            size += 0 if file.run in self._named else size_of([file.run, self._names[file.run]])
            self._is_full = size > self._room
            if self._is_full or (size > share and file.held):
                break
            file.held[position] = group
            self._named.add(file.run)
            self._room, share = self._room - size, share - size
        return True

    def _fitted(
        self, episodes: Sequence[Row], thumbnails: Mapping[str, bytes]
    ) -> tuple[dict[str, Any], int]:
        for limit in _TEXT_LIMITS:
            group = transcript(episodes, thumbnails, limit)
            size = size_of(group)
            if size - size_of(group["pictures"]) <= self._group_limit:
                break
        return group, size


def _splits(number: int, run: Run) -> Iterator[list[_File]]:
    if folder := rollouts_of(run):
        for split, place in (("training", folder), ("evaluation", folder / "evaluation")):
            yield [_File(number, split, *entry) for entry in files_in(place).items()]


def _spread(count: int) -> Iterator[int]:
    """Every position once: the last, the first, and then the middle of each gap."""
    yield from [count - 1, 0][:count]
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _coverage(files: Sequence[_File], packer: _Packer) -> str:
    held = [file for file in files if file.held]
    episodes = sum(len(group["episodes"]) for file in held for group in file.held.values())
    if len(packer.read) == len(files) and all(file.is_whole for file in files):
        return f"This page holds all that was recorded: {counted(episodes, 'episode')}."
    shares = [
        f"{sum(file.split == split for file in held):,} of {counted(total, noun)}"
        for split, noun in (("training", "training iteration"), ("evaluation", "evaluation"))
        if (total := sum(file.split == split for file in files))
    ]
    text = f"This page holds a sample: {counted(episodes, 'episode')} from {' and '.join(shares)}"
    if not all(file.is_whole for file in held):
        groups = counted(sum(file.num_groups for file in held), "group")
        text += f", with {sum(len(file.held) for file in held):,} of their {groups}"
    return f"{text}. A search covers only these. The rest is in the rollout files."
