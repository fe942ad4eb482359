"""Finds the rollout files of a run on this machine."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_llm.errors import DataError

_FILE = re.compile(r"iteration_(\d+)\.parquet")
_MARKS_OF_A_RUN = ("rollouts/iteration_*.parquet", "progress.csv", "experiment_state-*.json")
# A results folder holds experiments, which hold trials, which hold rollouts.
_SEARCH_DEPTH = 3


def files_in(folder: Path | None) -> dict[int, Path]:
    """By iteration, in order."""
    files = folder.glob("iteration_*") if folder else ()
    named = ((_FILE.fullmatch(file.name), file) for file in files)
    return dict(sorted((int(found[1]), file) for found, file in named if found))


def moved_rollouts(trial: Path, rollout_dir: str) -> Path:
    return Path(rollout_dir) / trial.parent.name / trial.name


def run_at(spec: Any) -> list[Path]:
    """The folders with training rollouts, if `spec` is a run's folder."""
    if not isinstance(spec, str | os.PathLike) or not os.path.isdir(spec):  # noqa: PTH112 (Path's may raise.)
        return []
    folder = Path(spec)
    if folder.name == "evaluation" and files_in(folder):
        raise DataError(
            f"{folder} holds a run's held-out episodes, which are never learnt from. Give the "
            "folder above it."
        )
    found = list(_folders_of_rollouts(folder, _SEARCH_DEPTH))
    if not found and _is_a_runs(folder):
        raise DataError(f"{folder} is a run's folder, but has no rollouts of training.")
    return found


def _is_a_runs(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _MARKS_OF_A_RUN)


def _folders_of_rollouts(folder: Path, depth: int) -> Iterator[Path]:
    if files_in(folder):
        yield folder
    elif (moved := _named_in_parameters(folder)) and files_in(moved):
        yield moved
    elif depth:
        entries = sorted(entry for entry in folder.glob("*") if not entry.name.startswith("."))
        # A folder with files of its own is a dataset, even if someone has left a run in it.
        if _is_a_runs(folder) or all(entry.is_dir() for entry in entries):
            for entry in entries:
                if entry.is_dir() and entry.name != "evaluation":
                    yield from _folders_of_rollouts(entry, depth - 1)


def _named_in_parameters(trial: Path) -> Path | None:
    try:
        parameters = json.loads((trial / "params.json").read_bytes())
        return moved_rollouts(trial, parameters["rollout_dir"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
