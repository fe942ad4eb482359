"""Builds an experiment's scheduler, searcher and loggers."""

import importlib
import inspect
import os
from collections.abc import Mapping
from typing import Any

from ray.tune.search import BasicVariantGenerator

from rllib_llm.errors import ConfigError, did_you_mean, first_line
from rllib_llm.experiments.prepared import Prepared
from rllib_llm.experiments.spaces import with_spaces
from rllib_llm.reporting.trackers.tensorboard import TensorBoardLogger

DEFAULT_METRIC = "evaluation/score/mean"
# Each name maps to a class, and to the package that it needs besides Ray.
SCHEDULERS = {
    "asha": ("ray.tune.schedulers:ASHAScheduler", None),
    "pbt": ("ray.tune.schedulers:PopulationBasedTraining", None),
}
SEARCHERS = {"optuna": ("ray.tune.search.optuna:OptunaSearch", "optuna")}
LOGGERS = {
    "wandb": ("rllib_llm.reporting.trackers.wandb:WandbLogger", "wandb"),
    "mlflow": ("ray.air.integrations.mlflow:MLflowLoggerCallback", "mlflow"),
}


def ranking_metric(prepared: Prepared) -> str | None:
    """The file's metric, or else the held-out score. A sweep without either ranks by reward."""
    if prepared.experiment.spec.metric or not prepared.is_ours:
        return prepared.experiment.spec.metric
    if all(_evaluates(config) for config in prepared.variants):
        return DEFAULT_METRIC
    return "rollout/unfiltered_score/mean" if prepared.is_sweep else None


def uses_pbt(prepared: Prepared) -> bool:
    return (prepared.experiment.spec.scheduler or {}).get("type") == "pbt"


def make_scheduler(prepared: Prepared) -> Any:
    spec = prepared.experiment.spec
    if not spec.scheduler:
        return None
    _require_metric(prepared, "scheduler")
    options = {"time_attr": "training_iteration", **spec.scheduler}
    if options.get("type") == "asha":  # Tune's own max_t would end every trial at 100.
        options.setdefault("max_t", spec.stop.get(options["time_attr"], 10**15))
    if uses_pbt(prepared):
        options.setdefault("perturbation_interval", 10)
        mutations = with_spaces("hyperparam_mutations", options.get("hyperparam_mutations") or {})
        if prepared.is_ours and isinstance(mutations, dict):
            # This refuses unknown keys.
            prepared.algorithm.get_default_config().update_from_dict(mutations)
        options["hyperparam_mutations"] = mutations
    return _build("scheduler", SCHEDULERS, options)


def make_searcher(prepared: Prepared) -> Any:
    """The searcher is seeded, so that a sweep draws the same settings each time."""
    spec = prepared.experiment.spec
    if not spec.search_alg:
        return BasicVariantGenerator(max_concurrent=spec.max_concurrent_trials or 0, random_state=0)
    _require_metric(prepared, "search_alg")
    if len(prepared.variants) > 1:
        raise ConfigError("A search_alg chooses values itself. Write choice, not grid_search.")
    return _build("search_alg", SEARCHERS, {"seed": 0, **spec.search_alg})


def make_loggers(prepared: Prepared) -> list[Any]:
    # Ours takes the place of the one that Tune would add, and so obeys the same switch.
    is_off = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") == "1"
    loggers = [] if is_off else [TensorBoardLogger()]
    for name, options in prepared.experiment.spec.loggers.items():
        if not isinstance(options or {}, dict):
            raise ConfigError(f"loggers.{name} is {options!r}, but must be a mapping of options.")
        if name == "mlflow" and uses_pbt(prepared):  # MLflow refuses a parameter that changes.
            options = {"log_params_on_trial_end": True, **(options or {})}
        loggers.append(_build("logger", LOGGERS, {**(options or {}), "type": name}))
    return loggers


def _evaluates(config: Any) -> bool:
    has_seeds = config.dataset is None and config.eval_num_prompts
    return bool(config.evaluation_interval and (config.eval_dataset is not None or has_seeds))


def _require_metric(prepared: Prepared, key: str) -> None:
    if ranking_metric(prepared) is None:
        raise ConfigError(f"A {key} compares trials. Set metric, and num_samples above 1.")


def _build(what: str, kinds: Mapping[str, tuple[str, str | None]], options: dict[str, Any]) -> Any:
    kind = str(options.pop("type", None))
    if kind not in kinds:
        raise ConfigError(f"There is no {what} of type {kind!r}. Use {' or '.join(kinds)}.")
    reference, package = kinds[kind]
    try:
        if package:
            importlib.import_module(package)
    except ImportError as error:
        raise ConfigError(f"The {what} {kind} needs `pip install {package}`.") from error
    module, _, name = reference.partition(":")
    factory = getattr(importlib.import_module(module), name)
    parameters = inspect.signature(factory).parameters
    for key in options:
        if key in ("metric", "mode") and kinds is not LOGGERS:
            raise ConfigError(f"Move {key} out of the {what}, and put it beside run.")
        if key not in parameters and "kwargs" not in parameters:
            hint = did_you_mean(str(key), parameters)
            raise ConfigError(f"The {what} {kind} has no option {key!r}.{hint}")
    try:
        return factory(**options)
    except Exception as error:  # Tune raises assertions, and error classes of its own.
        raise ConfigError(f"The {what} {kind}: {first_line(error)}") from error
