"""Brings the ways of writing a row for SFT to one: a conversation in the column `messages`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from rllib_llm.data.best_episodes import Selection, is_rollout_file, read_best_episodes
from rllib_llm.data.block_store import BlockStore
from rllib_llm.data.locations import is_list_of_datasets
from rllib_llm.data.prompt_values import (
    MESSAGES_AS_TEXT,
    BrokenPromptError,
    as_prompt,
    is_empty,
    measure,
)
from rllib_llm.data.record_table import RecordTable
from rllib_llm.data.rollout_folders import run_at
from rllib_llm.data.schema import (
    ANSWER_NAMES,
    Keys,
    detect_schema,
    find_column,
    fold,
    listing,
    named_column,
)
from rllib_llm.data.sources import read_tables
from rllib_llm.data.table import Column, Record, Table, value_at
from rllib_llm.errors import DataError
from rllib_llm.trajectory import Message

MESSAGES, TOOLS = "messages", "tools"
IS_STRING = "prompt is a string"
COMPLETION_NAMES = ("response", "output", "answer", "solution", "target")
"""One of them stands in for `completion`, if it is the only one."""
_CALL_FORM = 'Write each as {"function": {"name": "...", "arguments": {...}}}'
_PARTS_OF_A_PROMPT = ("system", "system_prompt", "instruction", "input", "context")
_HIDDEN = {fold(name.partition(".")[0]) for name in (MESSAGES, TOOLS, *ANSWER_NAMES)}


def read_conversations(
    spec: Any, name: str, keys: Keys, store: BlockStore, selection: Selection
) -> Iterator[Table]:
    """`read_tables` for SFT. Runs that are listed together are searched as one."""
    items = list(spec) if is_list_of_datasets(spec) else [spec]
    runs = [run_at(item) for item in items]
    if folders := [folder for run in runs for folder in run]:
        yield from read_best_episodes(folders, selection, store)
    if others := [item for item, run in zip(items, runs, strict=True) if not run]:
        tables = read_tables(others if folders else spec, name, keys, store)
        yield from (ConversationTable(table, keys) if len(table) else table for table in tables)


class ConversationTable:
    """A view of a table. The assistant's messages in a prompt get a weight of 0."""

    def __init__(self, table: Table, keys: Keys):
        if is_rollout_file(table):
            raise DataError(
                f"{table.name} is a rollout file, which also holds poor episodes. Give the run's "
                "folder on this machine instead, so that the best are chosen."
            )
        self._table = table
        self._prompt, self._completion = _find_columns(table, keys)
        self._tools = find_column(table, TOOLS)
        self.name, self.folder = table.name, table.folder
        self.notes = [*table.notes, *self._notes_on_unused_columns()]
        self.columns = [(MESSAGES,), *(c for c in table.columns if fold(c[0]) not in _HIDDEN)]
        self.digest = table.digest + repr((self._prompt, self._completion)).encode()

    def __len__(self) -> int:
        return len(self._table)

    def location(self, index: int) -> str:
        return self._table.location(index)

    def record(self, index: int) -> Record:
        record = self._table.record(index)
        cells = (value_at(record, c) for c in (self._prompt, self._completion, self._tools))
        return record | self._converted(index, *cells)

    def scan(self, *columns: Column | None) -> Iterator[list[pa.Array | list[Any]]]:
        start, own = 0, (self._prompt, self._completion, self._tools)
        others = [None if column == (MESSAGES,) else column for column in columns]
        for batch in self._table.scan(*own, *others):
            cells = zip(*map(_as_list, batch[: len(own)]), strict=True)
            messages = [self._converted(n, *row)[MESSAGES] for n, row in enumerate(cells, start)]
            start += len(messages)
            found = zip(columns, batch[len(own) :], strict=True)
            yield [messages if column == (MESSAGES,) else values for column, values in found]

    def _notes_on_unused_columns(self) -> Iterator[str]:
        for name in _PARTS_OF_A_PROMPT:
            column = find_column(self._table, name)
            if column and column not in (self._prompt, self._completion):
                yield (
                    f"{self.name}: the model is not shown the column {column[0]!r}. If it is part "
                    f"of the prompt, put it into {self._prompt[0]!r}."
                )

    def _converted(self, index: int, prompt: Any, completion: Any, tools: Any) -> Record:
        if type(completion) in (int, float) and completion == completion:
            # pandas writes 4 as 4.0 in a column with gaps.
            completion = str(completion).removesuffix(".0")
        # Arrow gives each call and each schema the fields of all the others.
        tidy = (lambda value: value) if isinstance(self._table, RecordTable) else _without_nulls
        column: Column | None = self._prompt
        try:
            messages = _messages(prompt, "user", tidy)
            if column := self._completion:
                messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
                messages += [] if is_empty(completion) else _messages(completion, "assistant", tidy)
            elif isinstance(prompt, str):
                column = self._prompt
                raise BrokenPromptError("is text, and there is no column 'completion'. Add one")
            column = self._tools
            return {MESSAGES: messages, TOOLS: _tools(tools, tidy), IS_STRING: type(prompt) is str}
        except BrokenPromptError as cause:
            raise DataError(
                f"{self.location(index)}: {'.'.join(column or ())!r} {cause}."
            ) from None


