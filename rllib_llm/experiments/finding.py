from typing import NamedTuple


class Finding(NamedTuple):
    """One entry of the check's report. The topic is its heading, "warning" or "problem"."""

    topic: str
    text: str
