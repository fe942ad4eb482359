"""The score of each held-out prompt, under a key that is the same in every run that had it."""

import functools
import json
import math
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from statistics import fmean

from rllib_llm.data.rollout_folders import files_in
from rllib_llm.errors import DataError
from rllib_llm.reporting.logs import rollout_files
from rllib_llm.reporting.logs.rollout_files import task_score
from rllib_llm.reporting.logs.run import EVALUATED_AT, Run
from rllib_llm.reporting.profile import Column

SCORE = Column("eval", "evaluation/score/mean")
BEFORE_TRAINING = {
    "evaluation/score/mean": "evaluation/initial_score/mean",
    "evaluation/loss": "evaluation/initial_loss",
}
_COLUMNS = ("group_id", "episode_id", "prompt", "messages", "score", "length_penalty", "error")


def prompt_scores(run: Run, step: float | None) -> dict[Hashable, float]:
    """Empty unless a file holds the very evaluation that the run reported at that step."""
    folder, iteration = rollout_files.rollouts_of(run), run.value_at(EVALUATED_AT, step)
    if folder is None or not math.isfinite(iteration):
        return {}
    file = files_in(folder / "evaluation").get(int(iteration))
    try:
        scores = _read(file, file.stat().st_mtime_ns) if file else {}
    except (DataError, OSError):
        return {}
    reported = run.value_at(SCORE, step)
    return scores if scores and math.isclose(fmean(scores.values()), reported, abs_tol=1e-6) else {}


@functools.lru_cache(maxsize=32)  # The best setting's files are needed for each rival.
def _read(file: Path, version: int) -> dict[Hashable, float]:
    scores: dict[Hashable, float] = {}
    seen = Counter[int]()
    groups = rollout_files.grouped(rollout_files.read_rows(file, _COLUMNS))
    # As in the reported mean, an episode that failed gets the lowest score.
    known = (
        task_score(row) for rows in groups.values() for row in rows if row["score"] is not None
    )
    floor = min([0.0, *known])
    for episodes in groups.values():
        question = hash(_question(episodes[0]))
        seen[question] += 1
        if judged := [row for row in episodes if row["score"] is not None or row["error"]]:
            group = (floor if row["score"] is None else task_score(row) for row in judged)
            scores[question, seen[question]] = fmean(group)
    return scores


def _question(row: rollout_files.Row) -> str:
    """What the user asked at the start. A system prompt or a template may be what is compared."""
    prompt = row["prompt"] or ""
    messages = rollout_files.messages_of(row)
    asked = [message.get("content") for message in messages if message.get("role") == "user"]
    # Later turns are no part of the prompt, but the questions of worked examples are.
    opening = [*asked[:1], *(c for c in asked[1:] if isinstance(c, str) and c.strip() in prompt)]
    return json.dumps(opening) if opening else prompt
