"""Chooses what each verbosity level shows of a result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rllib_llm.reporting.formats import Unit
from rllib_llm.reporting.profile import Column, Profile, pattern
from rllib_llm.reporting.profiles import STEP, STEP_OF_LOG, TIME, profile_for
from rllib_llm.reporting.values import Values, original_of, values_of
from rllib_llm.reporting.verbosity import resolve_verbosity

_MAX_OTHERS = 24
_MAX_LABEL = 18


def curate(
    result: Mapping[str, Any],
    verbosity: int | None = None,
    *,
    always: Collection[str] = (),
    profile: Profile | None = None,
) -> dict[str, Any]:
    """The metrics that the console shows for any Tune result, under their slash keys.

    Level 0 has what the closing summary says, and each level includes the one below. Keys in
    `always` are included at every level.
    """
    level = resolve_verbosity(verbosity)
    always = [always] if isinstance(always, str) else always
    values = values_of(result, keep=always)
    profile = profile or profile_for(values)
    line = select_line(values, profile, always)
    columns = [*(line.metrics if level else line.headlines), *line.totals, line.step, TIME]
    if level == 2:
        columns += [c for group in select_details(values, profile, line).values() for c in group]
    keys = [*(column.key_in(values) for column in columns), *always]
    return {key: values[key] for key in keys if key in values}


@dataclass(frozen=True)
class Line:
    """The columns of the line that verbosity 1 prints for each result."""

    step: Column
    metrics: list[Column]
    totals: list[Column]
    pinned: list[Column]
    """Those of the columns above that must be shown however narrow the screen is."""

    @property
    def headlines(self) -> list[Column]:
        """The metrics that sum up a run."""
        return [
            column
            for position, column in enumerate(self.metrics)
            if position == 0 or column.label in ("eval", "eval loss") or column in self.pinned
        ]


def select_line(values: Values, profile: Profile, always: Collection[str] = ()) -> Line:
    step = STEP_OF_LOG if STEP_OF_LOG.key_in(values) and not STEP.key_in(values) else STEP
    pinned: list[Column] = []
    added: list[Column] = []
    for key in always:
        candidates = (step, TIME, *profile.line, *profile.totals)
        column = next((c for c in candidates if _shows(c, key, values)), None)
        if column is None:
            unit: Unit = next((c.unit for c in profile.columns if key in c.keys), "number")
            column = Column(key, key, unit)
            added.append(column)
        pinned.append(column)

    def wanted(column: Column) -> bool:
        return not column.optional or column in pinned or column.key_in(values) is not None

    metrics = [column for column in profile.line if wanted(column)]
    totals = [column for column in profile.totals if wanted(column)]
    return Line(step, [*metrics[:1], *added, *metrics[1:]], totals, pinned)


def select_details(values: Values, profile: Profile, line: Line) -> dict[str, list[Column]]:
    """The groups that level 2 adds to the line. No key appears twice."""
    shown = {column.key_in(values) for column in (line.step, TIME, *line.metrics, *line.totals)}
    groups: dict[str, list[Column]] = {}
    for name, columns in profile.details.items():
        groups[name] = [
            c for column in columns for c in column.expand(values) if c.key not in shown
        ]
        shown.update(column.keys[0] for column in groups[name])
    shown.update(TIME.keys)
    others = [
        Column(key, key)
        for key in values
        if key not in shown and not any(pattern(p).fullmatch(key) for p in profile.hidden)
    ]
    groups["other"] = [*groups.get("other", ()), *others[:_MAX_OTHERS]]
    return {name: columns for name, columns in groups.items() if columns}


def short_label(column: Column, limit: int = _MAX_LABEL) -> Column:
    """Shortens a slash key from the front, since its end says most about it."""
    parts = column.label.split("/")
    while len(parts) > 2 and len("/".join(parts)) > limit:
        del parts[0]
    label = "/".join(parts)
    if len(label) > limit and parts[-1] not in ("mean", "min", "max"):
        label = parts[-1]
    return replace(column, label=label if len(label) <= limit else "…" + label[1 - limit :])


def _shows(column: Column, key: str, values: Values) -> bool:
    found = column.key_in(values)
    return key in column.keys if found is None else found in (key, original_of(key))
