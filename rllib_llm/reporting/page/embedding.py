"""Data in a form that cannot leave the script element that holds it."""

import json
import math
from typing import Any

from rllib_llm.reporting.excerpts import visible


def embedded(data: Any) -> str:
    """Strict JSON without a `<`, which alone could end the element or open a comment."""
    text = json.dumps(_harmless(data), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def size_of(data: Any) -> int:
    """The bytes that it adds to the page as an item of a list."""
    return len(embedded(data).encode()) + 1


def _harmless(value: Any) -> Any:
    """Keys are ours, so a user's names belong in values."""
    if isinstance(value, str):
        return visible(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _harmless(item) for key, item in value.items() if item is not None}
    return list(map(_harmless, value)) if isinstance(value, list | tuple) else value
