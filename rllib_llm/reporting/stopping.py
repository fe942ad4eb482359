"""How far a trial is from its stop criteria."""

import re
from collections.abc import Mapping
from typing import Any

from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.values import is_number

SHARE_DONE = Column("done", "progress/share_done", "percent")
TIME_LEFT = Column("left", "progress/seconds_left", "seconds")
PROGRESS_COLUMNS = (SHARE_DONE, TIME_LEFT)

# Only what grows steadily says how much is left. A reward threshold does not.
_RUNNING_TOTAL = re.compile(
    r"training_iteration|epochs|relative_seconds|.*_total(_s)?|.*_lifetime"
    r"|((info|counters)/)?num_(env|agent)_steps_(sampled|trained)"
)


def progress_towards(stop: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, float]:
    """The values of PROGRESS_COLUMNS, by the criterion that will be met first."""
    shares = [
        values.get(key, 0) / limit
        for key, limit in stop.items()
        if _RUNNING_TOTAL.fullmatch(key) and is_number(limit) and limit > 0
    ]
    if not shares:
        return {}
    share = min(1.0, max(shares))
    seconds = values.get("time_total_s")
    left = seconds * (1 - share) / share if share > 0 and seconds is not None else float("nan")
    return {SHARE_DONE.keys[0]: share, TIME_LEFT.keys[0]: left}
