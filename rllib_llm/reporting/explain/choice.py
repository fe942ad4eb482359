"""Finds a run's files, and the iteration that is most worth explaining."""

from pathlib import Path

import numpy as np

from rllib_llm.data.rollout_folders import files_in
from rllib_llm.errors import DataError
from rllib_llm.reporting.hints import Hint
from rllib_llm.reporting.logs.discovery import read_runs
from rllib_llm.reporting.logs.rollout_files import rollouts_of
from rllib_llm.reporting.logs.run import Run, Series

_REWARD = "rollout/unfiltered_score/mean"
_TRIALS_LISTED = 8


def open_run(path: str) -> tuple[Run | None, dict[int, Path]]:
    """Outside Tune a run has rollout files, but no log."""
    folder = Path(path).expanduser()
    if folder.is_dir() and (files := files_in(folder)):
        has_log = folder.name == "rollouts" and (folder.parent / "result.json").is_file()
        return read_runs([str(folder.parent)])[0] if has_log else None, files
    run, *others = runs = read_runs([path])
    if others:
        listed = "".join(f"\n  {each.folder or each.name}" for each in runs[:_TRIALS_LISTED])
        more = "\n  ..." * (len(runs) > _TRIALS_LISTED)
        raise DataError(f"{path} holds {len(runs)} runs. Name one of them:{listed}{more}")
    if not (files := files_in(rollouts_of(run))):
        raise DataError(
            f"{path} has no rollout files. GRPO, DAPO and PPO write them, unless "
            "rollout_keep_ratio is 0."
        )
    return run, files


def first_warning(run: Run | None) -> tuple[int, Hint] | None:
    return next((found for found in run.hints if found[1].is_warning), None) if run else None


def telling_iteration(run: Run | None) -> tuple[int, str] | None:
    """The iteration, and why it was chosen. An update shows in the next iteration's reward."""
    if run is None or not {"training_iteration", _REWARD} <= run.series.keys():
        return None
    iterations, rewards = run.series["training_iteration"], run.series[_REWARD]
    index, hint = first_warning(run) or (run.num_points - 1, None)
    if hint is None:
        index, reason = _before_largest(rewards), "Nothing went wrong. Its update helped the most."
    elif hint.name == "rate_too_high":
        entropy = run.series.get("actor/entropy", rewards * 0)[: index + 1]
        damage = _scaled(entropy) - _scaled(rewards[: index + 1])
        index, reason = _before_largest(damage), "Its update did the most damage."
    elif hint.name == "held_out_falls":
        index = _before_largest(rewards[: index + 1])
        reason = "Its update raised the training reward most, before the held-out score fell."
    else:
        reason = "The first warning came here."
    return int(np.nan_to_num(iterations[index])), reason


def _before_largest(curve: Series) -> int:
    """The point before the largest rise."""
    return int(np.nan_to_num(np.diff(curve), nan=-np.inf).argmax()) if len(curve) > 1 else 0


def _scaled(curve: Series) -> Series:
    known = np.nan_to_num(curve, posinf=0.0, neginf=0.0)
    return known / (float(np.ptp(known)) or 1.0)
