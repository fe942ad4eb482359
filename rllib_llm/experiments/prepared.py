"""An experiment turned into what Tune takes, and checked as far as is possible without weights."""

import itertools
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.error import TuneError
from ray.tune.registry import get_trainable_cls
from ray.tune.search.sample import Domain
from ray.tune.search.variant_generator import generate_variants

import rllib_llm
from rllib_llm.algorithms.base import BaseAlgorithm
from rllib_llm.algorithms.portable_values import InMemory, portable, shielded
from rllib_llm.algorithms.shipping import code_for
from rllib_llm.errors import ConfigError, did_you_mean, first_line
from rllib_llm.experiments.spaces import with_spaces
from rllib_llm.experiments.spec import NamedExperiment
from rllib_llm.user_code import is_reference, load_object, loaded_files

OURS = ("GRPO", "DAPO", "TextPPO", "SFT")
MAX_VARIANTS_CHECKED = 200


@dataclass(frozen=True)
class Prepared:
    """An experiment with its algorithm's class, and its config as Tune's search space."""

    experiment: NamedExperiment
    algorithm: Any
    param_space: dict[str, Any]
    variants: list[Any]
    """The checked configs of the first few trials."""

    @property
    def is_ours(self) -> bool:
        return issubclass(self.algorithm, BaseAlgorithm)

    @property
    def is_sweep(self) -> bool:
        return len(self.variants) > 1 or self.experiment.spec.num_samples > 1


def prepare(experiment: NamedExperiment) -> Prepared:
    spec, base = experiment.spec, experiment.file.parent
    algorithm = algorithm_named(spec.run, base)
    is_ours = issubclass(algorithm, BaseAlgorithm)
    is_supervised = is_ours and algorithm.get_default_config().is_supervised
    if is_supervised and not (spec.stop or spec.time_budget_s):
        spec = replace(spec, stop={"epochs": 1})
    space = {}
    for key, value in {**({"env": spec.env} if spec.env else {}), **spec.config}.items():
        space[key] = with_spaces(key, value)
        if is_ours:
            origin = Path.cwd() if key in experiment.overridden else base
            space[key] = shielded(portable(key, space[key], origin))
    if is_ours:
        space |= code_for(space)
        space.setdefault("eval_on_reaching", InMemory(spec.stop))  # Searchers refuse slashes.
    check, rng = _our_config if is_ours else _stock_config, np.random.default_rng(0)

    def draw() -> list[Any]:
        drawn = generate_variants({"config": space}, random_state=rng)
        first_few = itertools.islice(drawn, MAX_VARIANTS_CHECKED)
        return [check(algorithm, trial["config"]) for _, trial in first_few]

    variants = draw()
    if _has_distribution(space):  # One bad draw would end the sweep half way.
        for _ in range(MAX_VARIANTS_CHECKED // len(variants)):
            draw()
    prepared = Prepared(replace(experiment, spec=spec), algorithm, space, variants)
    return _ranked_by_loss(prepared) if is_supervised else prepared


def _ranked_by_loss(prepared: Prepared) -> Prepared:
    """SFT has no score, so by default the lowest held-out loss is best, or else the lowest loss."""
    experiment, spec = prepared.experiment, prepared.experiment.spec
    if spec.show_replies:
        raise ConfigError("SFT samples no replies to show. Remove show_replies.")
    evaluates = all(config.resolved.evaluation_interval for config in prepared.variants)
    metric = spec.metric or ("evaluation/loss" if evaluates else None)
    metric = metric or ("actor/loss" if prepared.is_sweep else None)
    mode = "min" if not experiment.has_mode and (metric or "").endswith("loss") else spec.mode
    spec = replace(spec, metric=metric, mode=mode)
    return replace(prepared, experiment=replace(experiment, spec=spec))


def _has_distribution(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_distribution, value.values()))
    return isinstance(value, Domain)


def algorithm_named(name: str, base: Path) -> Any:
    if name in OURS:
        return getattr(rllib_llm, name)
    if is_reference(name):
        found = load_object(portable("env", name, base))
        if not isinstance(found, type) or not hasattr(found, "get_default_config"):
            raise ConfigError(f"run: {name} is not a subclass of an RLlib Algorithm.")
        if (module := sys.modules[found.__module__]) in loaded_files.values():
            cloudpickle.register_pickle_by_value(module)  # No worker could import it by its name.
        return found
    try:
        return get_trainable_cls(name)
    except TuneError as error:
        hint = did_you_mean(name.upper(), [*OURS, *ALGORITHMS])
        raise ConfigError(
            f"There is no algorithm {name!r}.{hint} Use {', '.join(OURS)}, one of RLlib's, "
            "or file.py:Class."
        ) from error


def _our_config(algorithm: Any, values: dict[str, Any]) -> Any:
    config = algorithm.get_default_config().update_from_dict(values)
    config.validate()
    return config


def _stock_config(algorithm: Any, values: dict[str, Any]) -> Any:
    config = algorithm.get_default_config()
    if "model_id" in values:
        raise ConfigError(
            f"RLlib's {algorithm.__name__} trains no language model. Use {', '.join(OURS)}."
        )
    known = {*config.to_dict(), *vars(config)}
    known |= {key.lstrip("_") for key in known}  # Some keys are properties over a private one.
    for key in values:
        if key not in known:  # RLlib would accept it in silence.
            hint = did_you_mean(str(key), known)
            raise ConfigError(f"{algorithm.__name__} has no config key {key!r}.{hint}")
    try:
        config.update_from_dict(values).validate()
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{algorithm.__name__}: {first_line(error)}") from error
    return config
