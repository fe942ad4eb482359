"""Loads a dataset, checks every row, and gives random access to the rows."""

import bisect
import hashlib
import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from rllib_llm.data.best_episodes import Selection
from rllib_llm.data.block_store import BlockStore
from rllib_llm.data.conversations import MESSAGES, read_conversations
from rllib_llm.data.locations import is_list_of_datasets
from rllib_llm.data.mix import Weight, mix_entries
from rllib_llm.data.pictures import PictureReader
from rllib_llm.data.schema import Keys
from rllib_llm.data.shard import Shard
from rllib_llm.data.sources import read_tables
from rllib_llm.data.survey import doubts_about
from rllib_llm.errors import DataError
from rllib_llm.trajectory import Row

MAX_NOTES = 10
_SHARD_NUMBER_AND_SUFFIX = re.compile(r"(-\d{5}\b.*|(\.[A-Za-z]\w*)+)\Z")


@dataclass(frozen=True)
class Part:
    """One dataset of a mix, or the whole of an unmixed one."""

    name: str
    start: int
    """The index of its first row."""
    size: int
    weight: Weight | None
    """None in every part if the mix gives no weights."""
    reward: Any | None
    reward_weights: Any | None
    column_names: list[str]
    """Those of any row. A row of a JSON file may lack some."""
    has_answer: bool
    player: dict[str, Any] = field(default_factory=dict)
    """Those of env, env_config, tools and agent that it sets."""


class PromptSet:
    """All the checked rows of a dataset or a mix, by index.

    The rows stay in a temporary file of this process; send `Row`s to workers, not the set.
    """

    def __init__(
        self,
        parts: list[Part],
        shards: list[Shard],
        notes: list[str],
        listed_files: dict[str, list[range]],
    ) -> None:
        self.parts = parts
        self.notes = notes
        """What was skipped or assumed in reading the rows, and what is doubtful in them."""
        self.listed_files = listed_files
        """The rows of each file in a list of files, unless their sources tell them apart."""
        self._shards = shards
        self._starts = [0, *itertools.accumulate(len(shard.table) for shard in shards)]
        self.source_names = list(dict.fromkeys(n for shard in shards for n in shard.source_names))

    @property
    def fingerprint(self) -> str:
        """Changes with the rows, their order and the columns used, but not with a file's path."""
        digest = hashlib.sha256(repr([part.size for part in self.parts]).encode())
        for shard in self._shards:
            digest.update(shard.table.digest)
            digest.update(repr((shard.schema.prompt, shard.schema.answer)).encode())
            if shard.pictured and shard.pictured.pixels:
                digest.update(shard.pictured.digest)
        return digest.hexdigest()[:16]

    @property
    def num_unanswered(self) -> int:
        return sum(shard.survey.unanswered.count for shard in self._shards)

    def one_of_each_form(self) -> list[Row]:
        """For each part, a row for each sequence of roles, since a template may reject some."""
        forms: dict[tuple[int, tuple[str, ...]], int] = {}
        for start, shard in zip(self._starts, self._shards, strict=False):
            for roles, place in shard.survey.forms.items():
                forms.setdefault((shard.part, roles), start + place)
        return [self[index] for index in sorted(forms.values())]

    def read_pictures(self, reader: PictureReader) -> None:
        """Checks every picture. From then on, rows come with theirs."""
        for shard in self._shards:
            shard.read_pictures(reader)

    def picture_pixels(self) -> dict[int, int]:
        """By index, for each row whose pictures were read."""
        return {
            start + place: pixels
            for start, shard in zip(self._starts, self._shards, strict=False)
            for place, pixels in (shard.pictured.pixels.items() if shard.pictured else ())
        }

    def extreme_pictures(self) -> dict[tuple[int, int], str]:
        """The smallest and the thinnest sizes each way, with the location of a row that has one."""
        rows = {
            size: (shard.table, place)
            for shard in self._shards
            for size, place in (shard.pictured.sizes.items() if shard.pictured else ())
        }
        sizes = list(rows)
        measures = [(width, height, width / height, height / width) for width, height in sizes]
        extremes = (sizes[place] for place in np.argmin(measures, 0))
        return {size: rows[size][0].location(rows[size][1]) for size in extremes}

    def first_placeholder(self, kind: str) -> str | None:
        """The location of the first prompt that has `<kind>` and no picture."""
        return next((s.placeholders[kind] for s in self._shards if kind in s.placeholders), None)

    def first_reference_to_picture(self) -> str | None:
        return next(filter(None, map(Shard.first_reference_to_picture, self._shards)), None)

    def picture_column(self) -> str | None:
        return next((".".join(s.schema.images) for s in self._shards if s.schema.images), None)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[operator.index(index)]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._shards[number].row(index - self._starts[number], index)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def prompt_sizes(self) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """Per row, an upper bound on the prompt's UTF-8 bytes, and its number of messages.

        The bytes include roles and tool calls. A string is one message; no prompt gives 0 and 0.
        """
        arrays = [shard.sizes for shard in self._shards]
        sizes = np.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0].view()
        sizes.flags.writeable = False
        return sizes[0], sizes[1]


