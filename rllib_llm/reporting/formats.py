"""Numbers as people read them, in a few characters."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from rllib_llm.reporting.text import plain

Unit = Literal["number", "count", "integer", "percent", "seconds"]

MISSING = "-"
_BARS = "▁▂▃▄▅▆▇█"


def format_value(value: Any, unit: Unit = "number") -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return MISSING
    if isinstance(value, bool) or not isinstance(value, int | float):
        return plain(str(value), 40)
    if abs(value) == math.inf:
        return str(value)
    if unit == "percent":
        return f"{value:.1%}" if 0 < abs(value) < 0.0995 else f"{value:.0%}"
    if unit == "integer" and value == round(value):
        return str(round(value))
    if unit == "seconds":
        return _duration(value)
    return _count(value) if unit == "count" else _number(value)


def format_setting(value: Any) -> str:
    """A config value. Whole numbers stay exact: seeds 10001 and 10002 are different runs."""
    if isinstance(value, float):
        return _short_exponent(f"{value:.3g}" if abs(value) < 100 else f"{value:g}")
    return plain(str(getattr(value, "__name__", value)), 40)


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], limit: int | None = None) -> str:
    if limit is not None and len(items) > limit:
        items = [*items[:limit], f"{len(items) - limit} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def sparkline(series: Sequence[float], width: int) -> str:
    """The whole series, averaged into at most `width` bars."""
    finite = [value for value in series if math.isfinite(value)]
    count = min(width, len(finite))
    if count < 2:
        return ""
    buckets = [
        finite[i * len(finite) // count : (i + 1) * len(finite) // count] for i in range(count)
    ]
    means = [sum(value / len(bucket) for value in bucket) for bucket in buckets]
    low, span = min(means), max(means) - min(means)
    if not 1e-9 * abs(low) < span < math.inf:
        return _BARS[0] * count
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)


def _number(value: float) -> str:
    size = abs(value)
    if size >= 9999.5:
        return _count(value)
    if isinstance(value, int) or size == 0 or size >= 99.95:
        return str(round(value))
    if size < 0.001:
        return _short_exponent(f"{value:.1e}").replace(".0e", "e")
    return f"{value:.{3 if size < 0.9995 else 2 if size < 9.995 else 1}f}"


def _count(value: float) -> str:
    if abs(value) < 9999.5:
        return str(round(value)) if value == round(value) else _number(value)
    for power, suffix in enumerate("kMBT", start=1):
        scaled = value / 1000**power
        if abs(scaled) < 999.5:
            return f"{scaled:.{1 if abs(scaled) < 99.95 else 0}f}{suffix}"
    return _short_exponent(f"{value:.0e}")


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.0005 else "0s"
    if seconds < 59.5:
        return f"{seconds:.{1 if seconds < 9.95 else 0}f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def _short_exponent(number: str) -> str:
    return re.sub(r"e\+?(-?)0?", r"e\1", number)
