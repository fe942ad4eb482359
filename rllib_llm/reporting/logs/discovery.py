"""Finds the runs that a list of paths names."""

import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rllib_llm.errors import DataError
from rllib_llm.reporting.logs.json_lines import read_json_lines
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.logs.sweep import Copy, Sweep, read_sweep, settle
from rllib_llm.reporting.logs.tables import read_table

# A trial's folder holds the same run several times. The first of these says most.
_TRIAL_FILES = ("result.json", "progress.csv", "metrics.jsonl")
_TRIAL_FOLDER = re.compile(r"(.+?_[0-9a-f]{5}_\d{5}|.+?_[0-9a-f]{8})_.*")
_SEARCH_DEPTH = 3  # A results folder holds experiments, which hold trials.


def read_runs(paths: Sequence[str]) -> list[Run]:
    found = [run for path in dict.fromkeys(paths) for run in _runs_at(path)]
    runs = list({(run.folder, run.name) if run.folder else run: run for run in found}.values())
    _add_sweeps(runs)
    names = Counter(run.name for run in runs)
    numbers: Counter[str] = Counter()
    for run in runs:
        if names[run.name] > 1:
            numbers[run.name] += 1
            run.name = f"{run.name} ({numbers[run.name]})"
    return runs


def _add_sweeps(runs: Sequence[Run]) -> None:
    sweep_in, ends = functools.cache(read_sweep), Counter[Sweep]()
    for run in runs:
        if run.folder is not None:
            sweep = sweep_in(run.folder.parent)
            if trial := settle(sweep, run.folder, run.last_point):
                run.sweep, run.trial = sweep, trial
                ends[sweep] = max(ends[sweep], int(run.last_step))
                if "training_iteration" in run.series:  # metrics.jsonl has keys of its own.
                    run.objective = sweep.metric, sweep.mode
    for run in runs:
        # Without the reporter's record, what a scheduler did must be inferred.
        if run.sweep and run.trial and run.sweep.early_ends is None:
            _date_copies(run, [c for c in run.sweep.copies if c.trial == run.trial.number])
            is_short = run.last_point.get("done") is True and run.last_step < ends[run.sweep]
            if is_short and not run.sweep.stop:
                run.trial.status = "stopped"


def _date_copies(run: Run, copies: list[Copy]) -> None:
    """PBT's own log is one iteration behind for the trial whose result set off the copy."""
    since_restore = list(run.series.get("iterations_since_restore", ()))
    restarts = [index for index, count in enumerate(since_restore) if index and count == 1]
    for copy in copies:
        found = next((i for i in restarts if 0 <= run.steps[i - 1] - copy.iteration <= 1), None)
        if found is not None:
            restarts.remove(found)
            copy.iteration = int(run.steps[found - 1])
            copy.donor_iteration = int(run.steps[found]) - 1


def _runs_at(given: str) -> list[Run]:
    if "://" in given and not given.startswith("file://"):
        raise DataError(f"{given} is not on this machine. Copy it to a local folder first.")
    path = Path(given.removeprefix("file://")).expanduser()
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    files = _logs_under(path, _SEARCH_DEPTH) if path.is_dir() else [path]
    if not files:
        raise DataError(
            f"{path} holds no results: no {', '.join(_TRIAL_FILES)} with a line in it. "
            "Give a trial's or an experiment's folder, or name a log file."
        )
    runs = [run for file in files for run in _read(file) if run.series]
    if not runs:
        raise DataError(
            f"{path} holds no metrics. Expected a JSON object with numbers on each line, "
            "or a .csv file with a row of headings."
        )
    return runs


def _logs_under(folder: Path, depth: int) -> list[Path]:
    try:
        for file in (folder / name for name in _TRIAL_FILES):
            if file.is_file() and file.stat().st_size > 0:
                return [file]
        children = sorted(child for child in folder.iterdir() if child.is_dir()) if depth else []
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error
    return [file for child in children for file in _logs_under(child, depth - 1)]


def _read(file: Path) -> list[Run]:
    folder = file.resolve().parent if file.name in _TRIAL_FILES else None
    name = file.name
    if folder:  # The name leaves out the settings and the date that Tune appends.
        name = found[1] if (found := _TRIAL_FOLDER.fullmatch(folder.name)) else folder.name
    is_table = file.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    runs = read_table(file, name) if is_table else [read_json_lines(file, name)]
    if folder:
        for run in runs:
            run.folder = folder
            run.config = run.config or _parameters(folder)
    return runs


def _parameters(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / "params.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
