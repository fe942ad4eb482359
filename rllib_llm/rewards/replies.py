"""How the built-in rewards read completions and reference answers."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rllib_llm.errors import RewardError

Text = str | list[dict[str, Any]]
"""A prompt or a completion, as a string or as chat messages."""
PARSED_CONTENT = "parsed_content"
"""In the messages that built-in rewards get, a reply's content as the model's template gives it."""
REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
"""The tags that are known without a template."""


def last_question(prompt: Text | None) -> str:
    if not isinstance(prompt, list):
        return str(prompt or "")
    asked = [message.get("content") for message in prompt if message.get("role") == "user"]
    return str(asked[-1]) if asked else ""


def last_reply(completion: Text) -> str:
    return _last_message(completion).get("content") or ""


def final_reply(completion: Text) -> str:
    """The last reply without its reasoning."""
    parsed: str | None = _last_message(completion).get(PARSED_CONTENT)
    return split_reasoning(last_reply(completion))[1] if parsed is None else parsed


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the rest. Reasoning that never ends leaves nothing after it."""
    reasoning = ""
    for start, end in REASONING_TAGS:
        finished, _, text = text.rpartition(end)
        text, _, unfinished = text.partition(start)
        reasoning += finished.replace(start, "").replace(end, "") + unfinished
    return reasoning.strip(), text.strip()


def _last_message(completion: Text) -> dict[str, Any]:
    if isinstance(completion, str):
        return {"content": completion}
    replies = [m for m in completion if m.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else {}


def accepted_answers(answer: Any) -> list[str]:
    """A row's reference answers as text: a list holds alternatives, and a blank cell none."""
    if isinstance(answer, list | tuple):
        return [text for alternative in answer for text in accepted_answers(alternative)]
    if isinstance(answer, float):
        if math.isnan(answer):
            return []
        return [format(Decimal(str(answer)), "f")]  # str() alone would give 1e-05.
    text = "" if answer is None else str(answer).strip()
    return [text] if text else []


def one_each(values: Any, completions: Sequence[Text], name: str) -> Sequence[Any]:
    """A column as it is, or a single value repeated for every completion."""
    if not isinstance(values, list | tuple):
        return [values] * len(completions)
    if len(values) != len(completions):
        raise RewardError(
            f"{name} has {len(values)} values for {len(completions)} completions. "
            "Give one value, or one for each."
        )
    return values