def _find_columns(table: Table, keys: Keys) -> tuple[Column, Column | None]:
    """The prompt's and the completion's, or else that of whole conversations."""
    completion = find_column(table, "completion") if keys.answer is None else None
    if keys.answer is not None:
        completion = named_column(table, keys.answer, "answer_key")
    if keys.prompt is None and completion is None:
        for name in (MESSAGES, "conversations", "conversation"):
            if column := find_column(table, name):
                return column, None
    prompt = detect_schema(table, keys).prompt if keys.prompt or completion else None
    if completion or (prompt and _ends_with_reply(value_at(table.record(0), prompt))):
        assert prompt is not None
        return prompt, completion
    found = [column for name in COMPLETION_NAMES if (column := find_column(table, name))]
    if len(found) > 1:
        names = " or ".join(repr(column[0]) for column in found)
        raise DataError(f"{table.name}: the completion could be {names}. Set answer_key to one.")
    if not found and not prompt:
        raise DataError(
            f"{table.name} has neither a column named messages, nor prompt and completion. Name "
            f"its own with prompt_key and answer_key. {listing(table)}"
        )
    prompt = prompt or detect_schema(table, keys).prompt
    assert prompt is not None
    return prompt, found[0] if found else None


def _ends_with_reply(value: Any) -> bool:
    last = value[-1] if isinstance(value, list) and value else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _messages(value: Any, role: str, tidy: Callable[[Any], Any]) -> list[Message]:
    """`role` is that of a string."""
    measure(value, required=True)
    if isinstance(value, str):
        if MESSAGES_AS_TEXT.match(value):
            raise BrokenPromptError(
                "is a list of messages that was saved as text. Save the rows as JSONL or Parquet"
            )
        return [{"role": role, "content": value}]
    messages = as_prompt(value)
    assert isinstance(messages, list)
    for number, message in enumerate(messages, 1):
        if calls := message.pop("tool_calls", None):
            listed = calls if isinstance(calls, list | tuple) else [calls]
            message["tool_calls"] = [_call(tidy(call), number) for call in listed]
    return messages


def _call(call: Any, number: int) -> dict[str, Any]:
    """With its arguments as a mapping. OpenAI's format has them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenPromptError(f"has a tool call without a name in message {number}. {_CALL_FORM}")
    arguments = _from_json(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise BrokenPromptError(
            f"has a tool call whose arguments are no JSON object in message {number}. {_CALL_FORM}"
        )
    named = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return named | {"type": "function", "function": function}


def _tools(cell: Any, tidy: Callable[[Any], Any]) -> list[dict[str, Any]] | None:
    if is_empty(cell):
        return None
    tools = _from_json(tidy(cell))
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise BrokenPromptError("is not a list of JSON schemas. Write one for each tool")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_list(values: pa.Array | list[Any]) -> list[Any]:
    return values if isinstance(values, list) else values.to_pylist(maps_as_pydicts="lossy")
