"""Finds the columns that hold the prompt, the answer, the source and the pictures."""

import re
from dataclasses import dataclass
from typing import Any

from rllib_llm.data.table import Column, Table
from rllib_llm.errors import DataError, did_you_mean

PROMPT_NAMES = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
ANSWER_NAMES = (
    "reward_model.ground_truth",
    "answer",
    "ground_truth",
    "final_answer",
    "expected_answer",
    "solution",
    "target",
)
"""In order of preference: `solution` is often the working that leads to `answer`."""

# Only a number counts, so that a Markdown heading at the end of an essay is not taken for its
# answer.
_GSM8K_ENDING = re.compile(r"(?:\A|\s)#### *([-+]?\$?\.?\d[\d,./]*)\s*\Z")


@dataclass(frozen=True)
class Keys:
    """What the user said about the columns. None leaves a column to be recognised."""

    prompt: str | None = None
    answer: str | None = None
    prompt_required: bool = True
    images: str | None = None
    """An empty name says that no column holds pictures."""

    def __post_init__(self) -> None:
        for setting, name in (("prompt_key", self.prompt), ("answer_key", self.answer)):
            if name is not None and not isinstance(name, str):
                raise DataError(f"{setting} is {name!r}. Give the name of a column, in quotes.")

    @property
    def prompt_names(self) -> set[str]:
        return set(map(fold, [self.prompt] if self.prompt else PROMPT_NAMES))

    @property
    def known_names(self) -> set[str]:
        return self.prompt_names | set(map(fold, (*ANSWER_NAMES, self.answer or "answer")))


@dataclass(frozen=True)
class Schema:
    """The columns in which one table holds its prompts, answers, data sources and pictures."""

    prompt: Column | None
    answer: Column | None
    source: Column | None
    images: Column | None


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, spaces, dashes."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def detect_schema(table: Table, keys: Keys) -> Schema:
    if keys.prompt is None:
        prompt = _recognise_prompt(table, keys.prompt_required)
    else:
        prompt = named_column(table, keys.prompt, "prompt_key")
    if keys.answer is None:
        known = (find_column(table, name) for name in ANSWER_NAMES)
        answer = next((column for column in known if column and column != prompt), None)
    else:
        answer = named_column(table, keys.answer, "answer_key")
    if keys.images is None:
        images = find_column(table, "images") or find_column(table, "image")
    else:
        images = named_column(table, keys.images, "image_key") if keys.images else None
    return Schema(prompt, answer, find_column(table, "data_source"), images if prompt else None)


def reference_answer(value: Any) -> Any:
    """The final answer of a GSM8K solution, None for an empty cell, or else the value itself."""
    if not isinstance(value, str):
        return value
    if ending := _GSM8K_ENDING.search(value):
        return ending[1]
    return value if value.strip() else None


def _recognise_prompt(table: Table, required: bool) -> Column | None:
    if column := find_column(table, "prompt"):
        return column
    if not required:
        # In an environment's rows, only these names are taken for a prompt, and only if they hold
        # text and no number.
        found = (find_column(table, name) for name in ("question", "problem"))
        return next((c for c in found if c and _holds_text(table, c)), None)
    candidates = [column for name in PROMPT_NAMES if (column := find_column(table, name))]
    if not candidates:
        near = [c[0] for c in table.columns if did_you_mean(fold(c[0]), PROMPT_NAMES)]
        raise DataError(
            f"{table.name} has no column named prompt or question. Set prompt_key to the column "
            f"that holds the prompt.{f' Did you mean {near[0]!r}?' if near else ''} "
            f"{listing(table)}"
        )
    if len(candidates) > 1:
        names = " or ".join(repr(column[0]) for column in candidates)
        raise DataError(f"{table.name}: the prompt could be {names}. Set prompt_key to one.")
    return candidates[0]


def _holds_text(table: Table, column: Column) -> bool:
    kinds = set()
    for [values] in table.scan(column):
        kinds |= set(
            map(type, values if isinstance(values, list) else values.drop_null()[:1].to_pylist())
        )
    kinds.discard(type(None))
    return bool(kinds) and all(issubclass(kind, str) for kind in kinds)


def named_column(table: Table, name: str, setting: str) -> Column:
    exact = (column for column in table.columns if ".".join(column) == name)
    if column := next(exact, None) or find_column(table, name):
        return column
    nearest = did_you_mean(name, (".".join(column) for column in table.columns))
    raise DataError(
        f"{setting} is {name!r}, but {table.name} has no such column.{nearest} {listing(table)}"
    )


def find_column(table: Table, name: str) -> Column | None:
    columns = {".".join(column): column for column in reversed(table.columns)}
    alike = [written for written in reversed(columns) if fold(written) == fold(name)]
    if len(alike) > 1:
        raise DataError(
            f"{table.name}: {alike[0]!r} and {alike[1]!r} could both be the column {name!r}. "
            "Spell it one way in every row, or name one with prompt_key or answer_key."
        )
    return columns[alike[0]] if alike else None


def listing(table: Table) -> str:
    names = [repr(column[0][:40]) for column in table.columns if len(column) == 1]
    return f"Its columns are {', '.join(names[:30]) or 'none'}{', ...' if names[30:] else ''}."
