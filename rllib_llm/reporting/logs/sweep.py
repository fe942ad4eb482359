"""What became of an experiment's trials, from Tune's files and from the reporter's own record."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rllib_llm.reporting.settings import PLACEHOLDER, changed_settings
from rllib_llm.reporting.values import is_number

RECORD = "sweep.json"
# A time budget ends a trial by giving it these criteria.
OUT_OF_TIME = {"training_iteration": 0}
Status = Literal["finished", "stopped", "failed", "unfinished"]

# These files are only ever an addition to the results, so a damaged one is passed over.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(eq=False)
class TrialFacts:
    """One trial. It is "stopped" if it was ended on purpose, short of its stop criteria."""

    number: int
    status: Status
    chosen: dict[str, Any] = field(default_factory=dict)
    """The values that the search gave it."""


@dataclass
class Copy:
    """PBT replaced a trial's weights and settings with a donor's, and then changed some."""

    trial: int
    iteration: int
    donor: int
    donor_iteration: int
    changes: dict[str, list[str]]
    """The donor's value and the new one."""

    def __str__(self) -> str:
        age = "" if self.donor_iteration == self.iteration else f" at {self.donor_iteration}"
        changes = ", ".join(f"{key} {old} → {new}" for key, (old, new) in self.changes.items())
        return (
            f"After iteration {self.iteration}, trial {self.trial} took the weights and settings "
            f"of trial {self.donor}{age}, and changed {changes or 'nothing'}."
        )


@dataclass(eq=False)
class Sweep:
    """One Tune experiment, which may have a single trial."""

    name: str = ""
    algorithm: str | None = None
    stop: Mapping[str, Any] = field(default_factory=dict)
    metric: str | None = None
    mode: str | None = None
    scheduler: str | None = None
    shares_weights: bool = False
    trials: dict[str, TrialFacts] = field(default_factory=dict)
    """By the name of the folder."""
    early_ends: dict[str, Status] | None = None
    """The trials that a scheduler or a time budget ended, if the reporter was there to see it."""
    copies: list[Copy] = field(default_factory=list)

    @property
    def mutated_keys(self) -> list[str]:
        return list(dict.fromkeys(key for copy in self.copies for key in copy.changes))

    def record(self) -> bytes:
        """What Tune's own files do not say."""
        keys = ("metric", "mode", "scheduler", "shares_weights", "early_ends")
        content = {key: getattr(self, key) for key in keys}
        copies = [asdict(copy) for copy in self.copies]
        return json.dumps({"format_version": 1, **content, "copies": copies}, indent=1).encode()

    def read_record(self, content: bytes) -> None:
        with contextlib.suppress(*_UNREADABLE):
            record = json.loads(content)
            copies = [Copy(**copy) for copy in record["copies"]]
            self.early_ends, self.copies = dict(record["early_ends"]), copies
            self.metric, self.mode = record["metric"], record["mode"]
            self.scheduler, self.shares_weights = record["scheduler"], record["shares_weights"]


def number_in(tag: str | None) -> int | None:
    """Tune starts a trial's tag with the number that is also in the name of its folder."""
    found = re.match(r"\d+", tag or "")
    return int(found[0]) if found else None


def meets(stop: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return any(
        is_number(values.get(key)) and is_number(limit) and values[key] >= limit
        for key, limit in stop.items()
    )


def read_sweep(folder: Path) -> Sweep:
    sweep = Sweep(folder.name)
    for read in (_read_snapshot, _read_experiment, _read_pbt_log):
        with contextlib.suppress(*_UNREADABLE):
            read(sweep, folder)
    with contextlib.suppress(OSError):
        sweep.read_record((folder / RECORD).read_bytes())
    return sweep


def settle(sweep: Sweep, folder: Path, last: Mapping[str, Any]) -> TrialFacts | None:
    """Brings a trial's status up to its last result, since Tune's snapshot can lag by minutes."""
    facts = sweep.trials.get(folder.name)
    if facts is None:
        found = re.search(r"_(\d{5})(_|$)", folder.name)
        if found is None or "training_iteration" not in last:
            return None
        status: Status = "failed" if (folder / "error.txt").exists() else "unfinished"
        facts = sweep.trials[folder.name] = TrialFacts(int(found[1]), status)
    if meets(sweep.stop, last):
        facts.status = "finished"
    elif sweep.early_ends and folder.name in sweep.early_ends:
        facts.status = sweep.early_ends[folder.name]
    elif last.get("done") in (True, "True"):
        facts.status = "stopped" if sweep.stop and sweep.early_ends is None else "finished"
    return facts


def _read_snapshot(sweep: Sweep, folder: Path) -> None:
    state = json.loads(max(folder.glob("experiment_state-*.json")).read_bytes())
    statuses: dict[str, Status] = {"TERMINATED": "finished", "ERROR": "failed"}
    for position, (text, _) in enumerate(state["trial_data"]):
        trial = json.loads(text, object_hook=_still_pickled)
        number = number_in(trial["experiment_tag"])
        sweep.trials[trial["relative_logdir"]] = TrialFacts(
            position if number is None else number,
            statuses.get(trial["status"], "unfinished"),
            dict(trial["evaluated_params"]),
        )
        sweep.algorithm = str(trial["trainable_name"])
        if trial["stopping_criterion"] != OUT_OF_TIME:
            sweep.stop = dict(trial["stopping_criterion"])
    metric = state["runner_data"]["_metric"]
    sweep.metric = metric if isinstance(metric, str) else None


def _still_pickled(value: dict[str, Any]) -> Any:
    """Unpickling would run code from the folder. The text is enough to tell values apart."""
    is_pickle = value.get("_type") == "CLOUDPICKLE_FALLBACK"
    return [PLACEHOLDER, value.get("value")] if is_pickle else value


def _read_experiment(sweep: Sweep, folder: Path) -> None:
    spec = json.loads((folder / "experiment.json").read_bytes())
    sweep.stop = sweep.stop or dict(spec["stop"])
    if spec["metric"]:
        sweep.metric, sweep.mode = spec["metric"], spec["mode"]
    scheduler = spec["scheduler"] or {}
    if "max_t" in scheduler:
        sweep.stop = {
            **sweep.stop,
            scheduler.get("time_attr", "training_iteration"): scheduler["max_t"],
        }
    sweep.shares_weights = scheduler.get("type") == "pbt"
    if scheduler and (sweep.shares_weights or not spec["time_budget_s"]):
        sweep.scheduler = scheduler["type"].upper()


def _read_pbt_log(sweep: Sweep, folder: Path) -> None:
    lines = (folder / "pbt_global.txt").read_bytes().splitlines()
    sweep.scheduler, sweep.shares_weights = "PBT", True
    for line in lines:
        trial, donor, iteration, donor_iteration, old, new = json.loads(line)
        trial, donor = (int(tag.partition("_")[0]) for tag in (trial, donor))
        changes = changed_settings(old, new)
        sweep.copies.append(Copy(trial, iteration, donor, donor_iteration, changes))
