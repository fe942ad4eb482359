"""Every use of Tune's private interfaces."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

import pyarrow.fs
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.experimental.output import ProgressReporter
from ray.tune.registry import TRAINABLE_CLASS, _global_registry
from ray.tune.result import DEFAULT_METRIC
from ray.tune.utils.log import set_verbosity

_PRINTING_METHODS = (
    *("experiment_started", "print_heartbeat", "on_checkpoint", "on_trial_start"),
    *("on_trial_result", "on_trial_complete", "on_trial_error", "on_trial_recover"),
    "on_experiment_end",
)


@dataclass(frozen=True)
class Objective:
    metric: str | None = None
    mode: str | None = None


def take_over_console() -> Objective:
    """Silences the `tune.run` that is calling, and returns what that run optimises.

    Tune tells a callback neither its metric nor its other callbacks, so both are read from the
    caller's frame. `Tuner.fit` goes through `tune.run` too. Later runs are not affected.
    """
    run = _locals_of_tune_run()
    set_verbosity(0)  # the engine that notebooks use; each run sets this anew
    for callback in run.get("callbacks") or ():
        if isinstance(callback, ProgressReporter):
            for name in _PRINTING_METHODS:
                setattr(callback, name, _do_nothing)
    if "runner" in run:
        run["runner"]._print_trial_errors = False
    scheduler = run.get("scheduler")
    metric = run.get("metric") or getattr(scheduler, "metric", None)
    mode = run.get("mode") or getattr(scheduler, "_mode", None)
    # A scheduler without a metric fills in Tune's placeholder.
    return Objective(metric if isinstance(metric, str) and metric != DEFAULT_METRIC else None, mode)


def register_algorithms() -> None:
    """Makes their names known to Tune. The slow import waits until one is used."""
    for name in ("GRPO", "DAPO", "TextPPO"):
        if not _global_registry.contains(TRAINABLE_CLASS, name):
            _global_registry.register(TRAINABLE_CLASS, name, _ImportedWhenUnpickled(name))


@dataclass(frozen=True)
class _ImportedWhenUnpickled:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"rllib_llm:{self.name}",)


def trial_location(trial: Trial, child: str = "") -> str:
    """The trial's folder, or something in it, as a path or URI."""
    return _with_scheme(trial, f"{trial.path}/{child}" if child else trial.path)


def experiment_location(trial: Trial) -> str:
    return _with_scheme(trial, trial.storage.experiment_fs_path)


def trial_has(trial: Trial, child: str) -> bool:
    try:
        found = trial.storage.storage_filesystem.get_file_info(f"{trial.path}/{child}")
    except OSError:
        return False
    return bool(found.type != pyarrow.fs.FileType.NotFound)


def _with_scheme(trial: Trial, path: str) -> str:
    schemes = {"s3": "s3://", "gcs": "gs://", "hdfs": "hdfs://", "abfs": "abfs://"}
    return schemes.get(trial.storage.storage_filesystem.type_name, "") + path


def _locals_of_tune_run() -> dict[str, Any]:
    code = inspect.unwrap(tune.run).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
