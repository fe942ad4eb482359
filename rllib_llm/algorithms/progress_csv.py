"""Keeps Tune's progress.csv a true table across a resume."""

import math
from typing import Any

from ray.tune.utils import flatten_dict

from rllib_llm.reporting.progress_table import encode, parse, widened
from rllib_llm.storage import Folder

PROGRESS = "progress.csv"


def line_up(result: dict[str, Any], trial: Folder) -> dict[str, Any]:
    """Puts a resumed trial's first result in the order of its columns, and adds the new ones.

    Tune fetches the stored file and appends in that result's order, whatever the header says.
    """
    header, *rows = parse(trial.read(PROGRESS) if trial.has(PROGRESS) else b"")
    result = dict.fromkeys(header, math.nan) | result
    columns = list(flatten_dict({key: result[key] for key in result if key != "config"}))
    if header and columns != header:
        trial.write(PROGRESS, widened(rows, columns))
    return result


def progress_up_to(content: bytes, iteration: int) -> bytes:
    header, *rows = parse(content)
    if not iteration or "training_iteration" not in header:
        return b""
    column = header.index("training_iteration")
    while rows and (len(rows[-1]) < len(header) or int(rows[-1][column]) > iteration):
        rows.pop()
    return encode([header, *rows])
