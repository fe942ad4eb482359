"""Reads and checks the `{"mix": [...]}` form of a dataset."""

import bisect
import dataclasses
import itertools
import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from rllib_llm.data.sources import call_user_code, default_name
from rllib_llm.errors import DataError, did_you_mean

Schedule = tuple[tuple[int, float], ...]
"""Pairs of a position in the order of prompts and the weight there."""
Weight = float | Schedule

PLAYER_KEYS = ("env", "env_config", "tools", "agent")
_EXAMPLE = '{"mix": [{"dataset": "a.jsonl", "weight": 2}, {"dataset": "b.jsonl"}]}'


@dataclasses.dataclass(frozen=True)
class MixEntry:
    """One dataset of a mix as the user wrote it, with its weight and any settings of its own."""

    dataset: Any
    name: str
    weight: Weight | None = None
    reward: Any = None
    reward_weights: Any = None
    prompt_key: str | None = None
    answer_key: str | None = None
    env: Any = None
    env_config: dict[str, Any] | None = None
    tools: Any = None
    agent: Any = None

    @property
    def player(self) -> dict[str, Any]:
        return {key: value for key in PLAYER_KEYS if (value := getattr(self, key)) is not None}


_KEYS = [field.name for field in dataclasses.fields(MixEntry)]


def mix_entries(spec: Any) -> list[MixEntry]:
    """One entry for a dataset that is not a mix. Either all entries have a weight or none has."""
    name = default_name(spec)
    spec = call_user_code(spec)
    if not _is_mix(spec):
        return [MixEntry(spec, name)]
    if len(spec) > 1 or not isinstance(spec["mix"], (list, tuple)) or not spec["mix"]:
        raise DataError(f"A mix has the one key 'mix', which lists its parts, as in {_EXAMPLE}.")
    written = [_checked(entry, number) for number, entry in enumerate(spec["mix"], 1)]
    if any("weight" in entry for entry in written):
        for entry in written:
            entry.setdefault("weight", 1.0)
        _check_some_weight_is_left([entry["weight"] for entry in written])
    _name_parts(written)
    return [MixEntry(**entry) for entry in written]


def weight_at(weight: Weight, position: Fraction | int) -> Fraction:
    """Exact decimal fractions make 0.1 : 0.3 give the same order as 1 : 3."""
    points = _as_schedule(weight)
    after = bisect.bisect_right(points, position, key=lambda point: point[0])
    if after == len(points):
        return Fraction(str(points[-1][1]))
    (start, first), (end, last) = (
        (at, Fraction(str(w))) for at, w in points[after - 1 : after + 1]
    )
    return first + (last - first) * (position - start) / (end - start)


def turning_points(weights: Sequence[Weight]) -> list[int]:
    """The positions between which every weight follows a straight line."""
    return sorted({position for weight in weights for position, _ in _as_schedule(weight)})


def _as_schedule(weight: Weight) -> Schedule:
    return weight if isinstance(weight, tuple) else ((0, weight),)


def _check_some_weight_is_left(weights: Sequence[Weight]) -> None:
    positions = turning_points(weights)
    for position in positions:
        if not any(weight_at(weight, position) for weight in weights):
            when = f" after {position:,} prompts" if len(positions) > 1 else ""
            raise DataError(f"Every weight in the mix is 0{when}. Give a part a weight above 0.")


def _is_mix(spec: Any) -> bool:
    return isinstance(spec, Mapping) and "mix" in spec


def _checked(entry: Any, number: int) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        entry = {"dataset": entry}
    part = f"Part {number} of the mix"
    for key in entry:
        if key not in _KEYS:
            raise DataError(
                f"{part} has the unknown key {key!r}.{did_you_mean(str(key), _KEYS)} "
                f"The keys are {', '.join(_KEYS)}."
            )
    given = {key: value for key, value in entry.items() if value is not None}
    if "dataset" not in given:
        raise DataError(f"{part} has no 'dataset'. Write the mix as {_EXAMPLE}.")
    if _is_mix(given["dataset"]):
        raise DataError(f"{part} is a mix itself. List all the parts in one mix.")
    if "weight" in given:
        given["weight"] = _weight(given["weight"], part)
    if "name" in given:
        given["name"] = str(given["name"])
    return given


def _weight(value: Any, part: str) -> Weight:
    if isinstance(value, list | tuple):
        return _schedule(value, part)
    if (number := _amount(value)) is None:
        raise DataError(f"{part} has the weight {value!r}. Give a number that is 0 or more.")
    return number


def _schedule(pairs: Sequence[Any], part: str) -> Schedule:
    points = []
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        position, weight = map(_amount, pair) if is_pair else (None, None)
        if position is not None and position.is_integer() and weight is not None:
            points.append((int(position), weight))
    goes_up = all(a[0] < b[0] for a, b in itertools.pairwise(points))
    if not points or len(points) < len(pairs) or points[0][0] or not goes_up:
        raise DataError(
            f"{part} has the weight {reprlib.repr(pairs)}. A schedule is [prompts drawn, weight] "
            "pairs that start at 0 prompts and go up, with weights of 0 or more, such as "
            "[[0, 1], [5000, 0.2]]."
        )
    return tuple(points)


def _amount(value: Any) -> float | None:
    """None unless it is a number that is 0 or more."""
    try:
        # A string counts too, because YAML reads 1e-2 as one.
        is_number = isinstance(value, (numbers.Real, str)) and not isinstance(value, bool)
        return float(value) if is_number and 0 <= float(value) < math.inf else None
    except ValueError:
        return None


def _name_parts(entries: list[dict[str, Any]]) -> None:
    taken = [entry["name"] for entry in entries if "name" in entry]
    for name in taken:
        if taken.count(name) > 1:
            raise DataError(f"Two parts of the mix are named {name!r}. Rename one.")
    for number, entry in enumerate(entries, 1):
        if "name" not in entry:
            name = default_name(entry["dataset"])
            while name in taken:
                name = f"{name}_{number}"
            entry["name"] = name
            taken.append(name)
