"""The score of each held-out prompt, under a key that is the same in every run that had it."""

import functools
import json
import math
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from statistics import fmean

from rllib_llm.errors import DataError
from rllib_llm.reporting.logs import rollout_files
from rllib_llm.reporting.logs.run import EVALUATED_AT, Run
from rllib_llm.reporting.profile import Column

SCORE = Column("eval", "evaluation/score/mean")
_COLUMNS = ("group_id", "episode_id", "prompt", "messages", "score")


def prompt_scores(run: Run, step: float | None) -> dict[Hashable, float]:
    """Empty unless a file holds the very evaluation that the run reported at that step."""
    folder, iteration = rollout_files.rollouts_of(run), run.value_at(EVALUATED_AT, step)
    if folder is None or not math.isfinite(iteration):
        return {}
    file = rollout_files.files_in(folder / "evaluation").get(int(iteration))
    try:
        scores = _read(file, file.stat().st_mtime_ns) if file else {}
    except (DataError, OSError):
        return {}
    everything = [score for group in scores.values() for score in group]
    if not everything or not math.isclose(
        fmean(everything), run.value_at(SCORE, step), rel_tol=1e-5, abs_tol=1e-6
    ):
        return {}
    return {prompt: fmean(group) for prompt, group in scores.items()}


@functools.lru_cache(maxsize=32)  # The best setting's files are needed for each rival.
def _read(file: Path, version: int) -> dict[Hashable, list[float]]:
    scores: dict[Hashable, list[float]] = {}
    seen = Counter[int]()
    groups = rollout_files.grouped(rollout_files.read_rows(file, _COLUMNS))
    for episodes in groups.values():
        question = hash(_question(episodes[0]))
        seen[question] += 1
        if scored := [row["score"] for row in episodes if row["score"] is not None]:
            scores[question, seen[question]] = scored
    return scores


def _question(row: rollout_files.Row) -> str:
    """What the user asked at the start. A system prompt or a template may be what is compared."""
    prompt = row["prompt"] or ""
    messages = [m for m in rollout_files.from_json(row["messages"], list) if isinstance(m, dict)]
    asked = [message.get("content") for message in messages if message.get("role") == "user"]
    # Later turns are no part of the prompt, but the questions of worked examples are.
    opening = [*asked[:1], *(c for c in asked[1:] if isinstance(c, str) and c.strip() in prompt)]
    return json.dumps(opening) if opening else prompt
