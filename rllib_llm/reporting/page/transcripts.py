"""One group of episodes, as the page shows it."""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rllib_llm.reporting.excerpts import without_middle
from rllib_llm.reporting.formats import format_value
from rllib_llm.reporting.logs.rollout_files import (
    Row,
    first_reply,
    from_json,
    messages_of,
    question_of,
)

COLUMNS = (
    *("group_id", "episode_id", "prompt", "completion", "score", "advantage", "finish_reason"),
    *("row_index", "source", "messages", "reward_parts", "turn_rewards", "error", "thumbnails"),
    *("reference", "length_penalty"),
)
_MARKER = re.compile(r"<image:([0-9a-f]{16})>")
_QUESTION_CHARACTERS = 240


def transcript(
    episodes: Sequence[Row], thumbnails: Mapping[str, bytes], limit: int
) -> dict[str, Any]:
    """No text has much more than `limit` characters."""
    first = episodes[0]
    prompt = str(first["prompt"] or "")
    best_first = sorted(episodes, key=lambda e: (e["score"] is None, -(e["score"] or 0)))
    marked = (f"{episode['prompt']}{episode['messages']}" for episode in episodes)
    names = dict.fromkeys(name for text in marked for name in _MARKER.findall(text))
    return {
        "id": str(first["group_id"]),
        "source": first["source"] or "dataset",
        "row": first["row_index"],
        "question": _question(first),
        "prompt": without_middle(prompt, limit),
        "reference": first["reference"] and without_middle(first["reference"], limit),
        "episodes": [_episode(episode, prompt, limit) for episode in best_first],
        "pictures": {
            name: base64.b64encode(thumbnails[name]).decode()
            for name in names
            if name in thumbnails
        },
    }


def _question(episode: Row) -> str:
    text = " ".join(_MARKER.sub("[picture] ", question_of(episode)).split())
    return text if len(text) <= _QUESTION_CHARACTERS else f"{text[:_QUESTION_CHARACTERS]}…"


def _episode(episode: Row, shared_prompt: str, limit: int) -> dict[str, Any]:
    parts = list(from_json(episode["reward_parts"], dict).items())
    if episode["length_penalty"]:
        parts.append(("length penalty", episode["length_penalty"]))
    prompt = str(episode["prompt"] or "")
    return {
        "score": episode["score"],
        "advantage": episode["advantage"],
        "finish": episode["finish_reason"] or "unknown",
        "parts": [f"{name} {format_value(value)}" for name, value in parts],
        "prompt": None if prompt == shared_prompt else without_middle(prompt, limit),
        "turns": [
            turn | {"text": without_middle(str(turn["text"]), limit)} for turn in _turns(episode)
        ],
        "error": episode["error"] and without_middle(episode["error"], limit),
    }


def _turns(episode: Row) -> Iterator[dict[str, Any]]:
    """The reply alone, unless the conversation goes on after the prompt."""
    messages = messages_of(episode)
    later = messages[first_reply(episode, messages) :]
    if len(later) <= 1:
        yield {"text": episode["completion"] or ""}
        return
    contexts: dict[str, list[Row]] = {}
    for message in later:
        contexts.setdefault(str(message.get("context", 0)), []).append(message)
    for number, own in enumerate(contexts.values(), 1):
        heading = f"Context {number} of {len(contexts)}" if len(contexts) > 1 else None
        for message in own:
            calls, role = message.get("tool_calls"), str(message.get("role"))
            yield {
                "heading": heading if message is own[0] else None,
                "role": f"{role}, not sampled here" if message.get("is_given") else role,
                "text": message.get("content") or (json.dumps(calls) if calls else ""),
            }
