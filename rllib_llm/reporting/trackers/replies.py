"""Picks the replies that a tracker shows, from a trial's rollout files."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray.tune.experiment import Trial

from rllib_llm.errors import DataError
from rllib_llm.reporting.excerpts import visible, without_middle
from rllib_llm.reporting.logs.rollout_files import Row, grouped, read_rows
from rllib_llm.reporting.run_log import EVALUATION_FOLDER, rollout_folder
from rllib_llm.reporting.tune_internals import folder_of
from rllib_llm.rollout.records import file_name
from rllib_llm.storage import Folder

logger = logging.getLogger(__name__)
INTERVAL = 10
COUNT = 4
_MAX_CHARACTERS = 4000
_TEXTS = ("prompt", "completion", "reference")


class Reply(NamedTuple):
    """Its texts have their control characters spelled out."""

    iteration: int
    prompt: str
    reply: str
    reference: str
    score: float | None


def replies_due(trial: Trial, result: Mapping[str, Any]) -> dict[str, list[Reply]]:
    """By key. They are due with a trial's first and last result, and every `INTERVAL`th."""
    iteration = result["training_iteration"]
    if iteration != 1 and iteration % INTERVAL and not result.get("done"):
        return {}
    # Only our algorithms count tokens, and another's `rollout_dir` may mean anything.
    if "num_tokens_lifetime" not in result:
        return {}
    folder = rollout_folder(trial.config.get("rollout_dir"), folder_of(trial))
    assert folder is not None
    previous = (iteration - 1) // INTERVAL * INTERVAL or (1 if iteration > 1 else -1)
    since = range(iteration, previous, -1)
    try:
        found = {
            "replies/training": _newest(folder, since),
            "replies/evaluation": _newest(folder / EVALUATION_FOLDER, since),
        }
    except (OSError, DataError) as error:  # Samples are not worth ending a run for.
        logger.warning("The trackers get no replies of iteration %d: %s", iteration, error)
        return {}
    return {key: replies for key, replies in found.items() if replies}


def _newest(folder: Folder, iterations: range) -> list[Reply]:
    """Not every iteration has a file, and the last one's may still be on its way."""
    iteration = next((each for each in iterations if folder.has(file_name(each))), None)
    if iteration is None:
        return []
    with folder.filesystem.open_input_file(folder.path_of(file_name(iteration))) as file:
        rows = read_rows(file, ("group_id", "episode_id", "score", *_TEXTS))
    firsts = [episodes[0] for episodes in grouped(rows).values()][:COUNT]
    return [_reply(iteration, row) for row in firsts]


def _reply(iteration: int, row: Row) -> Reply:
    prompt, reply, reference = (
        visible(without_middle(row[name] or "", _MAX_CHARACTERS)) for name in _TEXTS
    )
    return Reply(iteration, prompt, reply, reference, row["score"])