def load_prompts(
    spec: Any,
    *,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    image_key: str | None = None,
    prompt_required: bool = True,
    supervised: Selection | None = None,
) -> PromptSet:
    """Loads any form of `dataset` that docs/datasets.md lists. Keys of None are recognised.

    With `supervised`, each row's prompt is its whole conversation, and a run's folder gives the
    episodes that it selects.
    """
    store = BlockStore()
    parts: list[Part] = []
    shards: list[Shard] = []
    notes: list[str] = []
    listed_files: dict[str, list[range]] = {}
    for number, entry in enumerate(mix_entries(spec)):
        is_played = entry.env is not None or entry.agent is not None
        keys = Keys(
            entry.prompt_key or prompt_key,
            entry.answer_key or answer_key,
            not is_played and (prompt_required or entry.tools is not None),
            image_key,
        )
        own, empty = [], []
        tables = read_tables(entry.dataset, entry.name, keys, store)
        if supervised:
            tables = read_conversations(entry.dataset, entry.name, keys, store, supervised)
            keys = Keys(MESSAGES, images=image_key)
        for table in tables:
            notes += table.notes
            if len(table):
                own.append(Shard(table, keys, number, entry.name))
            else:
                empty.append(table.name)
        if not own:
            raise DataError(f"{empty[0]} has no rows. Add some, or name another dataset.")
        columns = (column[0] for shard in own for column in shard.table.columns)
        parts.append(
            Part(
                name=entry.name,
                start=sum(part.size for part in parts),
                size=sum(len(shard.table) for shard in own),
                weight=entry.weight,
                reward=entry.reward,
                reward_weights=entry.reward_weights,
                column_names=list(dict.fromkeys(columns)),
                has_answer=any(shard.schema.answer for shard in own),
                player=entry.player,
            )
        )
        shards += own
        notes += [f"{name} has no rows." for name in empty]
        notes[:0] = [] if supervised else doubts_about([shard.survey for shard in own])
        if is_list_of_datasets(entry.dataset):
            listed_files |= _files_to_tell_apart(own, parts[-1])
    pa.default_memory_pool().release_unused()
    if more := len(notes[MAX_NOTES:]):
        notes[MAX_NOTES:] = [f"There are {more:,} more notes like these."]
    return PromptSet(parts, shards, notes, listed_files)


def _files_to_tell_apart(shards: list[Shard], part: Part) -> dict[str, list[range]]:
    rows: dict[str, list[range]] = {}
    files_of_source: dict[str, set[str]] = {}
    start = part.start
    for shard in shards:
        name = _SHARD_NUMBER_AND_SUFFIX.sub("", shard.table.name)
        rows.setdefault(name, []).append(range(start, start := start + len(shard.table)))
        for source in shard.source_names:
            files_of_source.setdefault(source, set()).add(name)
    are_merged = part.name in files_of_source or max(map(len, files_of_source.values())) > 1
    return rows if are_merged and len(rows) > 1 else {}
